//! The mistakes in a spec that span several fields. Consul refuses most of them too, and has the last word on the rest.

use std::collections::HashSet;

use serde_json::Value;

use super::{
    fault::{Fault, Path},
    kind::Kind,
    shape::PROTOCOLS,
};
use crate::{
    contract::keys,
    text::{json::items, quoting::quoted},
};

const PATHS: [&str; 3] = ["pathExact", "pathPrefix", "pathRegex"];
const MATCHERS: [&str; 6] = ["present", "exact", "prefix", "suffix", "contains", "regex"];
const MAX_DESCRIPTION: usize = 512;
const METHODS: [&str; 9] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "CONNECT", "OPTIONS", "TRACE"];

/// A part of a spec in the normal form, with the way to it.
pub struct Part<'a> {
    pub value: &'a Value,
    pub path: Path,
}

impl<'a> Part<'a> {
    pub fn spec(value: &'a Value) -> Self {
        Self { value, path: Path::spec() }
    }

    pub fn field(&self, name: &str) -> Self {
        Self { value: &self.value[name], path: self.path.field(name) }
    }

    /// The items of the list `name`.
    pub fn each(&self, name: &str) -> Vec<Self> {
        let list = self.field(name);
        let mut parts = Vec::new();
        for (index, value) in items(list.value).iter().enumerate() {
            parts.push(Self { value, path: list.path.item(index) });
        }
        parts
    }

    /// The keys and the members of the map `name`.
    pub fn members(&self, name: &str) -> Vec<(&'a str, Self)> {
        let map = self.field(name);
        let keys = map.value.as_object().into_iter().flat_map(|members| members.keys());
        keys.map(|key| (key.as_str(), map.field(key))).collect()
    }

    /// The parts of a router's, a splitter's or a resolver's spec that send calls to a service in this cluster.
    pub fn targets(&self) -> Vec<Self> {
        let mut targets = self.each("splits");
        targets.extend(self.each("routes").iter().map(|route| route.field("destination")));
        targets.push(self.field("redirect"));
        for (_, failover) in self.members("failover") {
            targets.extend(failover.each("targets"));
            targets.push(failover);
        }
        targets.retain(|target| !target.value.is_null() && !target.has("peer"));
        targets
    }

    pub fn has(&self, name: &str) -> bool {
        !self.value[name].is_null()
    }

    /// This is empty for a field that is not set.
    pub fn text(&self, name: &str) -> &'a str {
        self.value[name].as_str().unwrap_or_default()
    }
}

/// `spec` is in the normal form.
pub fn faults(kind: Kind, name: &str, spec: &Value) -> Vec<Fault> {
    let spec = Part::spec(spec);
    let mut validator = Validator::default();
    match kind {
        Kind::ProxyDefaults | Kind::ServiceDefaults => validator.defaults(&spec),
        Kind::ServiceResolver => validator.resolver(&spec),
        Kind::ServiceSplitter => validator.splitter(&spec),
        Kind::ServiceRouter => validator.router(&spec),
        Kind::ServiceIntentions => validator.intentions(name, &spec),
        Kind::JwtProvider => validator.exactly_one(&spec.field("jsonWebKeySet"), &["local", "remote"]),
        Kind::ExportedServices => validator.exported_services(&spec),
        Kind::TerminatingGateway => validator.terminating_gateway(&spec),
        Kind::Mesh | Kind::IngressGateway => {}
    }
    validator.faults
}

#[derive(Default)]
struct Validator {
    faults: Vec<Fault>,
}

impl Validator {
    fn required(&mut self, part: &Part<'_>, name: &str) {
        if !part.has(name) {
            self.faults.push(part.path.field(name).fault("is missing or empty", "set this field"));
        }
    }

    fn at_most_one(&mut self, part: &Part<'_>, names: &[&str]) {
        let set: Vec<&str> = names.iter().copied().filter(|name| part.has(name)).collect();
        if let [first, second, ..] = set[..] {
            self.faults.push(part.path.field(second).fault(format!("cannot stand beside {first}"), "keep one of them"));
        }
    }

    fn exactly_one(&mut self, part: &Part<'_>, names: &[&str]) {
        self.at_most_one(part, names);
        if !names.iter().any(|name| part.has(name)) {
            self.faults.push(part.path.fault(format!("has none of {}", names.join(", ")), "set one of them"));
        }
    }

    fn absolute_path(&mut self, part: &Part<'_>, name: &str) {
        if part.has(name) && !part.text(name).starts_with('/') {
            let problem = format!("is {}, which no request's path can match", quoted(part.text(name)));
            self.faults.push(part.path.field(name).fault(problem, "begin it with a /"));
        }
    }

    fn defaults(&mut self, spec: &Part<'_>) {
        if spec.has("mode") {
            let fix = format!("remove it, and use the annotation {} on pods", keys::TRANSPARENT_PROXY);
            self.faults.push(spec.path.field("mode").fault("is decided when a pod is injected", fix));
        }
        let port = spec.field("transparentProxy").field("outboundListenerPort");
        if !port.value.is_null() {
            self.faults.push(port.path.fault("is fixed by each pod's redirect rules", "remove this field"));
        }
        let protocol = spec.field("config").text("protocol");
        if !protocol.is_empty() && !PROTOCOLS.contains(&protocol.to_lowercase().as_str()) {
            let path = spec.path.field("config").field("protocol");
            self.faults
                .push(path.fault(format!("is {}", quoted(protocol)), format!("write one of {}", PROTOCOLS.join(", "))));
        }
        for exposed in spec.field("expose").each("paths") {
            self.absolute_path(&exposed, "path");
        }
        for upstream in spec.field("upstreamConfig").each("overrides") {
            self.required(&upstream, "name");
        }
    }

