//! The few nftables expressions that the redirect rules are made of, and the table that holds them.
//!
//! The numbers are those of the kernel's `nf_tables.h`, and each has its name from there without the prefix `NFTA_` or
//! `NFT_`.

use std::{io, net::IpAddr};

use ipnet::IpNet;
use moorline_model::contract::redirect::Span;

use crate::netlink::{self, Attribute, LOOPBACK_INDEX, Step, Verb, bytes, nested, number, text};

/// Every expression here loads into this register, or reads from it.
const REG_1: u32 = 1;
const RULE_TABLE: u16 = 1;
const RULE_CHAIN: u16 = 2;

#[derive(Clone, Copy)]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
}

#[derive(Clone, Copy)]
pub enum Hook {
    Prerouting = 0,
    Output = 3,
    Postrouting = 4,
}

#[derive(Clone, Copy)]
pub enum ChainKind {
    /// It sees the first packet of each connection.
    Nat,
    /// It sees every packet, before connection tracking does.
    Raw,
}

impl ChainKind {
    fn type_name(self) -> &'static str {
        match self {
            Self::Nat => "nat",
            Self::Raw => "filter",
        }
    }

    fn priority(self) -> i32 {
        match self {
            // This is just ahead of other destination NAT, whose priority is -100.
            Self::Nat => -101,
            Self::Raw => -300,
        }
    }
}

/// What the kernel knows of a packet beside its bytes.
#[derive(Clone, Copy)]
enum Meta {
    OutputInterface = 5,
    User = 10,
    Group = 11,
    Family = 15,
    Protocol = 16,
}

#[derive(Clone, Copy)]
enum Header {
    Network = 1,
    Transport = 2,
}

/// Where the fields of an IP header stand, by their offsets.
struct IpHeader {
    /// The kernel's number for the address family.
    family: u8,
    time_to_live: u32,
    source: u32,
    destination: u32,
}

impl IpHeader {
    fn of(network: IpNet) -> Self {
        match network {
            IpNet::V4(_) => Self { family: 2, time_to_live: 8, source: 12, destination: 16 },
            IpNet::V6(_) => Self { family: 10, time_to_live: 7, source: 8, destination: 24 },
        }
    }
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

pub struct Chain {
    pub name: &'static str,
    pub kind: ChainKind,
    pub hook: Hook,
    pub rules: Vec<Rule>,
}

/// Expressions that pick out packets. Each must hold for the next to be looked at.
pub struct Match(Vec<Attribute>);

/// A match, with what becomes of its packets.
pub struct Rule(Vec<Attribute>);

/// Replaces the table whole, so that a rerun is safe and no packet meets half of the rules.
pub fn replace_table(table: &str, chains: &[Chain]) -> io::Result<()> {
    let mut steps = steps_to_remove(table);
    steps.push(on_table(Verb::NewTable, table));
    for chain in chains {
        steps.push(new_chain(table, chain));
        for rule in &chain.rules {
            steps.push(new_rule(table, chain, rule));
        }
    }
    netlink::commit(&steps)
}

pub fn remove_table(table: &str) -> io::Result<()> {
    netlink::commit(&steps_to_remove(table))
}

pub fn has_rules(table: &str, chain: &str) -> io::Result<bool> {
    netlink::lists_any(&Step {
        verb: Verb::GetRule,
        attributes: vec![text(RULE_TABLE, table), text(RULE_CHAIN, chain)],
    })
}

/// Deleting a table that does not exist fails, so it is created first.
fn steps_to_remove(table: &str) -> Vec<Step> {
    vec![on_table(Verb::NewTable, table), on_table(Verb::DeleteTable, table)]
}

fn on_table(verb: Verb, table: &str) -> Step {
    const TABLE_NAME: u16 = 1;
    Step { verb, attributes: vec![text(TABLE_NAME, table)] }
}

fn new_chain(table: &str, chain: &Chain) -> Step {
    const CHAIN_TABLE: u16 = 1;
    const CHAIN_NAME: u16 = 3;
    const CHAIN_HOOK: u16 = 4;
    const CHAIN_TYPE: u16 = 7;
    const HOOK_HOOKNUM: u16 = 1;
    const HOOK_PRIORITY: u16 = 2;
    let hook = [number(HOOK_HOOKNUM, chain.hook as u32), number(HOOK_PRIORITY, chain.kind.priority().cast_unsigned())];
    let attributes = vec![
        text(CHAIN_TABLE, table),
        text(CHAIN_NAME, chain.name),
        nested(CHAIN_HOOK, &hook),
        text(CHAIN_TYPE, chain.kind.type_name()),
    ];
    Step { verb: Verb::NewChain, attributes }
}

fn new_rule(table: &str, chain: &Chain, Rule(expressions): &Rule) -> Step {
    const RULE_EXPRESSIONS: u16 = 4;
    let attributes = vec![text(RULE_TABLE, table), text(RULE_CHAIN, chain.name), nested(RULE_EXPRESSIONS, expressions)];
    Step { verb: Verb::NewRule, attributes }
}

impl Match {
    pub fn protocol(protocol: Protocol) -> Self {
        Self::meta_is(Meta::Protocol, &[protocol as u8])
    }

