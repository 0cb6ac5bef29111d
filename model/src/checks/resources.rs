//! The mistakes that take several custom resources to see, or a resource and a pod.

use std::collections::HashMap;

use crate::{
    annotations::upstreams,
    config::Config,
    consul::upstream::DestinationType,
    contract::keys,
    finding::{Code, Finding, Place},
    kubernetes::Pod,
    resources::{EntryKey, Kind, Part, Resource, status::reason, sync},
    text::quoting::quoted,
};

/// The resources of the input, by their entries.
pub struct Resources<'a> {
    holders: HashMap<EntryKey, &'a Resource>,
    /// For each ServiceIntentions, its sources in this cluster by their names.
    sources: HashMap<EntryKey, HashMap<&'a str, Part<'a>>>,
    config: &'a Config,
}

/// A field that names a service, and perhaps one of its subsets.
struct Target<'a> {
    service: &'a str,
    part: Part<'a>,
}

/// Why a service's protocol is `tcp`.
enum Tcp<'a> {
    SetBy(&'a Resource),
    /// Consul may have defaults that are not in the input.
    ByDefault,
}

impl<'a> Resources<'a> {
    /// `all` are in the order of the input.
    pub fn new(all: impl Iterator<Item = &'a Resource>, config: &'a Config) -> Self {
        let mut this = Self { holders: HashMap::new(), sources: HashMap::new(), config };
        let mut by_entry = HashMap::<EntryKey, Vec<&Resource>>::new();
        for resource in all.filter(|resource| this.trespass(resource).is_none() && resource.has_valid_entry_name()) {
            by_entry.entry(resource.key()).or_default().push(resource);
        }
        for (key, resources) in by_entry {
            // Others are judged as if a resource with a mistake had been mended.
            this.holders.insert(key, sync::holder(resources.iter().copied(), None).unwrap_or(resources[0]));
        }
        for (key, holder) in this.holders.iter().filter(|(key, _)| key.kind == Kind::ServiceIntentions) {
            let local = holder.parts().each("sources").into_iter().filter(|source| !source.has("peer"));
            this.sources.insert(key.clone(), local.map(|source| (source.text("name"), source)).collect());
        }
        this
    }

