//! Stands in for a gateway, which the Consul of CI is too old to configure in Envoy. It passes all bytes on to one port.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Mutex},
};

use crate::process::free_port;

pub struct Relay {
    pub port: u16,
    /// The first bytes of each connection, which in TLS have the server name.
    openings: Arc<Mutex<Vec<String>>>,
}

impl Relay {
    pub fn to(server_port: u16) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", free_port())).unwrap();
        let relay = Self { port: listener.local_addr().unwrap().port(), openings: Arc::default() };
        let openings = relay.openings.clone();
        std::thread::spawn(move || {
            for caller in listener.incoming().flatten() {
                let openings = openings.clone();
                std::thread::spawn(move || carry(caller, server_port, &openings));
            }
        });
        relay
    }

    /// How many connections have begun with bytes that have `part` in them.
    pub fn count(&self, part: &str) -> usize {
        self.openings.lock().unwrap().iter().filter(|opening| opening.contains(part)).count()
    }
}

fn carry(mut caller: TcpStream, server_port: u16, openings: &Mutex<Vec<String>>) -> io::Result<()> {
    let mut opening = vec![0; 8192];
    let length = caller.read(&mut opening)?;
    openings.lock().unwrap().push(String::from_utf8_lossy(&opening[..length]).into());

    let mut server = TcpStream::connect(("127.0.0.1", server_port))?;
    server.write_all(&opening[..length])?;
    let (from_server, to_caller) = (server.try_clone()?, caller.try_clone()?);
    std::thread::spawn(move || copy_to_the_end(from_server, to_caller));
    copy_to_the_end(caller, server)
}

fn copy_to_the_end(mut from: TcpStream, mut to: TcpStream) -> io::Result<()> {
    let _ = io::copy(&mut from, &mut to);
    to.shutdown(Shutdown::Write)
}
