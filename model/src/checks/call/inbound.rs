//! The callee's side of a call: the NetworkPolicies, the handshake, the intentions and the app.

use std::{collections::BTreeSet, net::SocketAddr, ops::Range};

use super::{Callee, Explanation, Facts, Outcome, Party, State, explain_command, failures, name_of};
use crate::{
    checks::network_policy::call::{self as policies, End},
    contract::{
        injected_pod::{DNS_PORT, OUTBOUND_PORT, PUBLIC_PORT},
        keys,
        trace::{Attempt, Decision, InboundAnswer, OutboundAnswer, Way},
        traffic::Ends,
    },
    finding::{Code, Finding},
    text::quoting::shell_word,
};

/// A sidecar's listeners for callers, probes, metrics and its lifecycle all lie here by default.
const SIDECAR_PORTS: Range<u16> = PUBLIC_PORT..22000;

pub(super) fn follow(facts: &Facts, explanation: &mut Explanation) -> Outcome {
    network(facts, explanation)?;
    handshake(facts, explanation)?;
    intentions(facts, explanation)?;
    app(facts, explanation)?;
    lately(facts, explanation)
}

/// What the callees say at one step. Replicas mostly say the same, and that is shown once.
#[derive(Default)]
struct Lines {
    lines: Vec<String>,
    is_in_doubt: bool,
}

impl Lines {
    fn ok(&mut self, line: impl Into<String>) {
        let line = line.into();
        if !self.lines.contains(&line) {
            self.lines.push(line);
        }
    }

    fn unknown(&mut self, line: impl Into<String>) {
        self.is_in_doubt = true;
        self.ok(line);
    }

    fn add_to(self, explanation: &mut Explanation, step: &'static str) -> Outcome {
        explanation.add(step, if self.is_in_doubt { State::Unknown } else { State::Ok }, self.lines.join("\n"));
        Ok(())
    }
}

impl Party {
    fn end(&self) -> End<'_> {
        End { pod: &self.pod, namespace: self.namespace.as_ref() }
    }
}

fn network(facts: &Facts, explanation: &mut Explanation) -> Outcome {
    const STEP: &str = "network";
    let mut lines = Lines::default();
    let mut not_enforced = None;
    for callee in &facts.callees {
        let port = callee.instance.port;
        match (&facts.policies, &callee.party) {
            (Err(cause), _) => lines.unknown(format!("the NetworkPolicies are not read: {cause}")),
            (Ok(_), None) => lines.unknown("NetworkPolicies are not judged for an address that is no pod's"),
            (Ok(all), Some(party)) => match policies::denial(facts.caller.end(), party.end(), port, all) {
                None => lines.ok(format!("no NetworkPolicy shuts port {port}")),
                Some(finding)
                    if matches!(callee.instance.attempt, Some(Attempt::Succeeded | Attempt::NoHandshake(_))) =>
                {
                    lines.unknown(format!(
                        "a NetworkPolicy shuts port {port}, but this cluster's network does not enforce it"
                    ));
                    not_enforced = Some(Finding { code: Code::NetworkPolicy, ..finding });
                }
                Some(finding) => return explanation.broken(STEP, finding),
            },
        }
    }
    explanation.findings.extend(not_enforced);
    lines.add_to(explanation, STEP)
}

/// Whether every instance that the sidecar would try for some share of the calls has failed.
fn has_run_out_of_instances(facts: &Facts) -> bool {
    let OutboundAnswer::Resolved { way: Way::Mesh(routing), .. } = &facts.answer else { return false };
    routing.splits.iter().any(|split| split.share > 0.0 && split.failure.is_some())
}

fn handshake(facts: &Facts, explanation: &mut Explanation) -> Outcome {
    const STEP: &str = "handshake";
    let mut lines = Lines::default();
    for callee in &facts.callees {
        let (name, port) = (callee.describe(), callee.instance.port);
        let see_why = match &callee.party {
            Some(party) => format!(":\n  {}", explain_command(&party.pod)),
            None => String::new(),
        };
        let failure = match &callee.instance.attempt {
            _ if callee.misses_mtls() => return explanation.broken(STEP, mtls_required(facts, callee)),
            Some(Attempt::NoConnection(cause)) => Finding::new(
                Code::InstanceUnreachable,
                format!("the sidecar cannot connect to {name} on port {port}: {cause}"),
                format!(
                    "let that port through the firewalls between the nodes, and see whether that pod's sidecar runs{see_why}"
                ),
            ),
            Some(Attempt::NoHandshake(cause)) => Finding::new(
                Code::HandshakeFailed,
                format!("the TLS handshake with {name} fails: {cause}"),
                format!(
                    "see that both pods have current certificates of one Consul, and that its entry there is its own{see_why}"
                ),
            ),
            Some(Attempt::Succeeded) => {
                lines.ok("mTLS works, and each end has proved its name");
                continue;
            }
            None if !callee.instance.uses_mtls => {
                lines.ok("there is none, as the call has no mTLS");
                continue;
            }
            None => {
                let cause = facts.why_not_asked.as_ref().or(callee.answer.as_ref().err());
                lines.unknown(format!("not tried: {}", cause.map_or("the instance is new", String::as_str)));
                continue;
            }
        };
        if has_run_out_of_instances(facts) {
            return explanation.broken(STEP, failure);
        }
        lines.unknown(format!("{}; calls move on to another instance", failure.headline()));
    }
    lines.add_to(explanation, STEP)
}

