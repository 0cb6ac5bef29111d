//! Bad input gets the proper status, and harms no other request.

use super::*;

const HTTP_2_OPENING: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// Opens a stream with a POST whose body never comes.
fn open_stream(stream: u32) -> Vec<u8> {
    const HEADERS: u8 = 1;
    const END_HEADERS: u8 = 4;
    // In HPACK these are `:method: POST`, `:scheme: http`, `:path: /` and `:authority: a`.
    frame(HEADERS, END_HEADERS, stream, b"\x83\x86\x84\x01\x01a")
}

fn reset_stream(stream: u32) -> Vec<u8> {
    const RST_STREAM: u8 = 3;
    const CANCEL: u32 = 8;
    frame(RST_STREAM, 0, stream, &CANCEL.to_be_bytes())
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_malformed_or_oversized_request_is_refused_on_either_side() {
    let mesh = Mesh::start();
    let (app, _api) = mesh.instance("api");
    let long = format!("x-long: {}\r\n", "x".repeat(70_000));
    let many = "x-many: 1\r\n".repeat(300);
    for web in [mesh.caller(), mesh.caller_in_mode("tcp")] {
        let mut kept = web.http_1();
        let before = app.requests();
        for (headers, status) in [
            ("content-length: 1\r\ncontent-length: 2\r\n", "400"),
            ("content-length: +1\r\n", "400"),
            ("transfer-encoding: chunked, gzip\r\n", "400"),
            ("transfer-encoding : chunked\r\n", "400"),
            ("host: other\r\n", "400"),
            (&long, "431"),
            (&many, "431"),
        ] {
            let head = read_head(&mut web.send(&format!("POST / HTTP/1.1\r\nhost: api\r\n{headers}\r\n")));
            assert!(head.starts_with(&format!("HTTP/1.1 {status}")), "{headers:.60}: {head}");
        }
        assert_eq!(app.requests(), before);

        // The chunks decide, the app never sees both lengths, and what follows is not taken for a request.
        let both = "content-length: 4\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\nGET /smuggled HTTP/1.1\r\n\r\n";
        let answer = read_until(&mut web.send(&format!("POST / HTTP/1.1\r\nhost: api\r\n{both}")), "never");
        assert!(!answer.contains("smuggled") && !answer.contains(r#""content-length":"4""#), "{answer}");

        assert_eq!(kept.get_with("/", &[("x-long", &"x".repeat(50_000))]).status, 200);
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn floods_of_streams_and_of_resets_leave_room_for_other_callers() {
    let mesh = Mesh::start();
    let (_app, api) = mesh.instance("api");
    let flooder = mesh.caller_in_mode("tcp");
    let web = mesh.caller();
    let mut kept = web.http_2();

    let streams = (0..20_000).map(|number| 2 * number + 1);
    let resets: Vec<u8> = streams.clone().flat_map(|id| [open_stream(id), reset_stream(id)].concat()).collect();
    let opened: Vec<u8> = streams.take(1000).flat_map(open_stream).collect();
    let mut floods = Vec::new();
    for frames in [&resets, &opened, &opened, &opened, &opened, &opened] {
        let mut stream = connect(flooder.local_port()).unwrap();
        // The sidecar may end the connection.
        let _ = stream.write_all(&[HTTP_2_OPENING, frames].concat());
        floods.push(stream);
        assert_eq!(kept.get("/").status, 200);
    }
    api.sidecar.process.await_log("too many requests in flight");
    assert_eq!([kept.get("/").status, web.http_1().get("/").status], [200, 200]);
    let peak = api.sidecar.process.peak_memory();
    assert!(peak < 128, "{peak} MiB");
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_route_whose_regex_is_wrong_takes_no_request_and_the_others_still_do() {
    let mesh = Mesh::start();
    let routes = json!([
        {"Match": {"HTTP": {"PathRegex": "/a)|(.*"}}, "Destination": {"Service": "nobody"}},
        {"Match": {"HTTP": {"PathExact": "/old"}}, "Destination": {"PrefixRewrite": "/new"}},
    ]);
    mesh.consul.configure("service-router", "api", json!({"Routes": routes}));
    let _api = mesh.instance("api");
    let web = mesh.caller();
    web.sidecar.process.await_log("[needs-dataplane] its traffic rules have a route that takes no request");
    assert_eq!(web.http_1().get("/old").seen["path"], "/new");
}
