//! The pod's redirect rules, in nftables.

use std::{
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr},
};

use anyhow::Context;
use ipnet::IpNet;
use moorline_model::contract::{
    caller_address::{self, LOCAL_IPV4, LOCAL_IPV6},
    cni_plugin::Rules,
    injected_pod::{DNS_PORT, OUTBOUND_PORT, PUBLIC_PORT},
    keys,
    redirect::Redirect,
};

use crate::{
    netlink,
    nftables::{self, Chain, ChainKind, Hook, Match, Protocol, Rule},
};

const TABLE: &str = "moorline";
/// These rules have a table of their own, so that a node that cannot take them still gets the others.
const DNS_TABLE: &str = "moorline-dns";
const OUTBOUND: &str = "outbound";
const NAME_SERVERS_PORT: u16 = 53;

pub fn apply(rules: &Rules, name_server: Option<IpAddr>, has_ipv6: bool) -> anyhow::Result<()> {
    let redirect = &rules.redirect;
    let mut outbound = outbound(redirect, name_server);
    outbound.insert(0, for_the_pods_own_test(rules));
    let mut chains = vec![
        Chain { name: "inbound", kind: ChainKind::Nat, hook: Hook::Prerouting, rules: inbound(redirect) },
        Chain { name: OUTBOUND, kind: ChainKind::Nat, hook: Hook::Output, rules: outbound },
    ];
    if redirect.keeps_caller_address {
        let mut rules = restore_caller_address(redirect, LOCAL_IPV4.into());
        if has_ipv6 {
            rules.extend(restore_caller_address(redirect, LOCAL_IPV6.into()));
        }
        chains.push(Chain { name: "caller-address", kind: ChainKind::Nat, hook: Hook::Postrouting, rules });
    }
    if redirect.keeps_caller_address && has_ipv6 {
        netlink::add_local_route(LOCAL_IPV6)
            .map_err(with_its_fix)
            .with_context(|| format!("cannot add the route for {}", keys::CALLER_ADDRESS))?;
    }
    if redirect.dns_domain.is_some()
        && let Some(name_server) = name_server
        && let Err(error) = nftables::replace_table(DNS_TABLE, &untracked_queries(redirect, name_server))
        && error.kind() != ErrorKind::PermissionDenied
    {
        tracing::warn!(%error, "a look-up of a Consul name may fail now and then; load the module nft_ct on this node");
    }
    // This comes last, as a pod that waits for its rules goes on when it sees this table.
    nftables::replace_table(TABLE, &chains).map_err(with_its_fix)
}

pub fn are_present() -> anyhow::Result<bool> {
    Ok(nftables::has_rules(TABLE, OUTBOUND)?)
}

pub fn remove() -> anyhow::Result<()> {
    nftables::remove_table(TABLE)?;
    Ok(nftables::remove_table(DNS_TABLE)?)
}

/// The kernel remembers a UDP exchange for up to two minutes, and applies the redirection only to its first packet. If the
/// app were given a port from which the sidecar has just asked, its query would go past the sidecar too.
fn untracked_queries(redirect: &Redirect, name_server: IpAddr) -> [Chain; 2] {
    let mut queries = Vec::new();
    for sender in exempt_senders(redirect) {
        queries.push(sender.and(query_to(name_server, Protocol::Udp)).do_not_track());
    }
    let answer = Match::from_network(name_server.into()).and(Match::from_port(Protocol::Udp, NAME_SERVERS_PORT));
    [
        Chain { name: "queries", kind: ChainKind::Raw, hook: Hook::Output, rules: queries },
        Chain { name: "answers", kind: ChainKind::Raw, hook: Hook::Prerouting, rules: vec![answer.do_not_track()] },
    ]
}

/// The processes whose traffic is not redirected.
fn exempt_senders(redirect: &Redirect) -> Vec<Match> {
    // A rerun of connect-init is root, and is known by its group.
    let mut senders = vec![Match::from_user(redirect.user_ids.sidecar), Match::from_group(redirect.user_ids.init)];
    senders.extend(redirect.users.iter().copied().map(Match::from_users));
    senders
}

/// `local` is the network from which the sidecar connects to the pod's address on a caller's behalf.
fn restore_caller_address(redirect: &Redirect, local: IpNet) -> Vec<Rule> {
    // The sidecar's ordinary connections to loopback come from that network too.
    let mut rules = vec![Match::to_network(local).leave_alone()];
    for first_byte in caller_address::first_bytes(local) {
        let on_a_callers_behalf = Match::from_network(local)
            .and(Match::time_to_live(local, first_byte))
            .and(Match::from_user(redirect.user_ids.sidecar));
        rules.push(on_a_callers_behalf.replace_first_byte_of_source(local, first_byte));
    }
    rules
}

fn with_its_fix(error: std::io::Error) -> anyhow::Error {
    let need = match error.kind() {
        ErrorKind::PermissionDenied => "connect-init must run as root with NET_ADMIN, which something has taken away",
        _ => "the node needs Linux 5.2 or later, with the modules nf_tables, nft_chain_nat, nft_nat and nft_redir",
    };
    anyhow::anyhow!(
        "error applying traffic redirection rules: {error}\n  fix: {need};\n  or call explicit upstreams only, with \
         the annotation {}: \"false\"",
        keys::TRANSPARENT_PROXY
    )
}

fn for_the_pods_own_test(rules: &Rules) -> Rule {
    let address = rules.test_address();
    let to_the_address =
        Match::to_network(address.ip().into()).and(Match::to_ports(Protocol::Tcp, address.port().into()));
    to_the_address.and(Match::from_user(rules.redirect.user_ids.wait)).redirect_to(OUTBOUND_PORT)
}

fn inbound(redirect: &Redirect) -> Vec<Rule> {
    let mut rules = Vec::new();
    for &ports in &redirect.inbound_ports {
        rules.push(Match::to_ports(Protocol::Tcp, ports).leave_alone());
    }
    rules.push(Match::protocol(Protocol::Tcp).redirect_to(PUBLIC_PORT));
    rules
}

/// The first rule that matches a packet decides.
fn outbound(redirect: &Redirect, name_server: Option<IpAddr>) -> Vec<Rule> {
    let mut rules = Vec::new();
    if redirect.dns_on_loopback {
        rules.push(dns_to_sidecar(Ipv4Addr::LOCALHOST.into(), Protocol::Udp));
        rules.push(dns_to_sidecar(Ipv4Addr::LOCALHOST.into(), Protocol::Tcp));
    }

    // Loopback also carries what the pod sends to its own addresses.
    rules.push(Match::through_loopback().leave_alone());
    rules.extend(exempt_senders(redirect).into_iter().map(Match::leave_alone));
    for &network in &redirect.outbound_networks {
        rules.push(Match::to_network(network).leave_alone());
    }
    for &ports in &redirect.outbound_ports {
        rules.push(Match::to_ports(Protocol::Tcp, ports).leave_alone());
    }

    if redirect.dns_domain.is_some()
        && let Some(name_server) = name_server
    {
        rules.push(dns_to_sidecar(name_server, Protocol::Udp));
    }
    rules.push(Match::protocol(Protocol::Tcp).redirect_to(OUTBOUND_PORT));
    rules
}

fn dns_to_sidecar(name_server: IpAddr, protocol: Protocol) -> Rule {
    query_to(name_server, protocol).redirect_to(DNS_PORT)
}

fn query_to(name_server: IpAddr, protocol: Protocol) -> Match {
    Match::to_network(name_server.into()).and(Match::to_ports(protocol, NAME_SERVERS_PORT.into()))
}
