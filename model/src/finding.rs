//! Findings: a stable code, what is wrong in the user's own names, and a fix that can be pasted.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::text::json::pointer;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

/// Declares each code once, with its stable spelling and its severity.
macro_rules! codes {
    ($($name:ident = $text:literal $severity:ident,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum Code { $(#[serde(rename = $text)] $name,)+ }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$name,)+];

            pub fn as_str(self) -> &'static str {
                match self { $(Self::$name => $text,)+ }
            }

            pub fn severity(self) -> Severity {
                match self { $(Self::$name => Severity::$severity,)+ }
            }

            /// The spelling for a condition's or an Event's reason.
            pub fn reason(self) -> &'static str {
                match self { $(Self::$name => stringify!($name),)+ }
            }
        }
    };
}

codes! {
    MultipleServices = "multiple-services" Error,
    NoService = "no-service" Error,
    AccountMismatch = "account-mismatch" Error,
    NameNotAllowed = "name-not-allowed" Error,
    InvalidAnnotation = "invalid-annotation" Error,
    InvalidPod = "invalid-pod" Error,
    HostNetwork = "host-network" Error,
    ServiceIgnored = "service-ignored" Error,
    NotInjected = "not-injected" Error,
    NotRegistered = "not-registered" Error,
    ConsulUnreachable = "consul-unreachable" Error,
    ConsulMismatch = "consul-mismatch" Error,
    LoginRefused = "login-refused" Error,
    DependencyCycle = "dependency-cycle" Error,
    DependencyMissing = "dependency-missing" Error,
    InjectorOverlap = "injector-overlap" Error,
    SyncOverlap = "sync-overlap" Error,
    NoRedirectRules = "no-redirect-rules" Error,
    InvalidResource = "invalid-resource" Error,
    DuplicateEntry = "duplicate-entry" Error,
    UnknownSubset = "unknown-subset" Error,
    ProtocolMismatch = "protocol-mismatch" Error,
    HandOverUnsafe = "hand-over-unsafe" Error,
    CallerNotRunning = "caller-not-running" Error,
    NameNotFound = "name-not-found" Error,
    NotRedirected = "not-redirected" Error,
    NoUpstream = "no-upstream" Error,
    AddressUnknown = "address-unknown" Error,
    OutsideMeshRefused = "outside-mesh-refused" Error,
    NoSuchPort = "no-such-port" Error,
    NoRoute = "no-route" Error,
    NoInstance = "no-instance" Error,
    NetworkPolicyDenies = "network-policy-denies" Error,
    InstanceUnreachable = "instance-unreachable" Error,
    HandshakeFailed = "handshake-failed" Error,
    MtlsRequired = "mtls-required" Error,
    IntentionDenies = "intention-denies" Error,
    PermissionDenies = "permission-denies" Error,
    AppNotListening = "app-not-listening" Error,
    CallsFailing = "calls-failing" Error,
    SuccessorsWillFail = "successors-will-fail" Warning,
    SurplusServices = "surplus-services" Warning,
    NamespaceExcluded = "namespace-excluded" Warning,
    MisplacedKey = "misplaced-key" Warning,
    UnknownKey = "unknown-key" Warning,
    UnsupportedKey = "unsupported-key" Warning,
    IneffectiveIgnore = "ineffective-ignore" Warning,
    SelectorNearMiss = "selector-near-miss" Warning,
    JobSelected = "job-selected" Warning,
    NoPort = "no-port" Warning,
    SharedName = "shared-name" Warning,
    NetworkPolicy = "network-policy" Warning,
    PodSecurity = "pod-security" Warning,
    PeerIntention = "peer-intention" Warning,
    UnknownDependency = "unknown-dependency" Warning,
    KatalogLeftover = "katalog-leftover" Warning,
    CatalogChange = "catalog-change" Warning,
    SettingsDiffer = "settings-differ" Warning,
    NeedsDataplane = "needs-dataplane" Warning,
    PermissiveNotAllowed = "permissive-not-allowed" Warning,
    NoStream = "no-stream" Warning,
    AddressBookUnused = "address-book-unused" Warning,
    OutsideCallers = "outside-callers" Warning,
    PortWait = "port-wait" Warning,
    KubeletRefused = "kubelet-refused" Warning,
    CallerAddressLost = "caller-address-lost" Warning,
    MetricsReplaced = "metrics-replaced" Warning,
    QosLowered = "qos-lowered" Warning,
    DnsPolicy = "dns-policy" Warning,
    OtherInjector = "other-injector" Warning,
    SocketLoadBalancing = "socket-load-balancing" Warning,
    ShortGracePeriod = "short-grace-period" Warning,
    SandboxRuntime = "sandbox-runtime" Warning,
    ForwardedTraffic = "forwarded-traffic" Warning,
    MissingResource = "missing-resource" Warning,
    UpstreamDenied = "upstream-denied" Warning,
    EntryNotOurs = "entry-not-ours" Warning,
    NotSynced = "not-synced" Warning,
    HandOver = "hand-over" Warning,
    TargetPortMissing = "target-port-missing" Warning,
    OtherPortRegistered = "other-port-registered" Warning,
    WouldBeDenied = "would-be-denied" Warning,
    AuditNotAllowed = "audit-not-allowed" Warning,
    CannotAudit = "cannot-audit" Warning,
}

