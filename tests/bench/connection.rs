//! One kept-alive HTTP/1.1 connection, with so little of its own that what it times is the server.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    ops::Range,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use tokio_rustls::rustls::{
    self, ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

pub struct Connection(BufReader<Box<dyn Stream>>);

pub struct Answer {
    pub status: u16,
    pub body: Vec<u8>,
}

fn lab_file(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("LAB_DIR").unwrap()).join(name)
}

fn connect(port: u16) -> TcpStream {
    let stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

pub fn api_server_port() -> u16 {
    let settings = std::fs::read_to_string(lab_file("kubeconfig")).unwrap();
    let url = settings.split('"').find(|part| part.starts_with("https://")).unwrap();
    url.rsplit(':').next().unwrap().parse().unwrap()
}

/// Calls `work` for each index, on that many threads, each with a connection of its own.
pub fn in_parallel(
    indexes: Range<usize>,
    threads: usize,
    connect: impl Fn() -> Connection + Sync,
    work: impl Fn(&mut Connection, usize) + Sync,
) {
    let next = Mutex::new(indexes);
    std::thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                let mut connection = connect();
                loop {
                    let Some(index) = next.lock().unwrap().next() else { break };
                    work(&mut connection, index);
                }
            });
        }
    });
}

pub fn request(method: &str, path: &str, body: &str) -> Vec<u8> {
    request_for("*/*", method, path, body)
}

pub fn request_for(accept: &str, method: &str, path: &str, body: &str) -> Vec<u8> {
    let kind = if method == "PATCH" { "application/strategic-merge-patch+json" } else { "application/json" };
    format!(
        "{method} {path} HTTP/1.1\r\nhost: lab\r\naccept: {accept}\r\ncontent-type: {kind}\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
    .into()
}

impl Connection {
    pub fn plain(port: u16) -> Self {
        Self(BufReader::with_capacity(64 << 10, Box::new(connect(port))))
    }

    /// With the lab's client certificate, for a server that asks.
    pub fn secure(port: u16, ca_pem: &[u8]) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(ca_pem).flatten());
        let chain = CertificateDer::from_pem_file(lab_file("admin.crt"));
        let key = PrivateKeyDer::from_pem_file(lab_file("admin.key"));
        let settings = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let settings = settings.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        Self::with_tls(port, settings.with_client_auth_cert(vec![chain.unwrap()], key.unwrap()).unwrap().into())
    }

    pub fn with_tls(port: u16, settings: Arc<ClientConfig>) -> Self {
        let session = ClientConnection::new(settings, "127.0.0.1".try_into().unwrap()).unwrap();
        Self(BufReader::with_capacity(64 << 10, Box::new(StreamOwned::new(session, connect(port)))))
    }

    pub fn to_api_server() -> Self {
        Self::secure(api_server_port(), &std::fs::read(lab_file("ca.crt")).unwrap())
    }

    pub fn send(&mut self, request: &[u8]) {
        self.0.get_mut().write_all(request).and_then(|()| self.0.get_mut().flush()).unwrap();
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        assert!(self.0.read_line(&mut line).unwrap() > 0, "the server closed the connection");
        line
    }

    pub fn answer(&mut self) -> Answer {
        // The line reads `HTTP/1.1 200 OK`.
        let status = self.line()[9..12].parse().unwrap();
        let mut length = None;
        while let Some((name, value)) = self.line().split_once(':') {
            if name.eq_ignore_ascii_case("content-length") {
                length = Some(value.trim().parse().unwrap());
            }
        }

        let mut body = Vec::new();
        match length {
            Some(length) => self.read_into(&mut body, length),
            None => self.read_chunks_into(&mut body),
        }
        Answer { status, body }
    }

    fn read_into(&mut self, body: &mut Vec<u8>, length: u64) {
        self.0.by_ref().take(length).read_to_end(body).unwrap();
    }

    fn read_chunks_into(&mut self, body: &mut Vec<u8>) {
        loop {
            let size = u64::from_str_radix(self.line().trim(), 16).unwrap();
            self.read_into(body, size);
            // A line break follows every chunk, also the empty one at the end.
            self.line();
            if size == 0 {
                return;
            }
        }
    }

    /// The body of an answer that must be a success.
    pub fn exchange(&mut self, request: &[u8]) -> Vec<u8> {
        self.send(request);
        let Answer { status, body } = self.answer();
        assert!(status < 300, "{status}: {}", String::from_utf8_lossy(&body));
        body
    }
}
