//! Containers that wait until a port is open. The sidecar accepts every connection, so such a wait ends at once.

use crate::{
    contract::{keys, redirect::Redirect},
    finding::{Code, Finding, Place},
    identity::Candidate,
    kubernetes::{Container, PlacedContainer},
};

/// Scripts and programs whose only job is such a wait.
const WAITING_PROGRAMS: [&str; 7] =
    ["wait-for-it", "wait-for", "wait-for-port", "wait-port", "waitforit", "await-tcp", "wait-for-tcp"];
/// Programs that open a connection, and are often run in a loop.
const CONNECTING_PROGRAMS: [&str; 4] = ["nc", "ncat", "netcat", "telnet"];

pub(super) fn finding(Candidate { pod, settings, .. }: &Candidate<'_>, redirect: &Redirect) -> Option<Finding> {
    let placed = pod.placed_containers();
    let (apps, init_containers) = placed.split_at(pod.spec.containers.len());
    let waits = |placed: &&PlacedContainer<'_>| {
        let container = placed.container;
        let is_exempt = pod.user_of(container).is_some_and(|user| redirect.exempts_user(user));
        !container.is_ours() && !is_exempt && waits_for_a_redirected_port(container, redirect)
    };

    let mut fix = format!("wait until that service has a passing instance:\n  {}: SERVICE", keys::DEPENDS_ON);
    let found = match init_containers.iter().skip(settings.before_mesh).find(waits) {
        Some(found) => {
            let up_to_it = init_containers.iter().take_while(|earlier| earlier.pointer != found.pointer).chain([found]);
            let names: Vec<&str> = up_to_it
                .filter(|placed| !placed.container.is_ours())
                .map(|placed| placed.container.name.as_str())
                .collect();
            fix += &format!(
                "\nor run it outside the mesh, where it can call no meshed service:\n  {}: {}",
                keys::BEFORE_MESH,
                names.join(",")
            );
            found
        }
        None => apps.iter().find(waits)?,
    };
    let message = format!(
        "container {} seems to wait for a port, which will pass at once, as the sidecar accepts every connection",
        found.container.name
    );
    Some(Finding::new(Code::PortWait, message, fix).at([Place::Pod(found.pointer.clone())]))
}

fn waits_for_a_redirected_port(container: &Container, redirect: &Redirect) -> bool {
    let details = container.details();
    let script = [details.command.join(" "), details.args.join(" ")].join(" ");
    let loops = words(&script).any(|word| matches!(word, "until" | "while" | "for"));
    let is_excluded =
        |word: &str| word.parse().is_ok_and(|port| redirect.outbound_ports.iter().any(|span| span.contains(port)));
    // A call to loopback or to an excluded port goes past the sidecar.
    let goes_past = |command: &str| {
        let mut parts = words(command).flat_map(|word| word.split([':', '/']));
        parts.any(|part| matches!(part, "localhost" | "127.0.0.1") || is_excluded(part))
    };
    script.split([';', '\n', '&', '|']).any(|command| is_a_wait(command, loops) && !goes_past(command))
}

fn words(script: &str) -> impl Iterator<Item = &str> {
    script.split(|c: char| c.is_whitespace() || ";()'\"`".contains(c)).filter(|word| !word.is_empty())
}

fn is_one_of(path: &str, programs: &[&str]) -> bool {
    programs.contains(&path.rsplit('/').next().unwrap_or(path).trim_end_matches(".sh"))
}

/// `command` is one command of a shell script, and `loops` says whether that script has a loop.
fn is_a_wait(command: &str, loops: bool) -> bool {
    let runs = |programs: &[&str]| words(command).any(|word| is_one_of(word, programs));
    // Flags before the program's name are the shell's.
    let from_netcat_on = || words(command).skip_while(|word| !is_one_of(word, &CONNECTING_PROGRAMS));
    let has_flag =
        |letter| from_netcat_on().any(|word| word.starts_with('-') && !word.starts_with("--") && word.contains(letter));

    // With -l netcat listens, with -u it uses UDP, and with -z it only tests the port.
    let tests_a_port = runs(&CONNECTING_PROGRAMS) && !has_flag('l') && !has_flag('u') && (loops || has_flag('z'));
    tests_a_port
        || runs(&WAITING_PROGRAMS)
        || (loops && command.contains("/dev/tcp/"))
        || (runs(&["dockerize"]) && command.contains("tcp://"))
        || (runs(&["wait4x"]) && runs(&["tcp"]))
}