impl Code {
    pub fn named(text: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|code| code.as_str() == text)
    }
}

/// The part of a manifest that a finding is about, so that `check` can show its lines.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    /// A JSON pointer into the pod or its template.
    Pod(String),
    /// A JSON pointer into the workload around the template.
    Workload(String),
    /// A JSON pointer into another object.
    Object { kind: String, namespace: String, name: String, pointer: String },
}

impl Place {
    pub fn annotation(key: &str) -> Self {
        Self::Pod(pointer("/metadata/annotations", key))
    }

    pub fn object(kind: &str, meta: &crate::kubernetes::Meta, pointer: &str) -> Self {
        Self::Object {
            kind: kind.into(),
            namespace: meta.namespace.clone(),
            name: meta.name.clone(),
            pointer: pointer.into(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub code: Code,
    /// One line that stands alone, then any detail.
    pub message: String,
    pub fix: String,
    #[serde(skip)]
    pub places: Vec<Place>,
}

impl Finding {
    pub fn new(code: Code, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { code, message: message.into(), fix: fix.into(), places: Vec::new() }
    }

    #[must_use]
    pub fn at(mut self, places: impl IntoIterator<Item = Place>) -> Self {
        self.places.extend(places);
        self
    }

    /// The first line of the message, which stands alone.
    pub fn headline(&self) -> &str {
        self.message.lines().next().unwrap_or_default()
    }

    pub fn is_error(&self) -> bool {
        self.code.severity() == Severity::Error
    }

    /// The finding for the places that show no line breaks, which are warnings, Events and conditions.
    pub fn one_line(&self) -> String {
        format!("[{}] {}; fix: {}", self.code.as_str(), flatten(&self.message), flatten(&self.fix))
    }
}

fn flatten(text: &str) -> String {
    let mut flat = String::new();
    for line in text.lines() {
        if flat.ends_with([':', ',']) {
            flat.push(' ');
        } else if !flat.is_empty() {
            flat.push_str("; ");
        }
        flat.push_str(&line.split_whitespace().collect::<Vec<_>>().join(" "));
    }
    flat
}

impl fmt::Display for Severity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if *self == Self::Error { "error" } else { "warning" })
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = self.message.replace('\n', "\n  ");
        let fix = self.fix.replace('\n', "\n  ");
        write!(formatter, "{}[{}]: {message}\n  fix: {fix}", self.code.severity(), self.code.as_str())
    }
}

/// Whether a pod may start, and if not, the kind of reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Verdict {
    Ok,
    NotInjected,
    NoService,
    MultipleServices,
    AccountMismatch,
    Invalid,
}

impl Verdict {
    pub const ALL: [Self; 6] =
        [Self::Ok, Self::NotInjected, Self::NoService, Self::MultipleServices, Self::AccountMismatch, Self::Invalid];

    /// The verdict of a pod that is stopped by a finding with this code.
    pub fn stopped_by(code: Code) -> Self {
        match code {
            Code::MultipleServices => Self::MultipleServices,
            Code::NoService | Code::ServiceIgnored => Self::NoService,
            Code::AccountMismatch | Code::NameNotAllowed => Self::AccountMismatch,
            Code::NotInjected | Code::NamespaceExcluded => Self::NotInjected,
            _ => Self::Invalid,
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::NotInjected => "not-injected",
            Self::NoService => "no-service",
            Self::MultipleServices => "multiple-services",
            Self::AccountMismatch => "account-mismatch",
            Self::Invalid => "invalid",
        }
    }
}
