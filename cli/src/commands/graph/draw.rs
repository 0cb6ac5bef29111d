//! The graph in each of its formats.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt::Write,
};

use moorline_model::{annotations::dependencies::Dependency, checks::graph::Graph};
use serde::Serialize;

use crate::output;

/// Deeper branches are drawn as trees of their own.
const MAX_DEPTH: usize = 24;

/// Its JSON is `-o json`.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Drawing {
    pub nodes: Vec<Node>,
    edges: Vec<Edge>,
    /// Each wave can start once those before it run.
    start_order: Vec<Vec<String>>,
    /// Workloads on a cycle, or behind one.
    blocked: Vec<String>,
}

#[derive(Default, Serialize)]
pub struct Node {
    /// `Kind/namespace/name`, or the dependency as written if no workload provides it.
    id: String,
    label: String,
    /// In Consul.
    pub names: BTreeSet<String>,
    pub health: BTreeMap<String, Health>,
    #[serde(skip)]
    edges: Vec<usize>,
}

#[derive(Serialize)]
pub struct Health {
    pub passing: usize,
    pub instances: usize,
}

#[derive(Serialize)]
struct Edge {
    from: String,
    to: String,
    kind: &'static str,
    target: String,
    #[serde(skip)]
    ends: (usize, usize),
}

impl Node {
    fn caption(&self) -> String {
        let health = self
            .health
            .iter()
            .map(|(name, health)| format!(" [{name}: {}/{} passing]", health.passing, health.instances));
        format!("{}{}", self.label, health.collect::<String>())
    }
}

impl Edge {
    fn is_upstream(&self) -> bool {
        self.kind == "upstream"
    }
}

impl Drawing {
    /// Leaves out the workloads that neither call nor are called.
    pub fn of(graph: &Graph<'_>) -> Self {
        let (mut drawing, mut places) = (Self::default(), HashMap::new());
        let of_member = |index: usize| {
            let member = &graph.members[index];
            let id = format!("{}/{}", member.workload.kind.name(), member.label());
            (Node { id, label: member.label(), names: member.names.clone(), ..Node::default() }, Some(member.wave))
        };
        for (index, member) in graph.members.iter().enumerate() {
            for edge in &member.edges {
                let (kind, target) =
                    (if edge.is_upstream { "upstream" } else { "depends-on" }, edge.target.to_string());
                let outside = edge.providers.is_empty().then(|| {
                    let name =
                        if let Dependency::Service { name, .. } = &edge.target { Some(name.to_string()) } else { None };
                    let id = name.clone().unwrap_or_else(|| target.clone());
                    (
                        Node {
                            label: format!("{id} (outside)"),
                            id,
                            names: name.into_iter().collect(),
                            ..Node::default()
                        },
                        None,
                    )
                });
                for provider in edge.providers.iter().copied().map(of_member).chain(outside) {
                    let [from, to] = [of_member(index), provider].map(|node| drawing.place(node, &mut places));
                    drawing.nodes[from].edges.push(drawing.edges.len());
                    let ends = (from, to);
                    let [from, to] = [from, to].map(|end| drawing.nodes[end].id.clone());
                    drawing.edges.push(Edge { from, to, kind, target: target.clone(), ends });
                }
            }
        }
        drawing
    }

    /// The wave is absent for what lies outside, and empty for a workload that cannot start.
    fn place(&mut self, (node, wave): (Node, Option<Option<usize>>), places: &mut HashMap<String, usize>) -> usize {
        *places.entry(node.id.clone()).or_insert_with(|| {
            match wave {
                Some(Some(wave)) => {
                    self.start_order.resize(self.start_order.len().max(wave + 1), Vec::new());
                    self.start_order[wave].push(node.id.clone());
                }
                Some(None) => self.blocked.push(node.id.clone()),
                None => {}
            }
            self.nodes.push(node);
            self.nodes.len() - 1
        })
    }

