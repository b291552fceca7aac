import java.net.*;
import java.nio.channels.*;
import java.nio.file.*;
import java.security.SecureRandom;
import java.util.concurrent.*;

public class Ordinary {
    public static void main(String[] arguments) throws Exception {
        var server = new ServerSocket(0);
        var timer = Executors.newScheduledThreadPool(1);
        timer.schedule(() -> {
            try (var peer = server.accept()) {
                var child = new ProcessBuilder("echo", "child").start();
                return child.getInputStream().transferTo(peer.getOutputStream());
            }
        }, 10, TimeUnit.MILLISECONDS);
        Files.copy(new Socket("localhost", server.getLocalPort()).getInputStream(), Path.of("first"));
        Files.copy(Path.of("first"), Path.of("file"), StandardCopyOption.COPY_ATTRIBUTES);
        timer.shutdown();
        DatagramChannel.open().bind(null).supportedOptions();
        Selector.open().selectNow();
        FileSystems.getDefault().newWatchService();
        NetworkInterface.networkInterfaces().count();
        InetAddress.getLocalHost();
        new SecureRandom().nextInt();
        System.out.print(Files.readString(Path.of("file")));
        System.out.println("resolved " + (InetAddress.getAllByName("api.example.com").length > 0));
        System.out.println("cpus " + Runtime.getRuntime().availableProcessors());
        System.out.println("memory " + Runtime.getRuntime().maxMemory());
    }
}
