//! The grammar of a port in an annotation.

use crate::{
    kubernetes::{NamedPorts, Pod},
    text::value::port_number,
};

/// A port of `pod`, by name or by number.
pub fn parse(text: &str, pod: &Pod) -> Result<u16, String> {
    parse_among(text, &pod.named_ports(), pod)
}

/// The same as [`parse`], for each item of a list that may be long.
pub fn parse_among(text: &str, named_ports: &NamedPorts<'_>, pod: &Pod) -> Result<u16, String> {
    let text = text.trim();
    if let Some(port) = named_ports.get(text).or_else(|| port_number(text)) {
        return Ok(port);
    }
    let names: Vec<&str> = pod.ports().map(|port| port.name.as_str()).filter(|name| !name.is_empty()).collect();
    let known = if names.is_empty() { "this pod names none".into() } else { names.join(", ") };
    Err(format!("a port from 1 to 65535, or the name of a container port ({known})"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_keep_their_radix() {
        let read = |text| parse(text, &Pod::default()).ok();
        assert_eq!(["8080", " 80\n", "0x1F90", "010"].map(read), [8080, 80, 8080, 8].map(Some));
        assert_eq!(["", "0", "65536", "-1", "http", "08"].map(read), [None; 6]);
    }
}