    pub fn through_loopback() -> Self {
        Self::meta_is(Meta::OutputInterface, &LOOPBACK_INDEX.to_ne_bytes())
    }

    pub fn from_user(id: i64) -> Self {
        Self::meta_is(Meta::User, &(id as u32).to_ne_bytes())
    }

    pub fn from_group(id: i64) -> Self {
        Self::meta_is(Meta::Group, &(id as u32).to_ne_bytes())
    }

    pub fn from_users(Span { low, high }: Span) -> Self {
        Self(vec![load_meta(Meta::User), to_network_order(), within(&low.to_be_bytes(), &high.to_be_bytes())])
    }

    pub fn to_ports(protocol: Protocol, Span { low, high }: Span) -> Self {
        // TCP and UDP both have the destination port in the two bytes from offset 2.
        let load_port = load_header(Header::Transport, 2, 2);
        let ports = within(&(low as u16).to_be_bytes(), &(high as u16).to_be_bytes());
        Self::protocol(protocol).and(Self(vec![load_port, ports]))
    }

    pub fn from_port(protocol: Protocol, port: u16) -> Self {
        let load_port = load_header(Header::Transport, 0, 2);
        Self::protocol(protocol).and(Self(vec![load_port, equals(&port.to_be_bytes())]))
    }

    pub fn to_network(network: IpNet) -> Self {
        Self::address_within(IpHeader::of(network).destination, network)
    }

    pub fn from_network(network: IpNet) -> Self {
        Self::address_within(IpHeader::of(network).source, network)
    }

    /// This must follow a match for `network`, whose family says where the time to live stands.
    pub fn time_to_live(network: IpNet, hops: u8) -> Self {
        Self(vec![load_header(Header::Network, IpHeader::of(network).time_to_live, 1), equals(&[hops])])
    }

    fn address_within(offset: u32, network: IpNet) -> Self {
        let low = octets(network.network());
        let load_address = load_header(Header::Network, offset, low.len() as u32);
        let addresses = within(&low, &octets(network.broadcast()));
        Self::meta_is(Meta::Family, &[IpHeader::of(network).family]).and(Self(vec![load_address, addresses]))
    }

