//! Which Consul service is this pod?

pub mod acl;
pub mod advice;
pub(crate) mod ownership;

use serde::{Deserialize, Serialize};

use crate::{
    annotations::settings::Settings,
    config::{Config, IdentityMode},
    contract::{keys, service_name::ServiceName},
    finding::Finding,
    kubernetes::{Condition, Pod, Service},
};

/// A pod's names in Consul: one, or several for a multi-port pod. The controller records it in the pod's
/// condition `moorline.dev/identity`, so its JSON is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity(pub Vec<PodService>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodService {
    pub name: ServiceName,
    /// The Service that the name depends on, if it does on one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    /// Where the app listens; 0 for a pod that only calls others.
    #[serde(default)]
    pub port: u16,
}

impl Identity {
    pub fn recorded(pod: &Pod) -> Option<Self> {
        let condition = pod.condition(keys::IDENTITY).filter(|condition| condition.holds())?;
        let Self(mut roles) = serde_json::from_str(&condition.message).ok()?;
        // The controller keeps one for each pod.
        roles.shrink_to_fit();
        (!roles.is_empty()).then_some(Self(roles))
    }

    pub fn to_condition(&self) -> Condition {
        Condition::new(keys::IDENTITY, true, "Chosen", serde_json::to_string(self).unwrap_or_default())
    }

    pub fn names(&self) -> Vec<String> {
        self.0.iter().map(|role| role.name.to_string()).collect()
    }
}

/// A pod with all that its identity depends on.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub pod: &'a Pod,
    pub settings: &'a Settings,
    /// Every Service that selects the pod, ignored or not, sorted by name.
    pub selecting: &'a [&'a Service],
    pub config: &'a Config,
}

impl<'a> Candidate<'a> {
    pub fn counting(&self) -> Vec<&'a Service> {
        self.selecting.iter().copied().filter(|service| !service.is_ignored()).collect()
    }

    /// The pod's identity, or the finding that keeps it from starting.
    pub fn resolve(&self) -> Result<Identity, Finding> {
        let chosen = self.choose()?;
        let roles = chosen.into_iter().enumerate().map(|(index, (name, service))| {
            let name = self.authorize(name)?;
            let port = self.settings.ports.get(index).copied().or_else(|| self.target_port(&name, service));
            Ok(PodService { service: service.map(|service| service.name().into()), port: port.unwrap_or(0), name })
        });
        roles.collect::<Result<_, _>>().map(Identity)
    }

    fn choose(&self) -> Result<Vec<(&'a str, Option<&'a Service>)>, Finding> {
        let counting = self.counting();
        let required = |name: &str, key| {
            let found = counting.iter().copied().find(|service| service.name() == name);
            found.ok_or_else(|| advice::named_service_missing(self, key, name))
        };
        let picked = self.settings.kubernetes_service.as_deref();
        let picked = picked.map(|name| required(name, keys::KUBERNETES_SERVICE)).transpose()?;
        match (&self.settings.names[..], picked) {
            ([], Some(service)) => Ok(vec![(service.name(), Some(service))]),
            ([], None) => self.infer(&counting).map(|choice| vec![choice]),
            ([name], picked) => Ok(vec![(name, picked)]),
            (names, _) => names.iter().map(|name| Ok((&**name, Some(required(name, keys::SERVICE)?)))).collect(),
        }
    }

    fn infer(&self, counting: &[&'a Service]) -> Result<(&'a str, Option<&'a Service>), Finding> {
        let auto = self.settings.identity_mode == IdentityMode::Auto;
        let account = self.pod.account();
        let service = match counting {
            [] if auto && account != "default" => return Ok((account, None)),
            [] => return Err(advice::no_service(self)),
            [only] => only,
            several if self.config.consul.acls.enabled => {
                self.named_like_account(several).ok_or_else(|| advice::no_service_of_account(self, several))?
            }
            several => {
                let guess = self.obvious_choice(several).filter(|_| auto);
                guess.ok_or_else(|| advice::multiple_services(self, several))?
            }
        };
        Ok((service.name(), Some(service)))
    }

    fn named_like_account(&self, services: &[&'a Service]) -> Option<&'a Service> {
        services.iter().copied().find(|service| service.name() == self.pod.account())
    }

    /// What `auto` takes, and what `strict` recommends.
    pub fn obvious_choice(&self, services: &[&'a Service]) -> Option<&'a Service> {
        let mut addressed = services.iter().copied().filter(|service| !service.is_headless());
        self.named_like_account(services).or(addressed.next().filter(|_| addressed.next().is_none()))
    }

    fn authorize(&self, name: &str) -> Result<ServiceName, Finding> {
        let consul = &self.config.consul;
        if consul.acls.enabled && (name != self.pod.account() || name == "default") {
            return Err(advice::account_mismatch(self.pod, name));
        }
        ownership::check_tie(name, &self.pod.metadata.namespace, consul)?;
        ServiceName::claim(name).map_err(|expected| advice::unusable_name(self.pod, name, &expected))
    }

    /// Whether a pod may stay in Consul under the identity that it has: not once its Service is ignored.
    pub fn may_keep(&self, identity: &Identity) -> Result<(), Finding> {
        let is_bound =
            |service: &Service| identity.0.iter().any(|role| role.service.as_deref() == Some(service.name()));
        let ignored = self.selecting.iter().find(|service| service.is_ignored() && is_bound(service));
        ignored.map_or(Ok(()), |service| Err(advice::service_ignored(self.pod, service)))
    }

    /// Whether a Service that came after the pod's start names a port, where the pod and its sidecar know of none.
    pub fn missed_its_port(&self, role: &PodService) -> bool {
        role.port == 0 && self.target_port(&role.name, None).is_some()
    }

    /// The Service that a role is listed under: its own, else the likeliest of those that count.
    pub fn service_of(&self, name: &str, bound: Option<&str>) -> Option<&'a Service> {
        let counting = self.counting();
        let named = counting.iter().copied().find(|service| service.name() == bound.unwrap_or(name));
        named.or_else(|| self.obvious_choice(&counting).or(counting.first().copied()).filter(|_| bound.is_none()))
    }

    fn target_port(&self, name: &str, bound: Option<&Service>) -> Option<u16> {
        let service = self.service_of(name, bound.map(Service::name))?;
        let is_free = |port: &u16| !self.settings.upstreams.iter().any(|declared| declared.upstream.shadows(*port));
        service.tcp_ports().filter_map(|port| port.target_on(self.pod)).find(is_free)
    }
}
