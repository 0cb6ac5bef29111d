//! Decides which Consul service a pod is.
//!
//! The name comes from the pod's annotations, or else from the one Kubernetes Service that selects it. A pod with several
//! such Services has no identity, and may not start.

pub mod acl;
pub mod advice;
pub(crate) mod ownership;

use serde::{Deserialize, Serialize};

use crate::{
    annotations::settings::{MAX_NAMES, Settings},
    config::{Config, IdentityMode},
    contract::{keys, service_name::ServiceName},
    finding::Finding,
    kubernetes::{Condition, Pod, Service},
    text::value,
};

/// Of the Services that select a pod, this many decide a pod's identity just as all of them would.
pub const MAX_ALIKE_SERVICES: usize = 64;

/// The names of the Services that count for a pod in a special way, if they select it.
pub fn services_named_by(pod: &Pod) -> Vec<String> {
    let mut names = vec![pod.account().to_owned()];
    for key in [keys::KUBERNETES_SERVICE, keys::SERVICE] {
        names.extend(value::list(pod.metadata.annotation(key).unwrap_or_default()).take(MAX_NAMES).map(String::from));
    }
    if let Some(recorded) = Identity::recorded(pod) {
        names.extend(recorded.services.into_iter().filter_map(|own| own.service));
    }
    names
}

/// A pod's names in Consul: one, or several for a multi-port pod. The controller records it in the pod's
/// condition `moorline.dev/identity`, so its JSON is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Identity {
    pub services: Vec<PodService>,
}

/// One Consul service that a pod is an instance of.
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
    /// The identity that the controller has written into the pod's status.
    pub fn recorded(pod: &Pod) -> Option<Self> {
        let condition = pod.condition(keys::IDENTITY)?;
        if !condition.is_true() {
            return None;
        }
        let Self { mut services } = serde_json::from_str(&condition.message).ok()?;
        if services.is_empty() {
            return None;
        }
        // The controller keeps an identity for every pod, so spare capacity would add up.
        services.shrink_to_fit();
        Some(Self { services })
    }

    pub fn to_condition(&self) -> Condition {
        Condition::new(keys::IDENTITY, true, "Chosen", serde_json::to_string(self).unwrap_or_default())
    }

    pub fn names(&self) -> Vec<String> {
        self.services.iter().map(|own| own.name.to_string()).collect()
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

/// A name that a pod asks for, before it is checked.
struct RequestedName<'a> {
    name: &'a str,
    /// The Service that the name depends on, if it does on one.
    service: Option<&'a Service>,
}

impl<'a> RequestedName<'a> {
    fn of_service(service: &'a Service) -> Self {
        Self { name: service.name(), service: Some(service) }
    }
}

