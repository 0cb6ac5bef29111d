//! The graph in each of its formats.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt::Write,
};

use moorline_model::{
    annotations::dependencies::Dependency,
    checks::graph::{self, Graph, Member},
};
use serde::Serialize;

use crate::output;

/// Deeper branches are drawn as trees of their own.
const MAX_DEPTH: usize = 24;

/// The graph as it is shown. `-o json` prints this struct, so its fields are a promise to users.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Drawing {
    pub nodes: Vec<Node>,
    edges: Vec<Edge>,
    /// Each wave can start once those before it run.
    start_order: Vec<Vec<String>>,
    /// Workloads on a cycle, or behind one.
    blocked: Vec<String>,
    /// The index of each node, by its id.
    #[serde(skip)]
    indexes: HashMap<String, usize>,
}

#[derive(Default, Serialize)]
pub struct Node {
    /// `Kind/namespace/name`, or the dependency as written if no workload provides it.
    id: String,
    label: String,
    /// Its names in Consul.
    pub names: BTreeSet<String>,
    pub health: BTreeMap<String, Health>,
    /// The edges that leave it, by their index.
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
    from_index: usize,
    #[serde(skip)]
    to_index: usize,
}

impl Node {
    fn caption(&self) -> String {
        let mut caption = self.label.clone();
        for (name, health) in &self.health {
            caption += &format!(" [{name}: {}/{} passing]", health.passing, health.instances);
        }
        caption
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
        let mut drawing = Self::default();
        for member in &graph.members {
            for edge in &member.edges {
                let from = drawing.add_member(member);
                for &provider in &edge.providers {
                    let to = drawing.add_member(&graph.members[provider]);
                    drawing.add_edge(from, to, edge);
                }
                if edge.providers.is_empty() {
                    let to = drawing.add_outsider(&edge.target);
                    drawing.add_edge(from, to, edge);
                }
            }
        }
        drawing
    }

    /// Gives the index of the workload's node.
    fn add_member(&mut self, member: &Member<'_>) -> usize {
        let id = format!("{}/{}", member.workload.kind.name(), member.label());
        if let Some(&index) = self.indexes.get(&id) {
            return index;
        }
        match member.wave {
            Some(wave) => {
                if self.start_order.len() <= wave {
                    self.start_order.resize(wave + 1, Vec::new());
                }
                self.start_order[wave].push(id.clone());
            }
            None => self.blocked.push(id.clone()),
        }
        self.add_node(Node { id, label: member.label(), names: member.names.clone(), ..Node::default() })
    }

    /// Gives the index of the node for a target that no workload provides.
    fn add_outsider(&mut self, target: &Dependency) -> usize {
        let mut node = Node { id: target.to_string(), ..Node::default() };
        if let Dependency::Service { name, .. } = target {
            node.id = name.to_string();
            node.names.insert(name.to_string());
        }
        node.label = format!("{} (outside)", node.id);
        match self.indexes.get(&node.id) {
            Some(&index) => index,
            None => self.add_node(node),
        }
    }

    fn add_node(&mut self, node: Node) -> usize {
        let index = self.nodes.len();
        self.indexes.insert(node.id.clone(), index);
        self.nodes.push(node);
        index
    }

    fn add_edge(&mut self, from_index: usize, to_index: usize, edge: &graph::Edge) {
        self.nodes[from_index].edges.push(self.edges.len());
        self.edges.push(Edge {
            from: self.nodes[from_index].id.clone(),
            to: self.nodes[to_index].id.clone(),
            kind: if edge.is_upstream { "upstream" } else { "depends-on" },
            target: edge.target.to_string(),
            from_index,
            to_index,
        });
    }

    pub fn json(&self) -> String {
        serde_json::to_string_pretty(self).unwrap_or_default() + "\n"
    }

    pub fn tree(&self) -> String {
        if self.nodes.is_empty() {
            return "No workload has dependencies or upstreams.\n".into();
        }
        let called: BTreeSet<usize> = self.edges.iter().map(|edge| edge.to_index).collect();
        let mut text = String::new();
        let mut drawn = vec![false; self.nodes.len()];
        // The nodes that nobody calls come first. Of the others, only those on a cycle or past the depth limit are left.
        let (roots, others): (Vec<usize>, Vec<usize>) = (0..self.nodes.len()).partition(|node| !called.contains(node));
        for root in roots.into_iter().chain(others) {
            if !drawn[root] && !self.nodes[root].edges.is_empty() {
                let _ = writeln!(text, "{}", self.nodes[root].caption());
                self.branch(root, "", 0, &mut drawn, &mut text);
            }
        }
        let listed = |ids: &[String]| {
            let labels: Vec<&str> = ids.iter().map(|id| self.nodes[self.indexes[id]].label.as_str()).collect();
            labels.join(", ")
        };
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
            let next = edge.to_index;
            let verb = if edge.is_upstream() { "calls" } else { "waits for" };
            let goes_on = !drawn[next] && depth < MAX_DEPTH;
            let elsewhere = if goes_on || self.nodes[next].edges.is_empty() { "" } else { " …" };
            let _ = writeln!(text, "{indent}{mark} {verb} {}: {}{elsewhere}", edge.target, self.nodes[next].caption());
            if goes_on {
                self.branch(next, &format!("{indent}{rail}"), depth + 1, drawn, text);
            }
        }
    }

    pub fn dot(&self) -> String {
        let mut text = String::from("digraph moorline {\n");
        for (index, node) in self.nodes.iter().enumerate() {
            text += &format!("  n{index} [label={}];\n", dot_string(&node.caption()));
        }
        for edge in &self.edges {
            let style = if edge.is_upstream() { ", style=dashed" } else { "" };
            text +=
                &format!("  n{} -> n{} [label={}{style}];\n", edge.from_index, edge.to_index, dot_string(&edge.target));
        }
        text + "}\n"
    }

    pub fn mermaid(&self) -> String {
        let mut text = String::from("flowchart LR\n");
        for (index, node) in self.nodes.iter().enumerate() {
            text += &format!("  n{index}[{}]\n", mermaid_string(&node.caption()));
        }
        for edge in &self.edges {
            let arrow = if edge.is_upstream() { "-.->" } else { "-->" };
            text += &format!("  n{} {arrow}|{}| n{}\n", edge.from_index, mermaid_string(&edge.target), edge.to_index);
        }
        text
    }
}

pub(super) fn dot_string(text: &str) -> String {
    format!("\"{}\"", output::printable(text).replace('\\', "\\\\").replace('"', "\\\""))
}

/// Mermaid takes any character as `#CODE;`, so all but the harmless ones are written so.
pub(super) fn mermaid_string(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        if character.is_alphanumeric() || " /:.-=()[]".contains(character) {
            escaped.push(character);
        } else {
            escaped += &format!("#{};", u32::from(character));
        }
    }
    format!("\"{escaped}\"")
}