fn mtls_required(facts: &Facts, callee: &Callee) -> Finding {
    let port = callee.instance.port;
    let message = format!("{} needs mTLS on port {port}, and this call has none", callee.describe());
    let remedy = if facts.caller.pod.is_meshed() {
        "call a Service that selects that pod, on a port that the Service has".into()
    } else {
        format!("put the caller into the mesh, with the annotation:\n  {}: \"true\"", keys::INJECT)
    };
    let fix = format!(
        "{remedy}\nor open all of the callee's ports to callers without a certificate, in its pod template:\n  {}: permissive",
        keys::MUTUAL_TLS
    );
    Finding::new(Code::MtlsRequired, message, fix)
}

fn intentions(facts: &Facts, explanation: &mut Explanation) -> Outcome {
    const STEP: &str = "intention";
    let caller = name_of(&facts.caller.pod).unwrap_or_else(|| "CALLER".into());
    let mut lines = Lines::default();
    let mut audited = None;
    for callee in &facts.callees {
        let (decision, source) = match (&callee.answer, &callee.decision_in_consul) {
            (Ok(InboundAnswer { decision: Some(decision), .. }), _) => (decision, ""),
            (Ok(_), _) => {
                lines.ok("none applies, as that port or path is open to every caller");
                continue;
            }
            (Err(_), _) if !callee.instance.uses_mtls => {
                lines.ok("none applies to a call without mTLS");
                continue;
            }
            (Err(_), Some(decision)) => (decision, ", as read from Consul"),
            (Err(cause), None) => {
                lines.unknown(format!("not known: {cause}"));
                continue;
            }
        };
        let service = service_of(callee);
        if let Some(cause) = &decision.denial {
            return explanation.broken(STEP, denied(&caller, &service, decision, cause));
        }
        if decision.is_audited {
            lines.ok(format!("only audit mode lets it in, against {}", decision.rule));
            let message =
                format!("without audit mode, {service} would refuse this call of {caller}, by {}", decision.rule);
            audited = Some(Finding::new(Code::WouldBeDenied, message, allow(&caller, &service, decision)));
        } else {
            lines.ok(format!("{caller} may call {service}, by {}{source}", decision.rule));
        }
    }
    explanation.findings.extend(audited);
    lines.add_to(explanation, STEP)
}

fn service_of(callee: &Callee) -> String {
    match &callee.answer {
        Ok(answer) => answer.service.clone(),
        Err(_) => callee.party.as_ref().and_then(|party| name_of(&party.pod)).unwrap_or_else(|| callee.describe()),
    }
}

fn denied(caller: &str, service: &str, decision: &Decision, cause: &str) -> Finding {
    let message = format!("{service} refuses this call of {caller}: {cause}");
    if decision.is_refused_otherwise {
        let fix = "change the request, or the config entry that this names";
        return Finding::new(Code::PermissionDenies, message, fix);
    }
    let code = if decision.judges_requests { Code::PermissionDenies } else { Code::IntentionDenies };
    Finding::new(
        code,
        format!("{message}\nthe rule that decides is {}", decision.rule),
        allow(caller, service, decision),
    )
}

fn allow(caller: &str, service: &str, decision: &Decision) -> String {
    if decision.judges_requests {
        return format!(
            "if this request should pass, put a permission that allows it first in that source of the ServiceIntentions for {service};\n\
             --method and --header describe another request, such as one with a JWT"
        );
    }
    format!(
        "if the call should pass, give the ServiceIntentions for {service} this source, in place of any for {caller}:\n  \
         - {{name: {caller}, action: allow}}\n\
         or, only if there is no such resource:\n  consul intention create -replace -allow {} {}",
        shell_word(caller),
        shell_word(service)
    )
}

