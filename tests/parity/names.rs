//! Consul's names. Without the mesh a pod would ask Consul's own DNS, so that is what the sidecar is compared with.

use std::{
    collections::BTreeSet,
    io::{Read, Write},
    net::TcpStream,
};

use moorline_tests::*;
use serde_json::json;
use simple_dns::{CLASS, Name, Packet, Question, TYPE, rdata::RData};

use crate::Side;

fn register(service: &str, address: &str, port: u16) {
    let instance = json!({"ID": format!("{service}-{address}-{port}"), "Service": service, "Address": address,
        "Port": port, "Tags": [if port.is_multiple_of(2) { "even" } else { "odd" }], "Weights": {"Passing": 3, "Warning": 1}});
    let registration = json!({"Node": "vm", "Address": "192.0.2.254", "Service": instance});
    Consul::at("http://127.0.0.1:8500", "").put("catalog/register", &registration);
}

/// A query with its length in front, as TCP needs it.
fn query(name: &str, kind: TYPE) -> Vec<u8> {
    let mut packet = Packet::new_query(7);
    packet.questions.push(Question::new(Name::new_unchecked(name), kind.into(), CLASS::IN.into(), false));
    let bytes = packet.build_bytes_vec().unwrap();
    [&(bytes.len() as u16).to_be_bytes()[..], &bytes].concat()
}

fn answers(message: &[u8]) -> BTreeSet<String> {
    let reply = Packet::parse(message).unwrap();
    let show = |data: &RData<'_>| match data {
        RData::SRV(srv) => format!("{} {} {} {}", srv.priority, srv.weight, srv.port, srv.target),
        RData::CNAME(alias) => alias.0.to_string(),
        other => format!("{other:?}"),
    };
    reply.answers.iter().map(|record| show(&record.rdata)).collect()
}

fn ask_consul(query: &[u8]) -> BTreeSet<String> {
    let mut stream = TcpStream::connect("127.0.0.1:8600").unwrap();
    stream.write_all(query).unwrap();
    let mut length = [0; 2];
    stream.read_exact(&mut length).unwrap();
    let mut message = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut message).unwrap();
    answers(&message)
}

fn ask_from_the_pod(side: &Side, query: &[u8]) -> BTreeSet<String> {
    let escaped: String = query.iter().map(|byte| format!("\\{byte:03o}")).collect();
    let printed = side.exec("resolver", &format!("printf '{escaped}' | nc 10.10.0.1 53 | od -An -v -tu1")).unwrap();
    let bytes: Vec<u8> = printed.split_whitespace().map(|byte| byte.parse().unwrap()).collect();
    answers(&bytes[2..])
}

#[test]
#[ignore = "needs the lab: make test"]
fn the_sidecar_answers_what_consul_does_and_goes_on_doing_so_after_many_other_look_ups() {
    let side = Side::meshed("names");
    for number in 1..=60 {
        register("large", &format!("192.0.2.{number}"), 7000 + number);
        if number <= 12 {
            register("dozen", &format!("192.0.2.{number}"), 11211);
        }
    }
    register("dozen", "2001:db8::1", 11211);
    register("hosted", "kubernetes.default.svc.cluster.local", 443);
    // Like the sidecar's own, this container's queries are not redirected. They come from many ports that the app gets next.
    let outsider = json!({"name": "outsider", "image": "busybox:lab", "securityContext": {"runAsUser": 1234},
        "command": ["lab-app", "resolve", "kubernetes.default.svc.cluster.local.", "2000"]});
    let resolver = side.app("resolver").annotated("transparent-proxy-exclude-uids", "1234");
    side.start(&[&resolver.with_spec("initContainers", json!([outsider]))]);

    for (name, kind, count) in [
        ("large.service.consul", TYPE::A, 60),
        ("large.service.dc1.consul", TYPE::SRV, 60),
        ("odd.large.service.consul", TYPE::A, 30),
        ("_large._even.service.consul", TYPE::SRV, 30),
        ("_dozen._tcp.service.consul", TYPE::SRV, 13),
        ("dozen.service.consul", TYPE::AAAA, 1),
        ("c0000207.addr.dc1.consul", TYPE::A, 1),
        ("hosted.service.consul", TYPE::SRV, 1),
    ] {
        let query = query(name, kind);
        let of_sidecar = ask_from_the_pod(&side, &query);
        assert_eq!(of_sidecar, ask_consul(&query), "{name} {kind:?}");
        assert_eq!(of_sidecar.len(), count, "{name} {kind:?}");
    }

    // The C library asks over UDP, and over TCP after a truncated answer. It prints how many addresses it has found.
    let resolve = |name: &str, times: usize| side.exec("resolver", &format!("lab-app resolve {name} {times}")).unwrap();
    assert_eq!(resolve("large.service.consul.", 1), "60\n");
    assert_eq!(resolve("hosted.service.consul", 1), "1\n");
    assert_eq!(resolve("dozen.service.consul.", 400), "13\n".repeat(400));
    assert_eq!(resolve("kubernetes.default.svc.cluster.local.", 2000), "1\n".repeat(2000));
    assert_eq!(resolve("dozen.service.consul.", 400), "13\n".repeat(400));
}
