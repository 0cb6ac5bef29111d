//! The redirects that an app sends to a probe.

use std::net::IpAddr;

use moorline_model::contract::probe::HttpGet;
use moorline_sidecar::location::{Target, parse_url};

/// The first line is the probe's path, and each further one a `Location` header.
pub fn follow(bytes: &[u8]) {
    for pod in ["10.0.0.7", "fd00::7"] {
        follow_within(pod.parse().expect("an address"), bytes);
    }
}

fn follow_within(pod: IpAddr, bytes: &[u8]) {
    let mut lines = bytes.split(|byte| *byte == b'\n');
    let path = format!("/{}", String::from_utf8_lossy(lines.next().unwrap_or_default()));
    let mut target = Target::first(&HttpGet { tls: false, path, headers: Vec::new() }, 8080);
    for line in lines {
        let Ok(location) = parse_url(line) else { continue };
        let Ok(Some(next)) = target.follow(pod, &location) else { continue };
        // Nothing in the path may break out of the request's line, or name another host.
        let uri: http::Uri = next.path.parse().unwrap_or_else(|error| panic!("{:?}: {error}", next.path));
        assert!(next.path.starts_with('/') && uri.host().is_none(), "{:?}", next.path);
        target = next;
    }
}
