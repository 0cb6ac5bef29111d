//! Containers that wait until a port is open. The sidecar accepts every connection, so such a wait ends at once.

use std::collections::BTreeSet;

use crate::{
    contract::{keys, redirect::Redirect},
    finding::{Code, Finding, Place},
    identity::Candidate,
    kubernetes::{Container, PlacedContainer, Pod},
};

/// Scripts and programs whose only job is such a wait.
const WAITING_PROGRAMS: [&str; 7] =
    ["wait-for-it", "wait-for", "wait-for-port", "wait-port", "waitforit", "await-tcp", "wait-for-tcp"];
/// Programs that open a connection, and are often run in a loop.
const CONNECTING_PROGRAMS: [&str; 4] = ["nc", "ncat", "netcat", "telnet"];
/// The ways in which scripts name their own pod.
const OWN_HOSTS: [&str; 8] =
    ["localhost", "127.0.0.1", "0.0.0.0", " ::1", "$(hostname", "$HOSTNAME", "POD_IP", "POD_NAME"];
/// The parts of a command with which bash, curl and Python open a connection.
const CONNECTING_TEXTS: [&str; 3] = ["/dev/tcp/", "telnet://", "create_connection("];

pub(super) fn finding(Candidate { pod, settings, config, .. }: &Candidate<'_>, redirect: &Redirect) -> Option<Finding> {
    let placed = pod.placed_containers();
    let (apps, init_containers) = placed.split_at(pod.spec.containers.len());
    let waits = |placed: &&PlacedContainer<'_>| container_waits(pod, placed.container, redirect);

    let mut fix = format!("wait until that service has a passing instance:\n  {}: SERVICE", keys::DEPENDS_ON);
    let found = match init_containers.iter().skip(settings.before_mesh).find(waits) {
        Some(found) => {
            let earlier = init_containers.iter().take_while(|earlier| earlier.pointer != found.pointer);
            let up_to_it: Vec<&Container> = earlier.chain([found]).map(|placed| placed.container).collect();
            fix += &before_the_mesh(&up_to_it, config.connect_inject.cni.enabled);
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

fn container_waits(pod: &Pod, container: &Container, redirect: &Redirect) -> bool {
    let is_exempt = pod.user_of(container).is_some_and(|user| redirect.exempts_user(user));
    if container.is_ours() || is_exempt {
        return false;
    }
    if waits_for_a_redirected_port(&container.command_line(), redirect) {
        return true;
    }

    let own_ports: BTreeSet<String> = container.ports.iter().map(|port| port.container_port.to_string()).collect();
    for script in container.start_checks() {
        // A probe of a port that the container has is a probe of itself, whatever it calls the host.
        let probes_itself = parts(&script).any(|part| own_ports.contains(part));
        if !probes_itself && waits_for_a_redirected_port(&script, redirect) {
            return true;
        }
    }
    false
}

/// The further fix for a wait in the last of `containers`, which are the pod's first. It is empty where it would be refused.
fn before_the_mesh(containers: &[&Container], has_cni_plugin: bool) -> String {
    let own: Vec<&Container> = containers.iter().copied().filter(|container| !container.is_ours()).collect();
    if own.iter().any(|container| container.is_native_sidecar()) {
        return String::new();
    }
    let names: Vec<&str> = own.iter().map(|container| container.name.as_str()).collect();
    let condition = if has_cni_plugin { ", with a runAsUser that no later container has" } else { "" };
    format!(
        "\nor run it outside the mesh, where it can call no meshed service{condition}:\n  {}: {}",
        keys::BEFORE_MESH,
        names.join(",")
    )
}

fn waits_for_a_redirected_port(script: &str, redirect: &Redirect) -> bool {
    let script = script.replace("\\\n", " ").replace("||", ";");
    let loops = words(&script).any(|word| matches!(word, "until" | "while" | "for"));
    let is_excluded =
        |word: &str| word.parse().is_ok_and(|port| redirect.outbound_ports.iter().any(|span| span.contains(port)));
    // A call to the pod itself or to an excluded port goes past the sidecar.
    let goes_past =
        |command: &str| OWN_HOSTS.iter().any(|host| command.contains(host)) || parts(command).any(is_excluded);
    for pipeline in script.split([';', '\n', '&']) {
        let mut commands = pipeline.split('|').peekable();
        while let Some(command) = commands.next() {
            // A loop that pipes a command's output on waits for an answer, which only the real server gives.
            let is_piped_on = commands.peek().is_some();
            if is_a_wait(command, loops && !is_piped_on) && !goes_past(command) {
                return true;
            }
        }
    }
    false
}

fn words(script: &str) -> impl Iterator<Item = &str> {
    script.split(|c: char| c.is_whitespace() || ";()'\"`".contains(c)).filter(|word| !word.is_empty())
}

/// The words, with each URL or address split up, so that a port stands alone.
fn parts(script: &str) -> impl Iterator<Item = &str> {
    words(script).flat_map(|word| word.split([':', '/', ',']))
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

    let without_spaces = command.replace(' ', "");

    // With -l netcat listens, with -u it uses UDP, and with -z or with no input it only tests the port.
    let sends_nothing = has_flag('z') || without_spaces.contains("</dev/null");
    let tests_a_port = runs(&CONNECTING_PROGRAMS) && !has_flag('l') && !has_flag('u') && (loops || sends_nothing);
    let socat_connects = runs(&["socat"]) && command.contains("TCP") && !command.contains("-LISTEN");
    let connects = socat_connects || CONNECTING_TEXTS.iter().any(|text| command.contains(text));
    tests_a_port
        || runs(&WAITING_PROGRAMS)
        || words(command).any(|word| word == "/wait")
        || (loops && connects)
        || without_spaces.contains("</dev/tcp/")
        || (runs(&["dockerize"]) && command.contains("tcp://"))
        || (runs(&["wait4x"]) && runs(&["tcp"]))
}