impl<'a> Candidate<'a> {
    /// The Services that select the pod and are not marked with `service-ignore`.
    pub fn unignored_services(&self) -> Vec<&'a Service> {
        self.selecting.iter().copied().filter(|service| !service.is_ignored()).collect()
    }

    /// The pod's identity, or the finding that keeps it from starting.
    pub fn resolve(&self) -> Result<Identity, Finding> {
        let mut services = Vec::new();
        for (index, claim) in self.claims()?.into_iter().enumerate() {
            let name = self.authorize(claim.name)?;
            let port = match self.settings.ports.get(index) {
                Some(&declared) => declared,
                None => self.target_port(&name, claim.service).unwrap_or(0),
            };
            services.push(PodService { name, service: claim.service.map(|service| service.name().into()), port });
        }
        Ok(Identity { services })
    }

    fn claims(&self) -> Result<Vec<RequestedName<'a>>, Finding> {
        let chosen_service = match &self.settings.kubernetes_service {
            Some(name) => Some(self.required_service(name, keys::KUBERNETES_SERVICE)?),
            None => None,
        };
        match (&self.settings.names[..], chosen_service) {
            ([], Some(service)) => Ok(vec![RequestedName::of_service(service)]),
            ([], None) => Ok(vec![self.claim_without_annotations()?]),
            ([name], service) => Ok(vec![RequestedName { name, service }]),
            (names, _) => {
                // As under consul-k8s, each name of a multi-port pod needs a Service of that name.
                let mut claims = Vec::new();
                for name in names {
                    claims.push(RequestedName::of_service(self.required_service(name, keys::SERVICE)?));
                }
                Ok(claims)
            }
        }
    }

    /// The Service that the annotation `key` names, which must count for this pod.
    fn required_service(&self, name: &str, key: &str) -> Result<&'a Service, Finding> {
        let found = self.unignored_services().into_iter().find(|service| service.name() == name);
        found.ok_or_else(|| advice::named_service_missing(self, key, name))
    }

    fn claim_without_annotations(&self) -> Result<RequestedName<'a>, Finding> {
        let may_guess = self.settings.identity_mode == IdentityMode::Auto;
        let account = self.pod.account();
        match &self.unignored_services()[..] {
            [] if may_guess && account != "default" => Ok(RequestedName { name: account, service: None }),
            [] => Err(advice::no_service(self)),
            [only] => Ok(RequestedName::of_service(only)),
            // Under ACLs a pod can hold no name but its account's, so there is nothing to guess.
            several if self.config.consul.acls.enabled => match self.named_like_account(several) {
                Some(service) => Ok(RequestedName::of_service(service)),
                None => Err(advice::no_service_of_account(self, several)),
            },
            several => match self.obvious_choice(several) {
                Some(service) if may_guess => Ok(RequestedName::of_service(service)),
                _ => Err(advice::multiple_services(self, several, None)),
            },
        }
    }

    fn named_like_account(&self, services: &[&'a Service]) -> Option<&'a Service> {
        services.iter().copied().find(|service| service.name() == self.pod.account())
    }

    /// The Service that is named like the pod's account, or else the only one that is not headless. The mode `auto`
    /// takes it, and `strict` recommends it.
    pub fn obvious_choice(&self, services: &[&'a Service]) -> Option<&'a Service> {
        if let Some(service) = self.named_like_account(services) {
            return Some(service);
        }
        let with_cluster_ip: Vec<&Service> = services.iter().copied().filter(|one| !one.is_headless()).collect();
        match with_cluster_ip[..] {
            [only] => Some(only),
            _ => None,
        }
    }

    fn authorize(&self, name: &str) -> Result<ServiceName, Finding> {
        let consul = &self.config.consul;
        if consul.acls.enabled && (name != self.pod.account() || name == "default") {
            return Err(advice::account_mismatch(self, name));
        }
        ownership::check_namespace_may_hold(name, &self.pod.metadata.namespace, consul)?;
        ServiceName::claim(name).map_err(|expected| advice::unusable_name(self, name, &expected))
    }

    /// A pod keeps the identity that it started with, unless the Service behind it has since been marked as ignored.
    pub fn may_keep(&self, identity: &Identity) -> Result<(), Finding> {
        for service in self.selecting {
            let gave_a_name = identity.services.iter().any(|own| own.service.as_deref() == Some(service.name()));
            if gave_a_name && service.is_ignored() {
                return Err(advice::service_ignored(self.pod, service));
            }
        }
        Ok(())
    }

    /// Whether a Service that came after the pod's start names a port, where the pod and its sidecar know of none.
    pub fn started_before_its_port(&self, own: &PodService) -> bool {
        own.port == 0 && self.target_port(&own.name, None).is_some()
    }

    /// The Kubernetes Service under which the Consul service `name` is listed. `bound` is the one that the name came
    /// from. A name that came from none takes the Service of the same name, or else the likeliest.
    pub fn service_of(&self, name: &str, bound: Option<&str>) -> Option<&'a Service> {
        let counting = self.unignored_services();
        let named = |name: &str| counting.iter().copied().find(|service| service.name() == name);
        match bound {
            Some(bound) => named(bound),
            None => named(name).or(self.obvious_choice(&counting)).or(counting.first().copied()),
        }
    }

    /// The first port to which the Service of `name` leads, and on which no upstream listens.
    fn target_port(&self, name: &str, bound: Option<&Service>) -> Option<u16> {
        let service = self.service_of(name, bound.map(Service::name))?;
        let is_free = |port: &u16| !self.settings.upstreams.iter().any(|declared| declared.upstream.shadows(*port));
        service.targets(&self.pod.named_ports()).find(is_free)
    }
}
