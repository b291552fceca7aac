package main

import (
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"os/user"
	"time"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func main() {
	for _, address := range []string{"127.0.0.1:0", ":0"} {
		server := must(net.Listen("tcp", address))
		go func() {
			peer := must(server.Accept())
			must(peer.Write(must(exec.Command("echo", "child").Output())))
			peer.Close()
		}()
		near := fmt.Sprint("localhost:", server.Addr().(*net.TCPAddr).Port)
		must(0, os.WriteFile("file", must(io.ReadAll(must(net.Dial("tcp", near)))), 0o644))
	}
	must(net.ListenPacket("udp", ":0"))
	must(net.Interfaces())
	must(user.Current())
	must(rand.Read(make([]byte, 16)))
	<-time.After(10 * time.Millisecond)
	fmt.Print(string(must(os.ReadFile("file"))))
	fmt.Println("resolved", len(must(net.LookupHost("api.example.com"))) > 0)
	// GOMAXPROCS is never below 2, so a small machine shows only that Go follows the quota's file.
	for _, entry := range must(os.ReadDir("/proc/self/fd")) {
		path, _ := os.Readlink("/proc/self/fd/" + entry.Name())
		if path == "/sys/fs/cgroup/cpu.max" || path == "/sys/fs/cgroup/cpu/cpu.cfs_quota_us" {
			var quota int
			fmt.Sscan(string(must(os.ReadFile(path))), &quota)
			fmt.Println("cpus", quota/100000)
		}
	}
}
