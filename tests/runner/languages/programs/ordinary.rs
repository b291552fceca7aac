use std::hash::{BuildHasher, RandomState};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::{fs, process::Command, thread, time::Duration};

fn main() -> std::io::Result<()> {
    let server = TcpListener::bind("127.0.0.1:0")?;
    let port = server.local_addr()?.port();
    thread::spawn(move || {
        let said = Command::new("echo").arg("child").output()?.stdout;
        server.accept()?.0.write_all(&said)
    });
    let mut heard = Vec::new();
    TcpStream::connect(("localhost", port))?.read_to_end(&mut heard)?;
    fs::write("first", heard)?;
    fs::copy("first", "file")?;
    UdpSocket::bind("0.0.0.0:0")?;
    RandomState::new().hash_one(1);
    thread::sleep(Duration::from_millis(10));
    print!("{}", fs::read_to_string("file")?);
    println!("resolved {}", ("api.example.com", 443).to_socket_addrs()?.count() > 0);
    println!("cpus {}", thread::available_parallelism()?);
    Ok(())
}