    pub fn and(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    /// The packets go on as they are, and no later rule sees them.
    pub fn leave_alone(mut self) -> Rule {
        const REG_VERDICT: u32 = 0;
        const DATA_VERDICT: u16 = 2;
        const VERDICT_CODE: u16 = 1;
        const NF_ACCEPT: u32 = 1;
        self.0.push(immediate(REG_VERDICT, nested(DATA_VERDICT, &[number(VERDICT_CODE, NF_ACCEPT)])));
        Rule(self.0)
    }

    /// Connection tracking passes the packets by, unless it has seen them already on their way through loopback.
    pub fn do_not_track(mut self) -> Rule {
        self.0.push(expression("notrack", &[]));
        Rule(self.0)
    }

    /// The packets go to this port of the pod itself.
    pub fn redirect_to(mut self, port: u16) -> Rule {
        const REDIR_REG_PROTO_MIN: u16 = 1;
        self.0.push(immediate(REG_1, value(&port.to_be_bytes())));
        self.0.push(expression("redir", &[number(REDIR_REG_PROTO_MIN, REG_1)]));
        Rule(self.0)
    }

    /// The connection gets a source address that has another first byte. This must follow a match for `network`.
    pub fn replace_first_byte_of_source(mut self, network: IpNet, first_byte: u8) -> Rule {
        const NAT_TYPE: u16 = 1;
        const NAT_FAMILY: u16 = 2;
        const NAT_REG_ADDR_MIN: u16 = 3;
        const NAT_SNAT: u32 = 0;
        let header = IpHeader::of(network);
        let length = octets(network.network()).len();
        let nat =
            [number(NAT_TYPE, NAT_SNAT), number(NAT_FAMILY, header.family.into()), number(NAT_REG_ADDR_MIN, REG_1)];
        self.0.push(load_header(Header::Network, header.source, length as u32));
        self.0.push(set_first_byte(length, first_byte));
        self.0.push(expression("nat", &nat));
        Rule(self.0)
    }

    fn meta_is(key: Meta, expected: &[u8]) -> Self {
        Self(vec![load_meta(key), equals(expected)])
    }
}

fn equals(expected: &[u8]) -> Attribute {
    const CMP_SREG: u16 = 1;
    const CMP_OP: u16 = 2;
    const CMP_DATA: u16 = 3;
    const CMP_EQ: u32 = 0;
    expression("cmp", &[number(CMP_SREG, REG_1), number(CMP_OP, CMP_EQ), nested(CMP_DATA, &[value(expected)])])
}

/// Changes the first of the `length` bytes in the register. The kernel computes `(register & mask) ^ xor`.
fn set_first_byte(length: usize, first_byte: u8) -> Attribute {
    const BITWISE_SREG: u16 = 1;
    const BITWISE_DREG: u16 = 2;
    const BITWISE_LEN: u16 = 3;
    const BITWISE_MASK: u16 = 4;
    const BITWISE_XOR: u16 = 5;
    let mut mask = vec![0xff; length];
    mask[0] = 0;
    let mut xor = vec![0; length];
    xor[0] = first_byte;
    let attributes = [
        number(BITWISE_SREG, REG_1),
        number(BITWISE_DREG, REG_1),
        number(BITWISE_LEN, length as u32),
        nested(BITWISE_MASK, &[value(&mask)]),
        nested(BITWISE_XOR, &[value(&xor)]),
    ];
    expression("bitwise", &attributes)
}

fn expression(name: &str, attributes: &[Attribute]) -> Attribute {
    const LIST_ELEM: u16 = 1;
    const EXPR_NAME: u16 = 1;
    const EXPR_DATA: u16 = 2;
    nested(LIST_ELEM, &[text(EXPR_NAME, name), nested(EXPR_DATA, attributes)])
}

fn value(payload: &[u8]) -> Attribute {
    const DATA_VALUE: u16 = 1;
    bytes(DATA_VALUE, payload)
}

fn immediate(register: u32, data: Attribute) -> Attribute {
    const IMMEDIATE_DREG: u16 = 1;
    const IMMEDIATE_DATA: u16 = 2;
    expression("immediate", &[number(IMMEDIATE_DREG, register), nested(IMMEDIATE_DATA, &[data])])
}

fn load_meta(key: Meta) -> Attribute {
    const META_DREG: u16 = 1;
    const META_KEY: u16 = 2;
    expression("meta", &[number(META_DREG, REG_1), number(META_KEY, key as u32)])
}

fn load_header(header: Header, offset: u32, length: u32) -> Attribute {
    const PAYLOAD_DREG: u16 = 1;
    const PAYLOAD_BASE: u16 = 2;
    const PAYLOAD_OFFSET: u16 = 3;
    const PAYLOAD_LEN: u16 = 4;
    let attributes = [
        number(PAYLOAD_DREG, REG_1),
        number(PAYLOAD_BASE, header as u32),
        number(PAYLOAD_OFFSET, offset),
        number(PAYLOAD_LEN, length),
    ];
    expression("payload", &attributes)
}

/// Turns the four bytes in the register into network order.
fn to_network_order() -> Attribute {
    const BYTEORDER_SREG: u16 = 1;
    const BYTEORDER_DREG: u16 = 2;
    const BYTEORDER_OP: u16 = 3;
    const BYTEORDER_LEN: u16 = 4;
    const BYTEORDER_SIZE: u16 = 5;
    const BYTEORDER_HTON: u32 = 1;
    let attributes = [
        number(BYTEORDER_SREG, REG_1),
        number(BYTEORDER_DREG, REG_1),
        number(BYTEORDER_OP, BYTEORDER_HTON),
        number(BYTEORDER_LEN, 4),
        number(BYTEORDER_SIZE, 4),
    ];
    expression("byteorder", &attributes)
}

/// The kernel compares byte by byte, so the register and both ends must be in network order.
fn within(low: &[u8], high: &[u8]) -> Attribute {
    const RANGE_SREG: u16 = 1;
    const RANGE_OP: u16 = 2;
    const RANGE_FROM_DATA: u16 = 3;
    const RANGE_TO_DATA: u16 = 4;
    const RANGE_EQ: u32 = 0;
    let attributes = [
        number(RANGE_SREG, REG_1),
        number(RANGE_OP, RANGE_EQ),
        nested(RANGE_FROM_DATA, &[value(low)]),
        nested(RANGE_TO_DATA, &[value(high)]),
    ];
    expression("range", &attributes)
}