    fn resolver(&mut self, spec: &Part<'_>) {
        self.at_most_one(spec, &["redirect", "failover"]);
        let is_defined = |subset: &str| spec.value["subsets"].get(subset).is_some();
        let undefined = |path: Path, subset: &str| {
            let problem = format!("names the subset {}, which this resolver does not define", quoted(subset));
            path.fault(problem, "add it to spec.subsets, or correct the name")
        };
        if spec.has("defaultSubset") && !is_defined(spec.text("defaultSubset")) {
            self.faults.push(undefined(spec.path.field("defaultSubset"), spec.text("defaultSubset")));
        }
        for (subset, failover) in spec.members("failover") {
            if subset != "*" && !is_defined(subset) {
                self.faults.push(undefined(failover.path.clone(), subset));
            }
            for other in ["datacenters", "service", "serviceSubset"] {
                self.at_most_one(&failover, &["targets", other]);
            }
        }
        for policy in spec.field("loadBalancer").each("hashPolicies") {
            self.at_most_one(&policy, &["field", "sourceIP"]);
            self.at_most_one(&policy.field("cookieConfig"), &["session", "ttl"]);
        }
    }

    fn splitter(&mut self, spec: &Part<'_>) {
        let mut hundredths = 0.0;
        for split in spec.each("splits") {
            let weight = split.value["weight"].as_f64().unwrap_or(0.0);
            if weight < 0.0 {
                self.faults.push(split.path.field("weight").fault("is below 0", "write a weight from 0 to 100"));
            }
            hundredths += (weight * 100.0).round();
        }
        if hundredths != 10_000.0 {
            let problem = format!("has weights that add up to {}", hundredths / 100.0);
            self.faults.push(spec.path.field("splits").fault(problem, "make them add up to 100"));
        }
    }

    fn router(&mut self, spec: &Part<'_>) {
        for route in spec.each("routes") {
            let http = route.field("match").field("http");
            self.http_match(&http);
            let destination = route.field("destination");
            if destination.has("prefixRewrite") && !http.has("pathPrefix") && !http.has("pathExact") {
                let fix = "give the route's match a pathPrefix or a pathExact";
                self.faults.push(destination.path.field("prefixRewrite").fault("has no prefix to replace", fix));
            }
        }
    }

    fn http_match(&mut self, http: &Part<'_>) {
        self.at_most_one(http, &PATHS);
        self.absolute_path(http, "pathExact");
        self.absolute_path(http, "pathPrefix");
        for condition in http.each("header").iter().chain(&http.each("queryParam")) {
            self.required(condition, "name");
            self.at_most_one(condition, &MATCHERS);
        }
        for method in http.each("methods") {
            if let Some(text) = method.value.as_str()
                && !METHODS.contains(&text)
            {
                let fix = format!("write one of {}", METHODS.join(", "));
                self.faults.push(method.path.fault(format!("is {}", quoted(text)), fix));
            }
        }
    }

    fn intentions(&mut self, destination: &str, spec: &Part<'_>) {
        self.required(spec, "sources");
        let mut seen = HashSet::new();
        for source in spec.each("sources") {
            self.required(&source, "name");
            self.exactly_one(&source, &["action", "permissions"]);
            if source.text("name").contains('*') && source.text("name") != "*" {
                let problem = format!("is {}, but Consul matches no part of a name", quoted(source.text("name")));
                self.faults
                    .push(source.path.field("name").fault(problem, "write * alone, or one source for each name"));
            }
            if source.text("description").len() > MAX_DESCRIPTION {
                let problem = format!("is longer than the {MAX_DESCRIPTION} bytes that Consul allows");
                self.faults.push(source.path.field("description").fault(problem, "shorten it"));
            }
            if !seen.insert(["name", "peer", "samenessGroup"].map(|name| source.text(name))) {
                let problem = format!("is {}, as an earlier source is", quoted(source.text("name")));
                self.faults.push(source.path.field("name").fault(problem, "join the two"));
            }
            if destination == "*" && source.has("permissions") {
                let fix = "name one service in spec.destination, or give the source an action";
                self.faults.push(source.path.field("permissions").fault("cannot hold for the destination *", fix));
            }
            for permission in source.each("permissions") {
                self.required(&permission, "action");
                self.http_match(&permission.field("http"));
            }
        }
    }

    fn exported_services(&mut self, spec: &Part<'_>) {
        self.required(spec, "services");
        for service in spec.each("services") {
            self.required(&service, "name");
            self.required(&service, "consumers");
            for consumer in service.each("consumers") {
                self.exactly_one(&consumer, &["peer", "samenessGroup"]);
            }
        }
    }

    fn terminating_gateway(&mut self, spec: &Part<'_>) {
        for service in spec.each("services") {
            self.required(&service, "name");
            if service.has("certFile") || service.has("keyFile") {
                self.required(&service, "certFile");
                self.required(&service, "keyFile");
            }
        }
    }
}
