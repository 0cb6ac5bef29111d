//! Small apps on loopback, and calls to them.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    time::Duration,
};

use crate::process::free_port;

/// An app that reads to the end, and only then answers with its name and what it read. Gives its port.
pub fn echo(name: &'static str) -> u16 {
    let listener = TcpListener::bind(("127.0.0.1", free_port())).unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            std::thread::spawn(move || {
                let mut received = Vec::new();
                if stream.read_to_end(&mut received).is_ok() {
                    let _ = stream.write_all(&[name.as_bytes(), b":", &received].concat());
                }
            });
        }
    });
    port
}

pub fn connect(port: u16) -> std::io::Result<TcpStream> {
    let stream = TcpStream::connect(("127.0.0.1", port))?;
    stream.set_read_timeout(Some(Duration::from_secs(20)))?;
    Ok(stream)
}

/// Sends `message` on a new connection, half-closes, and gives the answer. The answer is empty if the call is refused.
pub fn call(port: u16, message: &str) -> String {
    match connect(port) {
        Ok(stream) => finish(stream, message),
        Err(_) => String::new(),
    }
}

/// Does what [`call`] does, on a connection that is already open.
pub fn finish(mut stream: TcpStream, message: &str) -> String {
    if stream.write_all(message.as_bytes()).is_ok() {
        let _ = stream.shutdown(Shutdown::Write);
    }
    let mut answer = String::new();
    let _ = stream.read_to_string(&mut answer);
    answer
}

/// Calls a port on loopback with HTTP. It needs no half-close, which Consul's own proxy does not pass on.
pub fn get(port: u16) -> Option<String> {
    ureq::get(format!("http://127.0.0.1:{port}")).call().ok()?.body_mut().read_to_string().ok()
}

/// The body of a successful answer.
pub fn http_get(url: &str) -> Option<String> {
    let agent = ureq::Agent::config_builder().timeout_global(Some(std::time::Duration::from_secs(10))).build();
    agent.new_agent().get(url).call().ok()?.body_mut().read_to_string().ok()
}
