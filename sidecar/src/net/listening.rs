//! The pod's listening sockets, from the kernel's tables. Unlike a connection, this does not disturb the app.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    net::{IpAddr, SocketAddr},
};

/// The tables' code for the state LISTEN.
const LISTEN: &str = "0A";

/// Gives `None` where the kernel has no such table.
pub fn sockets() -> Option<Vec<SocketAddr>> {
    let mut sockets = read("/proc/net/tcp")?;
    sockets.extend(read("/proc/net/tcp6").unwrap_or_default());
    sockets.sort();
    sockets.dedup();
    Some(sockets)
}

fn read(table: &str) -> Option<Vec<SocketAddr>> {
    let rows = BufReader::new(File::open(table).ok()?).lines().skip(1);
    // The listening sockets come first, and a busy pod has many thousand others.
    Some(rows.map_while(|row| listening_socket(&row.ok()?)).collect())
}

/// A row begins with its number, the local address, the remote address and the state.
fn listening_socket(row: &str) -> Option<SocketAddr> {
    let [_, local, _, LISTEN, ..] = row.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let (address, port) = local.split_once(':')?;
    // An address is written as 32-bit words, each in the machine's own byte order.
    let mut bytes = Vec::new();
    for start in (0..address.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(address.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let address = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(ipv4) => IpAddr::from(ipv4),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(&bytes[..]).ok()?).to_canonical(),
    };
    Some(SocketAddr::new(address, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_listener_is_listed_and_a_connection_is_not() {
        let listener = TcpListener::bind("127.0.0.3:0").unwrap();
        let connection = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let listed = sockets().unwrap();
        assert!(listed.contains(&listener.local_addr().unwrap()));
        assert!(!listed.contains(&connection.local_addr().unwrap()));
    }
}
