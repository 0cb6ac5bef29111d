//! Turns records into a reply that fits its transport.

use std::net::IpAddr;

use simple_dns::{
    CLASS, Name, Packet, PacketFlag, ResourceRecord,
    rdata::{OPT, RData},
};

use super::name_server::MAX_DATAGRAM;

/// A datagram may have this size where the query offers no other through EDNS.
const CLASSIC_DATAGRAM: usize = 512;
/// No record is shorter than an A record with a compressed name.
const SHORTEST_RECORD: usize = 16;

#[derive(Default)]
pub(super) struct Records {
    pub answers: Vec<ResourceRecord<'static>>,
    /// The addresses of the answers' targets, which spare the client a look-up for each.
    pub additional: Vec<ResourceRecord<'static>>,
}

/// As in Consul's own answers, a time to live of 0 keeps clients from caching a pod's address.
pub(super) fn record(name: &Name<'static>, data: RData<'static>) -> ResourceRecord<'static> {
    ResourceRecord::new(name.clone(), CLASS::IN, 0, data)
}

pub(super) fn address_record(name: &Name<'static>, address: IpAddr) -> ResourceRecord<'static> {
    match address {
        IpAddr::V4(address) => record(name, RData::A(address.into())),
        IpAddr::V6(address) => record(name, RData::AAAA(address.into())),
    }
}

pub(super) fn datagram_limit(query: &Packet<'_>) -> usize {
    let offered = query.opt().map_or(0, |edns| usize::from(edns.udp_packet_size));
    offered.clamp(CLASSIC_DATAGRAM, MAX_DATAGRAM)
}

/// The reply has `limit` bytes at most. If answers are left out for that, it is marked as truncated.
pub(super) fn build(query: &Packet<'_>, records: Records, limit: usize) -> Option<Vec<u8>> {
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::AUTHORITATIVE_ANSWER | PacketFlag::RECURSION_AVAILABLE);
    if query.has_flags(PacketFlag::RECURSION_DESIRED) {
        reply.set_flags(PacketFlag::RECURSION_DESIRED);
    }
    if query.opt().is_some() {
        *reply.opt_mut() = Some(OPT { opt_codes: Vec::new(), udp_packet_size: MAX_DATAGRAM as u16, version: 0 });
    }
    reply.questions.clone_from(&query.questions);

    let all_answers = records.answers.len();
    reply.answers = records.answers;
    reply.answers.truncate(limit / SHORTEST_RECORD);
    // A name can point only into the first 16 KiB of a message, so a long one does without these.
    if limit.min(MAX_DATAGRAM) / SHORTEST_RECORD > all_answers {
        reply.additional_records = records.additional;
    }
    loop {
        if reply.answers.len() < all_answers {
            reply.set_flags(PacketFlag::TRUNCATION);
        }
        let bytes = reply.build_bytes_vec_compressed().ok()?;
        if bytes.len() <= limit || reply.answers.is_empty() {
            return Some(bytes);
        }
        if reply.additional_records.is_empty() {
            reply.answers.truncate(reply.answers.len() * limit / bytes.len());
        }
        reply.additional_records.clear();
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use simple_dns::{Question, TYPE, rdata::SRV};

    use super::*;

    /// How many answers and additional records the reply for that many instances has, and whether it is truncated.
    fn reply_to_srv(instances: u32, limit: usize) -> (usize, usize, bool) {
        let name = Name::new_unchecked("api.service.consul");
        let mut query = Packet::new_query(7);
        query.questions.push(Question::new(name.clone(), TYPE::SRV.into(), CLASS::IN.into(), false));
        let mut records = Records::default();
        for number in 0..instances {
            let target = Name::new_unchecked(&format!("{number:08x}.addr.dc1.consul")).into_owned();
            records.additional.push(address_record(&target, Ipv4Addr::from_bits(number).into()));
            records.answers.push(record(&name, RData::SRV(SRV { priority: 1, weight: 1, port: 80, target })));
        }
        let additional = records.additional.clone();

        let bytes = build(&query, records, limit).unwrap();

        assert!(bytes.len() <= limit);
        let reply = Packet::parse(&bytes).unwrap();
        assert!(reply.additional_records.is_empty() || reply.additional_records == additional);
        (reply.answers.len(), reply.additional_records.len(), reply.has_flags(PacketFlag::TRUNCATION))
    }

    #[test]
    fn a_reply_loses_its_additional_records_first_and_is_truncated_only_if_it_loses_answers() {
        assert_eq!(reply_to_srv(2, 512), (2, 2, false));
        assert_eq!(reply_to_srv(10, 512), (10, 0, false));
        assert_eq!(reply_to_srv(12, 512), (10, 0, true));
        assert_eq!(reply_to_srv(250, 65535), (250, 250, false));
        assert_eq!(reply_to_srv(1000, 65535), (1000, 0, false));
        assert!(matches!(reply_to_srv(50_000, 65535), (1400.., 0, true)));
    }
}
