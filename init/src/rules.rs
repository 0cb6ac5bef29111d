//! The pod's redirect rules, as one nftables table.

use std::{
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr},
};

use ipnet::IpNet;
use moorline_model::contract::{
    injected_pod::{DNS_PORT, INIT_UID, OUTBOUND_PORT, PUBLIC_PORT, SIDECAR_UID},
    keys,
    redirect::{Redirect, Span},
};

use crate::netlink::{self, Attribute, Verb, bytes, nested, number, text};

const TABLE: &str = "moorline";
const REGISTER: u32 = 1;
const LOOPBACK_INDEX: u32 = 1;
const TCP: u8 = 6;
const UDP: u8 = 17;
/// Just ahead of other destination NAT.
const PRIORITY: i32 = -101;

#[derive(Clone, Copy)]
enum Hook {
    Prerouting = 0,
    Output = 3,
}

#[derive(Clone, Copy)]
enum Meta {
    OutputInterface = 5,
    User = 10,
    Group = 11,
    Family = 15,
    Protocol = 16,
}

/// Expressions, of which each must hold for the next to be looked at.
type Rule = Vec<Attribute>;

/// Replaces the table whole, so that a rerun is safe and no packet meets half of the rules.
pub fn apply(redirect: &Redirect, name_server: Option<IpAddr>) -> anyhow::Result<()> {
    let table = || text(1, TABLE);
    let mut steps = Vec::from([Verb::NewTable, Verb::DeleteTable, Verb::NewTable].map(|verb| (verb, vec![table()])));
    let chains =
        [("inbound", Hook::Prerouting, inbound(redirect)), ("outbound", Hook::Output, outbound(redirect, name_server))];
    for (chain, hook, rules) in chains {
        let hook = nested(4, &[number(1, hook as u32), number(2, PRIORITY.cast_unsigned())]);
        steps.push((Verb::NewChain, vec![table(), text(3, chain), hook, text(7, "nat")]));
        steps.extend(rules.iter().map(|rule| (Verb::NewRule, vec![table(), text(2, chain), nested(4, rule)])));
    }
    netlink::commit(&steps).map_err(|error| {
        let need = match error.kind() {
            ErrorKind::PermissionDenied => "connect-init must run as root with NET_ADMIN, which something has taken away",
            _ => "the node needs Linux 5.2 or later, with the modules nf_tables, nft_chain_nat and nft_redir",
        };
        anyhow::anyhow!(
            "error applying traffic redirection rules: {error}\n  fix: {need};\n  or call explicit upstreams only, with \
             the annotation {}: \"false\"",
            keys::TRANSPARENT_PROXY
        )
    })
}

fn inbound(redirect: &Redirect) -> Vec<Rule> {
    let excluded = redirect.inbound_ports.iter().map(|ports| leave_alone(to_ports(TCP, *ports)));
    excluded.chain([send_to(meta_is(Meta::Protocol, &[TCP]), PUBLIC_PORT)]).collect()
}

fn outbound(redirect: &Redirect, name_server: Option<IpAddr>) -> Vec<Rule> {
    let id = |key, id: i64| meta_is(key, &(id as u32).to_ne_bytes());
    // Loopback covers the pod's own addresses. A rerun of connect-init is root, and is known by its group.
    let own = [
        meta_is(Meta::OutputInterface, &LOOPBACK_INDEX.to_ne_bytes()),
        id(Meta::User, SIDECAR_UID),
        id(Meta::Group, INIT_UID),
    ];
    let excluded = (own.into_iter())
        .chain(redirect.users.iter().map(|users| from_users(*users)))
        .chain(redirect.outbound_networks.iter().map(|network| to_network(*network)))
        .chain(redirect.outbound_ports.iter().map(|ports| to_ports(TCP, *ports)));
    let dns = |server: IpAddr, protocol| {
        send_to([to_network(server.into()), to_ports(protocol, 53.into())].concat(), DNS_PORT)
    };
    let on_loopback = [UDP, TCP].into_iter().filter(|_| redirect.dns_on_loopback);
    (on_loopback.map(|protocol| dns(Ipv4Addr::LOCALHOST.into(), protocol)))
        .chain(excluded.map(leave_alone))
        .chain(name_server.filter(|_| redirect.dns_domain.is_some()).map(|server| dns(server, UDP)))
        .chain([send_to(meta_is(Meta::Protocol, &[TCP]), OUTBOUND_PORT)])
        .collect()
}

fn expression(name: &str, attributes: &[Attribute]) -> Attribute {
    nested(1, &[text(1, name), nested(2, attributes)])
}

fn data(kind: u16, value: &[u8]) -> Attribute {
    nested(kind, &[bytes(1, value)])
}

fn load_meta(key: Meta) -> Attribute {
    expression("meta", &[number(1, REGISTER), number(2, key as u32)])
}

fn meta_is(key: Meta, value: &[u8]) -> Rule {
    vec![load_meta(key), expression("cmp", &[number(1, REGISTER), number(2, 0), data(3, value)])]
}

/// Compares byte by byte, so all is in network order.
fn within(low: &[u8], high: &[u8]) -> Attribute {
    expression("range", &[number(1, REGISTER), number(2, 0), data(3, low), data(4, high)])
}

/// `header` is 1 for IP's, and 2 for the transport's.
fn load_header(header: u32, offset: u32, length: u32) -> Attribute {
    expression("payload", &[number(1, REGISTER), number(2, header), number(3, offset), number(4, length)])
}

fn to_ports(protocol: u8, Span { low, high }: Span) -> Rule {
    let ports = within(&(low as u16).to_be_bytes(), &(high as u16).to_be_bytes());
    [meta_is(Meta::Protocol, &[protocol]), vec![load_header(2, 2, 2), ports]].concat()
}

fn to_network(network: IpNet) -> Rule {
    let (family, load, addresses) = match network {
        IpNet::V4(net) => (2, load_header(1, 16, 4), within(&net.network().octets(), &net.broadcast().octets())),
        IpNet::V6(net) => (10, load_header(1, 24, 16), within(&net.network().octets(), &net.broadcast().octets())),
    };
    [meta_is(Meta::Family, &[family]), vec![load, addresses]].concat()
}

fn from_users(Span { low, high }: Span) -> Rule {
    let to_network_order = [number(1, REGISTER), number(2, REGISTER), number(3, 1), number(4, 4), number(5, 4)];
    vec![
        load_meta(Meta::User),
        expression("byteorder", &to_network_order),
        within(&low.to_be_bytes(), &high.to_be_bytes()),
    ]
}

fn leave_alone(mut rule: Rule) -> Rule {
    let accept = nested(2, &[nested(2, &[number(1, 1)])]);
    rule.push(expression("immediate", &[number(1, 0), accept]));
    rule
}

fn send_to(mut rule: Rule, port: u16) -> Rule {
    rule.push(expression("immediate", &[number(1, REGISTER), data(2, &port.to_be_bytes())]));
    rule.push(expression("redir", &[number(1, REGISTER)]));
    rule
}