    pub fn json(&self) -> String {
        serde_json::to_string_pretty(self).unwrap_or_default() + "\n"
    }

    pub fn tree(&self) -> String {
        if self.nodes.is_empty() {
            return "No workload has dependencies or upstreams.\n".into();
        }
        let called: BTreeSet<usize> = self.edges.iter().map(|edge| edge.ends.1).collect();
        let (mut text, mut drawn) = (String::new(), vec![false; self.nodes.len()]);
        let (roots, others): (Vec<usize>, Vec<usize>) = (0..self.nodes.len()).partition(|node| !called.contains(node));
        for root in roots.into_iter().chain(others) {
            if !drawn[root] && !self.nodes[root].edges.is_empty() {
                let _ = writeln!(text, "{}", self.nodes[root].caption());
                self.branch(root, "", 0, &mut drawn, &mut text);
            }
        }
        let labels: HashMap<&str, &str> =
            self.nodes.iter().map(|node| (node.id.as_str(), node.label.as_str())).collect();
        let listed = |ids: &[String]| ids.iter().map(|id| labels[id.as_str()]).collect::<Vec<_>>().join(", ");
        text.push_str("\nStart order:\n");
        for (number, wave) in (1..).zip(&self.start_order) {
            let _ = writeln!(text, "  {number}. {}", listed(wave));
        }
        if !self.blocked.is_empty() {
            let _ =
                writeln!(text, "  never, because of a cycle that `moorline check` shows: {}", listed(&self.blocked));
        }
        text
    }

    fn branch(&self, node: usize, indent: &str, depth: usize, drawn: &mut [bool], text: &mut String) {
        drawn[node] = true;
        let edges = &self.nodes[node].edges;
        for (position, edge) in edges.iter().map(|edge| &self.edges[*edge]).enumerate() {
            let (mark, rail) = if position + 1 == edges.len() { ("└─", "   ") } else { ("├─", "│  ") };
            let (next, verb) = (edge.ends.1, if edge.is_upstream() { "calls" } else { "waits for" });
            let goes_on = !drawn[next] && depth < MAX_DEPTH;
            let elsewhere = if goes_on || self.nodes[next].edges.is_empty() { "" } else { " …" };
            let _ = writeln!(text, "{indent}{mark} {verb} {}: {}{elsewhere}", edge.target, self.nodes[next].caption());
            if goes_on {
                self.branch(next, &format!("{indent}{rail}"), depth + 1, drawn, text);
            }
        }
    }

    pub fn dot(&self) -> String {
        let quote = |text: &str| format!("\"{}\"", output::printable(text).replace('\\', "\\\\").replace('"', "\\\""));
        let nodes = self
            .nodes
            .iter()
            .enumerate()
            .map(|(index, node)| format!("  n{index} [label={}];\n", quote(&node.caption())));
        let edges = self.edges.iter().map(|edge| {
            let style = if edge.is_upstream() { ", style=dashed" } else { "" };
            format!("  n{} -> n{} [label={}{style}];\n", edge.ends.0, edge.ends.1, quote(&edge.target))
        });
        format!("digraph moorline {{\n{}}}\n", nodes.chain(edges).collect::<String>())
    }

    pub fn mermaid(&self) -> String {
        let escape = |c: char| {
            if c.is_alphanumeric() || " /:.-=()[]".contains(c) { c.to_string() } else { format!("#{};", c as u32) }
        };
        let quote = |text: &str| format!("\"{}\"", text.chars().map(escape).collect::<String>());
        let nodes =
            self.nodes.iter().enumerate().map(|(index, node)| format!("  n{index}[{}]\n", quote(&node.caption())));
        let edges = self.edges.iter().map(|edge| {
            let arrow = if edge.is_upstream() { "-.->" } else { "-->" };
            format!("  n{} {arrow}|{}| n{}\n", edge.ends.0, quote(&edge.target), edge.ends.1)
        });
        format!("flowchart LR\n{}", nodes.chain(edges).collect::<String>())
    }
}
