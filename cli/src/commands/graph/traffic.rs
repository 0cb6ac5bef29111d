//! The calls that the sidecars have counted, in each of `graph`'s formats.

use std::collections::BTreeMap;

use moorline_model::checks::traffic::{Edge, Node};
use serde_json::{Value, json};

use super::{
    draw::{dot_string, mermaid_string},
    survey::Survey,
};
use crate::output;

fn caption(node: &Node) -> String {
    match node {
        Node::Service(name) => name.clone(),
        Node::Outside(name) => format!("{name} (outside the mesh)"),
    }
}

fn has_mtls(from: &Node, to: &Node) -> bool {
    matches!((from, to), (Node::Service(_), Node::Service(_)))
}

fn has_failures(edge: &Edge) -> bool {
    edge.total.errors > 0 || edge.total.denied > 0
}

fn label(from: &Node, to: &Node, Edge { total, rate, .. }: &Edge) -> String {
    let mut parts = vec![format!("{rate:.2}/s")];
    let counts = [
        (total.requests, "request(s)"),
        (total.connections, "connection(s)"),
        (total.errors, "failed"),
        (total.denied, "denied"),
        (total.audited, "would be denied"),
    ];
    parts.extend(counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}")));
    if !has_mtls(from, to) {
        parts.push("no mTLS".into());
    }
    parts.join(", ")
}

/// The number of each node.
fn nodes<'a>(survey: &'a Survey<'_>) -> BTreeMap<&'a Node, usize> {
    let mut nodes = BTreeMap::new();
    for node in survey.edges.keys().flat_map(|(from, to)| [from, to]) {
        let next = nodes.len();
        nodes.entry(node).or_insert(next);
    }
    nodes
}

/// The span and the gaps, each on a line of its own that begins with `prefix`.
fn remarks(survey: &Survey<'_>, prefix: &str) -> String {
    let lines = [survey.span()].into_iter().chain(survey.gaps());
    lines.map(|line| format!("{prefix}{}\n", output::printable(&line).replace('\n', " "))).collect()
}

pub fn tree(survey: &Survey<'_>) -> String {
    let mut text = String::new();
    let edges: Vec<_> = survey.edges.iter().collect();
    for of_one_caller in edges.chunk_by(|((left, _), _), ((right, _), _)| left == right) {
        for (position, ((from, to), edge)) in of_one_caller.iter().enumerate() {
            if position == 0 {
                text += &format!("{}\n", caption(from));
            }
            let mark = if position + 1 == of_one_caller.len() { "└─" } else { "├─" };
            text += &format!("{mark} calls {}: {}\n", caption(to), label(from, to, edge));
        }
    }
    if edges.is_empty() {
        text += "No call was seen.\n";
    }
    format!("{text}\n{}", remarks(survey, ""))
}

pub fn dot(survey: &Survey<'_>) -> String {
    let nodes = nodes(survey);
    let mut text = format!("digraph moorline {{\n  label={};\n", dot_string(&remarks(survey, "")).replace('\n', "\\l"));
    for (node, number) in &nodes {
        text += &format!("  n{number} [label={}];\n", dot_string(&caption(node)));
    }
    for ((from, to), edge) in &survey.edges {
        let style = if has_mtls(from, to) { "" } else { ", style=dashed" };
        let colour = if has_failures(edge) { ", color=red" } else { "" };
        text += &format!(
            "  n{} -> n{} [label={}{style}{colour}];\n",
            nodes[from],
            nodes[to],
            dot_string(&label(from, to, edge))
        );
    }
    text + "}\n"
}

pub fn mermaid(survey: &Survey<'_>) -> String {
    let nodes = nodes(survey);
    let mut text = format!("flowchart LR\n{}", remarks(survey, "  %% "));
    for (node, number) in &nodes {
        text += &format!("  n{number}[{}]\n", mermaid_string(&caption(node)));
    }
    for ((from, to), edge) in &survey.edges {
        let arrow = if has_mtls(from, to) { "-->" } else { "-.->" };
        text += &format!("  n{} {arrow}|{}| n{}\n", nodes[from], mermaid_string(&label(from, to, edge)), nodes[to]);
    }
    text
}

/// These fields are a promise to users.
pub fn json(survey: &Survey<'_>) -> String {
    let node_json = |node: &&Node| json!({"id": node.to_string(), "label": caption(node), "inMesh": matches!(node, Node::Service(_))});
    let mut edges = Vec::new();
    for ((from, to), Edge { total, rate, last_failure }) in &survey.edges {
        edges.push(json!({
            "from": from.to_string(),
            "to": to.to_string(),
            "mtls": has_mtls(from, to),
            "rate": rate,
            "requests": total.requests,
            "connections": total.connections,
            "errors": total.errors,
            "denied": total.denied,
            "audited": total.audited,
            "lastFailure": last_failure.as_ref().map(|last| json!({"cause": last.cause, "secondsAgo": last.seconds_ago})),
        }));
    }
    let mut not_asked = Vec::new();
    for (reason, pods) in &survey.not_asked {
        not_asked.extend(pods.iter().map(|pod| json!({"pod": pod.metadata.path(), "reason": reason})));
    }
    let all = json!({
        "nodes": nodes(survey).keys().map(node_json).collect::<Value>(),
        "edges": edges,
        "asked": survey.reports.len(),
        "shortestSeconds": survey.seconds().map(|(shortest, _)| shortest),
        "longestSeconds": survey.seconds().map(|(_, longest)| longest),
        "notAsked": not_asked,
        "incomplete": survey.incomplete().iter().map(|pod| pod.metadata.path()).collect::<Value>(),
    });
    format!("{all:#}\n")
}
