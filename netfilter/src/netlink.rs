//! One nf_tables transaction, or one route, over netlink. The numbers are those of the kernel's `nf_tables.h`,
//! `rtnetlink.h` and `netlink.h`.

use std::io;

use ipnet::Ipv6Net;
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketType, netlink, sockopt};

const REQUEST: u16 = 0x1;
const ACKNOWLEDGE: u16 = 0x4;
const REPLACE: u16 = 0x100;
const DUMP: u16 = 0x300;
const CREATE: u16 = 0x400;
const APPEND: u16 = 0x800;
const NESTED: u16 = 0x8000;
const ERROR_MESSAGE: u16 = 2;
const END_OF_DUMP: u16 = 3;
const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
const NF_TABLES: u16 = 10;
/// This family stands for IPv4 and IPv6 together.
const FAMILY_INET: u8 = 1;
/// The size of a `struct nlmsghdr`.
const HEADER: usize = 16;
pub const LOOPBACK_INDEX: u32 = 1;

#[derive(Clone, Copy, PartialEq)]
pub enum Verb {
    NewTable = 0,
    DeleteTable = 2,
    NewChain = 3,
    NewRule = 6,
    GetRule = 7,
}

/// One message of a transaction.
pub struct Step {
    pub verb: Verb,
    pub attributes: Vec<Attribute>,
}

/// An encoded attribute: its length, its kind, and its payload, padded to four bytes.
pub type Attribute = Vec<u8>;

pub fn bytes(kind: u16, payload: &[u8]) -> Attribute {
    let length = payload.len() as u16 + 4;
    let mut attribute = Vec::new();
    attribute.extend(length.to_ne_bytes());
    attribute.extend(kind.to_ne_bytes());
    attribute.extend(payload);
    attribute.resize(attribute.len().next_multiple_of(4), 0);
    attribute
}

pub fn number(kind: u16, value: u32) -> Attribute {
    bytes(kind, &value.to_be_bytes())
}

pub fn text(kind: u16, value: &str) -> Attribute {
    bytes(kind, &[value.as_bytes(), &[0]].concat())
}

pub fn nested(kind: u16, attributes: &[Attribute]) -> Attribute {
    bytes(kind | NESTED, &attributes.concat())
}

fn message(kind: u16, flags: u16, body: &[u8]) -> Vec<u8> {
    let length = (HEADER + body.len()) as u32;
    let mut message = Vec::new();
    message.extend(length.to_ne_bytes());
    message.extend(kind.to_ne_bytes());
    message.extend((flags | REQUEST).to_ne_bytes());
    // The sequence number and the sender's port are not needed for a single exchange.
    message.extend([0; 8]);
    message.extend(body);
    message
}

fn netfilter_message(kind: u16, flags: u16, family: u8, resource: u16, attributes: &[u8]) -> Vec<u8> {
    // The body starts with a `struct nfgenmsg`, whose version is 0.
    message(kind, flags, &[&[family, 0], &resource.to_be_bytes(), attributes].concat())
}

/// Makes every address of `network` one of the pod's own, as `ip route replace local NETWORK dev lo` does.
pub fn add_local_route(network: Ipv6Net) -> io::Result<()> {
    const NEW_ROUTE: u16 = 24;
    const FAMILY_IPV6: u8 = 10;
    const TABLE_LOCAL: u8 = 255;
    const PROTOCOL_STATIC: u8 = 4;
    const SCOPE_HOST: u8 = 254;
    const TYPE_LOCAL: u8 = 2;
    const DESTINATION: u16 = 1;
    const OUTPUT_INTERFACE: u16 = 4;
    // This is a `struct rtmsg`, with no source, no type of service and no flags.
    let mut body = vec![FAMILY_IPV6, network.prefix_len(), 0, 0, TABLE_LOCAL, PROTOCOL_STATIC, SCOPE_HOST, TYPE_LOCAL];
    body.extend([0; 4]);
    body.extend(bytes(DESTINATION, &network.network().octets()));
    body.extend(bytes(OUTPUT_INTERFACE, &LOOPBACK_INDEX.to_ne_bytes()));
    // The protocol for routes is the default one.
    send(None, &message(NEW_ROUTE, CREATE | REPLACE | ACKNOWLEDGE, &body))
}

/// The kernel carries out all of `steps`, or none.
pub fn commit(steps: &[Step]) -> io::Result<()> {
    let mut batch = netfilter_message(BATCH_BEGIN, 0, 0, NF_TABLES, &[]);
    for (index, Step { verb, attributes }) in steps.iter().enumerate() {
        let flags = if *verb == Verb::DeleteTable { 0 } else { CREATE | APPEND };
        let flags = if index + 1 == steps.len() { flags | ACKNOWLEDGE } else { flags };
        batch.extend(netfilter_message(NF_TABLES << 8 | *verb as u16, flags, FAMILY_INET, 0, &attributes.concat()));
    }
    batch.extend(netfilter_message(BATCH_END, 0, 0, NF_TABLES, &[]));
    send(Some(netlink::NETFILTER), &batch)
}

/// Whether the kernel has anything of what `query` asks for.
pub fn lists_any(Step { verb, attributes }: &Step) -> io::Result<bool> {
    let query = netfilter_message(NF_TABLES << 8 | *verb as u16, DUMP, FAMILY_INET, 0, &attributes.concat());
    match first_answer(Some(netlink::NETFILTER), &query)? {
        (ERROR_MESSAGE, code) => Err(io::Error::from_raw_os_error(-code)),
        (kind, _) => Ok(kind != END_OF_DUMP),
    }
}

/// The last message of `batch` must ask for an acknowledgement, which is an error message with the code 0. Any failure
/// comes before that.
fn send(protocol: Option<Protocol>, batch: &[u8]) -> io::Result<()> {
    match first_answer(protocol, batch)? {
        (ERROR_MESSAGE, 0) => Ok(()),
        (ERROR_MESSAGE, code) => Err(io::Error::from_raw_os_error(-code)),
        _ => Err(io::Error::other("the kernel did not acknowledge the rules")),
    }
}

/// Gives the kind of the kernel's first message, and the number right after its header.
fn first_answer(protocol: Option<Protocol>, request: &[u8]) -> io::Result<(u16, i32)> {
    let socket = net::socket(AddressFamily::NETLINK, SocketType::RAW, protocol)?;
    sockopt::set_socket_send_buffer_size(&socket, request.len().max(1 << 16))?;
    net::send(&socket, request, SendFlags::empty())?;
    // The kernel has answered by now.
    let mut answer = [0; HEADER + 4];
    net::recv(&socket, &mut answer, RecvFlags::DONTWAIT)?;
    let kind = u16::from_ne_bytes([answer[4], answer[5]]);
    let code = i32::from_ne_bytes([answer[HEADER], answer[HEADER + 1], answer[HEADER + 2], answer[HEADER + 3]]);
    Ok((kind, code))
}