/// A socket on IPv6's unspecified address takes IPv4 too.
fn takes(socket: &SocketAddr, dialled: &SocketAddr) -> bool {
    let takes_any = socket.ip().is_unspecified() && (socket.is_ipv6() || dialled.is_ipv4());
    socket.port() == dialled.port() && (takes_any || socket.ip() == dialled.ip())
}

fn app(facts: &Facts, explanation: &mut Explanation) -> Outcome {
    const STEP: &str = "app";
    let mut lines = Lines::default();
    for callee in &facts.callees {
        match &callee.answer {
            Err(cause) => lines.unknown(format!("not known: {cause}")),
            Ok(InboundAnswer { listening: None, .. }) => lines.unknown("the pod's kernel does not list its sockets"),
            Ok(InboundAnswer { listening: Some(sockets), app_addresses, .. }) => {
                match sockets.iter().find(|socket| app_addresses.iter().any(|dialled| takes(socket, dialled))) {
                    Some(socket) => lines.ok(format!("it listens on port {}", socket.port())),
                    None => return explanation.broken(STEP, not_listening(callee, app_addresses.first(), sockets)),
                }
            }
        }
    }
    lines.add_to(explanation, STEP)
}

fn not_listening(callee: &Callee, dialled: Option<&SocketAddr>, sockets: &[SocketAddr]) -> Finding {
    let name = callee.describe();
    let Some(port) = dialled.map(SocketAddr::port) else {
        let fix = format!("declare a containerPort that no upstream has, or set the annotation {}", keys::PORT);
        return Finding::new(Code::AppNotListening, format!("{name} has no port to deliver the call to"), fix);
    };
    if let Some(socket) = sockets.iter().find(|socket| socket.port() == port) {
        let message = format!("the app of {name} listens only on {socket}, where this call is not delivered");
        return Finding::new(
            Code::AppNotListening,
            message,
            format!("have it listen on every address, as on 0.0.0.0:{port}"),
        );
    }
    let is_the_sidecars = |port: &u16| [OUTBOUND_PORT, DNS_PORT].contains(port) || SIDECAR_PORTS.contains(port);
    let others: BTreeSet<u16> = sockets.iter().map(SocketAddr::port).filter(|port| !is_the_sidecars(port)).collect();
    let others: Vec<String> = others.iter().map(u16::to_string).collect();
    let mut fix = format!("have the app listen on port {port}; its log may say why it does not");
    if !others.is_empty() {
        fix += &format!(
            "\nor set the Service's targetPort and the containerPort to where it listens: {}",
            others.join(" or ")
        );
    }
    Finding::new(Code::AppNotListening, format!("nothing in {name} listens on port {port}"), fix)
}

/// Where every step has just been seen to hold, an earlier failure between these ends is only a hint. Where one is in doubt,
/// that failure is the best that is known.
fn lately(facts: &Facts, explanation: &mut Explanation) -> Outcome {
    const STEP: &str = "lately";
    let is_in_doubt = explanation.steps.iter().any(|step| step.state == State::Unknown);
    let caller = name_of(&facts.caller.pod);
    let services: Vec<String> = facts.callees.iter().map(service_of).collect();
    let is_this_call = |ends: &Ends, is_at_caller: bool| match ends {
        Ends::ToService(service) => is_at_caller && services.contains(service),
        Ends::FromService { caller: from, .. } => !is_at_caller && Some(from) == caller.as_ref(),
        Ends::FromAddress { caller: from, .. } => !is_at_caller && facts.caller.pod.addresses().any(|own| own == *from),
        Ends::ToAddress(_) => false,
    };

    let mut parties = vec![(&facts.caller, true)];
    parties.extend(facts.callees.iter().filter_map(|callee| Some((callee.party.as_ref()?, false))));
    let mut lines = Lines::default();
    let mut has_asked_any = false;
    for (party, is_at_caller) in parties {
        let Some(traffic) = &party.traffic else { continue };
        has_asked_any = true;
        for failure in failures::recent(&party.pod, traffic) {
            if is_this_call(failure.ends, is_at_caller) && failure.state == State::Broken {
                if is_in_doubt {
                    let fix = "remove the cause that this names, and make the call again; the steps with ? may hide it"
                        .into();
                    return explanation.broken(STEP, Finding { fix, ..failure.finding(&[]) });
                }
                lines.unknown(failure.describe());
            }
        }
    }
    if lines.lines.is_empty() {
        lines.ok("the sidecars that were asked are refusing no such calls");
    }
    if has_asked_any { lines.add_to(explanation, STEP) } else { Ok(()) }
}
