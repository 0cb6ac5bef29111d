//! The kinds of config entry that have a custom resource.

use std::fmt;

use crate::kubernetes::workload::Api;

pub const GROUP: &str = "consul.hashicorp.com";
pub const API_VERSION: &str = "consul.hashicorp.com/v1alpha1";

/// In this order Consul takes them: an entry may need those of the kinds before its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Mesh,
    ProxyDefaults,
    JwtProvider,
    ServiceDefaults,
    ServiceResolver,
    ServiceSplitter,
    ServiceRouter,
    ServiceIntentions,
    IngressGateway,
    TerminatingGateway,
    ExportedServices,
}

struct Names {
    kind: &'static str,
    plural: &'static str,
    in_consul: &'static str,
}

impl Kind {
    pub const ALL: [Self; 11] = [
        Self::Mesh,
        Self::ProxyDefaults,
        Self::JwtProvider,
        Self::ServiceDefaults,
        Self::ServiceResolver,
        Self::ServiceSplitter,
        Self::ServiceRouter,
        Self::ServiceIntentions,
        Self::IngressGateway,
        Self::TerminatingGateway,
        Self::ExportedServices,
    ];

    fn names(self) -> Names {
        let (kind, plural, in_consul) = match self {
            Self::Mesh => ("Mesh", "meshes", "mesh"),
            Self::ProxyDefaults => ("ProxyDefaults", "proxydefaults", "proxy-defaults"),
            Self::JwtProvider => ("JWTProvider", "jwtproviders", "jwt-provider"),
            Self::ServiceDefaults => ("ServiceDefaults", "servicedefaults", "service-defaults"),
            Self::ServiceResolver => ("ServiceResolver", "serviceresolvers", "service-resolver"),
            Self::ServiceSplitter => ("ServiceSplitter", "servicesplitters", "service-splitter"),
            Self::ServiceRouter => ("ServiceRouter", "servicerouters", "service-router"),
            Self::ServiceIntentions => ("ServiceIntentions", "serviceintentions", "service-intentions"),
            Self::IngressGateway => ("IngressGateway", "ingressgateways", "ingress-gateway"),
            Self::TerminatingGateway => ("TerminatingGateway", "terminatinggateways", "terminating-gateway"),
            Self::ExportedServices => ("ExportedServices", "exportedservices", "exported-services"),
        };
        Names { kind, plural, in_consul }
    }

    /// The kind that a manifest calls `name`.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }

    pub fn name(self) -> &'static str {
        self.names().kind
    }

    pub fn plural(self) -> &'static str {
        self.names().plural
    }

    pub fn in_consul(self) -> &'static str {
        self.names().in_consul
    }

    pub fn api(self) -> Api {
        Api { api_version: API_VERSION, kind: self.name(), resource: self.plural() }
    }

    /// The name of its CustomResourceDefinition.
    pub fn definition_name(self) -> String {
        format!("{}.{GROUP}", self.plural())
    }

    /// Of these kinds Consul has only one entry.
    pub fn only_name(self) -> Option<&'static str> {
        match self {
            Self::Mesh => Some("mesh"),
            Self::ProxyDefaults => Some("global"),
            Self::ExportedServices => Some("default"),
            _ => None,
        }
    }

    /// Whether an entry of this kind has a service's name.
    pub fn is_of_a_service(self) -> bool {
        matches!(
            self,
            Self::ServiceDefaults
                | Self::ServiceResolver
                | Self::ServiceSplitter
                | Self::ServiceRouter
                | Self::ServiceIntentions
        )
    }
}

/// What tells one config entry from every other. Consul ignores the case of its name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EntryKey {
    pub kind: Kind,
    name: String,
}

impl EntryKey {
    pub fn new(kind: Kind, name: &str) -> Self {
        Self { kind, name: name.to_lowercase() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }
}

impl fmt::Display for EntryKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.kind.in_consul(), self.name)
    }
}