    fn holder(&self, kind: Kind, name: &str) -> Option<&'a Resource> {
        self.holders.get(&EntryKey::new(kind, name)).copied()
    }

    /// consul-k8s's controller ties no entry to a namespace.
    fn trespass(&self, resource: &Resource) -> Option<Finding> {
        if self.config.custom_resources.enabled { resource.trespass(self.config) } else { None }
    }

    /// Why the controller would not even try to write the entry.
    pub fn stoppers(&self, resource: &Resource) -> Vec<Finding> {
        let mut findings: Vec<Finding> = resource.mistakes().collect();
        if let Some(trespass) = self.trespass(resource) {
            findings.push(trespass);
        } else if let Some(holder) = self.holders.get(&resource.key())
            && !std::ptr::eq(*holder, resource)
        {
            findings.push(resource.duplicate_of(holder));
        }
        findings
    }

    /// The findings for a resource that is yet to be applied.
    pub fn on_manifest(&self, resource: &Resource) -> Vec<Finding> {
        let mut findings = self.stoppers(resource);
        if self.config.custom_resources.enabled {
            findings.extend(resource.gateway_pods_are_not_run());
        }
        let targets = targets(resource);
        findings.extend(targets.iter().filter_map(|target| self.unknown_subset(resource, target)));
        findings.extend(self.needs_http(resource, &targets));
        findings
    }

    /// The findings for a resource in a cluster, where Consul has had its say.
    pub fn on_applied(&self, resource: &Resource) -> Vec<Finding> {
        let findings = self.stoppers(resource);
        let Some(synced) = resource.status.synced().filter(|_| findings.is_empty()) else { return findings };
        let not_ours = [reason::EXTERNALLY_MANAGED, reason::MIGRATION_FAILED];
        let tells_of_another = synced.message.starts_with(&format!("[{}]", Code::EntryNotOurs.as_str()));
        let code = if tells_of_another || not_ours.contains(&synced.reason.as_str()) {
            Code::EntryNotOurs
        } else if synced.status == "False" {
            Code::NotSynced
        } else {
            return findings;
        };
        // Our controller has put a whole finding into the message.
        let own = synced.message.split_once("] ").and_then(|(_, rest)| rest.split_once("; fix: "));
        vec![match own {
            Some((message, fix)) => Finding::new(code, message, fix),
            None => {
                let message = format!("{} is not synced\n{}", resource.describe(), synced.message);
                Finding::new(code, message, "correct what that message is about")
            }
        }]
    }

    fn unknown_subset(&self, resource: &Resource, Target { service, part }: &Target<'_>) -> Option<Finding> {
        let subset = part.text("serviceSubset");
        if subset.is_empty() {
            return None;
        }
        let path = part.path.field("serviceSubset");
        let named = format!("names the subset {} of {}", quoted(subset), quoted(service));
        let Some(resolver) = self.holder(Kind::ServiceResolver, service) else {
            let problem = format!("{named}, which no ServiceResolver in the input defines");
            let fix = "unless Consul has that resolver already, add one with the subset in its spec.subsets";
            return Some(resource.finding(Code::MissingResource, &path.fault(problem, fix)));
        };
        // A redirect sends the call on, to a resolver that may have the subset.
        if resolver.spec["subsets"].get(subset).is_some() || resolver.parts().has("redirect") || !resolver.is_valid() {
            return None;
        }
        let problem = format!("{named}, which {} does not define", resolver.describe());
        let fault = path.fault(problem, "correct the name, or add the subset to that resolver's spec.subsets");
        Some(resource.finding(Code::UnknownSubset, &fault).at([resolver.place("/spec/subsets")]))
    }

    fn why_tcp(&self, service: &str) -> Option<Tcp<'a>> {
        // Once a service has defaults of its own, a discovery chain takes its protocol from those alone.
        let (defaults, protocol) = match self.holder(Kind::ServiceDefaults, service) {
            Some(own) => (own, own.parts().text("protocol")),
            None => match self.holder(Kind::ProxyDefaults, "global") {
                Some(global) if global.parts().field("config").has("protocol") => {
                    (global, global.parts().field("config").text("protocol"))
                }
                _ => return Some(Tcp::ByDefault),
            },
        };
        // The mistake in invalid defaults may be in that very field.
        let is_tcp = defaults.is_valid() && (protocol.is_empty() || protocol.eq_ignore_ascii_case("tcp"));
        is_tcp.then_some(Tcp::SetBy(defaults))
    }

    /// Gives at most one finding, for the first service that has to speak HTTP and does not.
    fn needs_http(&self, resource: &Resource, targets: &[Target<'_>]) -> Option<Finding> {
        let spec = resource.parts();
        let own = resource.entry_name.as_str();
        let mut in_need = Vec::new();
        match resource.kind {
            Kind::ServiceRouter => in_need.push((own, spec.path.field("routes"))),
            Kind::ServiceSplitter => in_need.push((own, spec.path.field("splits"))),
            Kind::ServiceIntentions if resource.has_valid_entry_name() => {
                let source = spec.each("sources").into_iter().find(|source| source.has("permissions"))?;
                in_need.push((own, source.path.field("permissions")));
            }
            Kind::IngressGateway => {
                for listener in spec.each("listeners").iter().filter(|listener| listener.text("protocol") != "tcp") {
                    let named = listener.each("services").into_iter().filter(|service| service.text("name") != "*");
                    in_need.extend(named.map(|service| (service.text("name"), service.path.field("name"))));
                }
            }
            _ => return None,
        }
        in_need.extend(targets.iter().map(|target| (target.service, target.part.path.field("service"))));

        let tcp = in_need.into_iter().filter_map(|(service, path)| Some((service, path, self.why_tcp(service)?)));
        let (service, path, why) = tcp.min_by_key(|(_, _, why)| matches!(why, Tcp::ByDefault))?;
        let needs = format!("needs {} to speak HTTP", quoted(service));
        Some(match why {
            Tcp::SetBy(defaults) => {
                let problem = format!("{needs}, but by {} its protocol is tcp", defaults.describe());
                let is_own = defaults.kind == Kind::ServiceDefaults;
                let fix =
                    if is_own { "set spec.protocol there" } else { "give it a ServiceDefaults with spec.protocol" };
                let fault = path.fault(problem, format!("{fix}: http, http2 or grpc"));
                let place = defaults.place(if is_own { "/spec/protocol" } else { "/spec/config/protocol" });
                resource.finding(Code::ProtocolMismatch, &fault).at([place])
            }
            Tcp::ByDefault => {
                let problem = format!("{needs}, but nothing in the input changes its protocol from tcp");
                let fix = "unless Consul has its protocol already, give it a ServiceDefaults with spec.protocol: http";
                resource.finding(Code::MissingResource, &path.fault(problem, fix))
            }
        })
    }

    /// The upstreams of a pod that these intentions would deny. `identity` are its names in Consul.
    pub fn denied_upstreams(&self, pod: &Pod, identity: &[String]) -> Vec<Finding> {
        let mut findings = Vec::new();
        // Of a pod with several names, the first makes the calls.
        let Some(caller) = identity.first() else { return findings };
        for declared in upstreams::of(pod) {
            let upstream = &declared.upstream;
            if upstream.destination_peer.is_empty()
                && upstream.destination_type == DestinationType::Service
                && let Some(service) = self.only_destination(&upstream.destination_name)
            {
                findings.extend(self.denial(caller, service));
            }
        }
        findings
    }

    /// Intentions are those of the service at which a call arrives. Gives `None` where that depends on the call.
    fn only_destination<'b>(&'b self, upstream: &'b str) -> Option<&'b str> {
        /// Consul refuses a cycle of redirects, but the input may have one.
        const MAX_REDIRECTS: usize = 16;
        for kind in [Kind::ServiceRouter, Kind::ServiceSplitter] {
            let mut its_targets = self.holder(kind, upstream).into_iter().flat_map(targets);
            if its_targets.any(|target| target.service != upstream) {
                return None;
            }
        }
        let mut service = upstream;
        for _ in 0..MAX_REDIRECTS {
            let Some(resolver) = self.holder(Kind::ServiceResolver, service) else { return Some(service) };
            let redirect = resolver.parts().field("redirect");
            match redirect.text("service") {
                _ if redirect.has("peer") => return None,
                next if next.is_empty() || next == service => return Some(service),
                next => service = next,
            }
        }
        None
    }

    fn denial(&self, caller: &str, service: &str) -> Option<Finding> {
        let finding = |cause: String, place: Place| {
            let message = format!(
                "this pod's upstream leads to {}, which would refuse {}: {cause}",
                quoted(service),
                quoted(caller)
            );
            let fix = format!(
                "remove the upstream, or give the ServiceIntentions for {service} the source:\n  \
                 - {{name: {caller}, action: allow}}"
            );
            Finding::new(Code::UpstreamDenied, message, fix).at([Place::annotation(keys::UPSTREAMS), place])
        };
        // This is Consul's order of precedence.
        for (destination, source) in [(service, caller), (service, "*"), ("*", caller), ("*", "*")] {
            let key = EntryKey::new(Kind::ServiceIntentions, destination);
            let Some(matching) = self.sources.get(&key).and_then(|sources| sources.get(source)) else { continue };
            if matching.text("action") != "deny" {
                return None;
            }
            let intentions = self.holders[&key];
            let cause = format!("{} denies it in {}", intentions.describe(), matching.path.shown);
            return Some(finding(cause, intentions.place(&matching.path.pointer)));
        }
        // Without ACLs the default is to allow, and without its resource the service's intentions are not known.
        let intentions = self.holder(Kind::ServiceIntentions, service).filter(|_| self.config.consul.acls.enabled)?;
        let cause = format!("{} does not list it, and under ACLs the default is usually deny", intentions.describe());
        Some(finding(cause, intentions.place("/spec/sources")))
    }
}

fn targets(resource: &Resource) -> Vec<Target<'_>> {
    let mut targets = Vec::new();
    for part in resource.parts().targets() {
        let service = if part.has("service") { part.text("service") } else { &resource.entry_name };
        targets.push(Target { service, part });
    }
    targets
}
