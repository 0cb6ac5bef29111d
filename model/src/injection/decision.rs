//! Whether a pod is injected.

use std::fmt;

use crate::{
    annotations::settings::bad_annotation,
    config::Config,
    contract::keys,
    finding::{Code, Finding, Place},
    kubernetes::{Meta, Pod},
    text::value,
};

const SYSTEM_NAMESPACES: [&str; 2] = ["kube-system", "kube-public"];

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Inject,
    /// It already has our containers.
    Injected,
    Skip(Skip),
    Refuse(Finding),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skip {
    Disabled,
    SystemNamespace,
    DeniedNamespace,
    UnlistedNamespace,
    UnselectedNamespace,
    Marked,
    OptedOut,
    NotAsked,
    HostNetwork,
    Windows,
    Infrastructure,
}

impl fmt::Display for Skip {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Disabled => "the chart has connectInject.enabled=false",
            Self::SystemNamespace => "pods in kube-system and kube-public are never injected",
            Self::DeniedNamespace => "its namespace is in connectInject.k8sDenyNamespaces",
            Self::UnlistedNamespace => "its namespace is not in connectInject.k8sAllowNamespaces",
            Self::UnselectedNamespace => "its namespace does not match connectInject.namespaceSelector",
            Self::Marked => "it carries consul.hashicorp.com/connect-inject-status, so another injector has it",
            Self::OptedOut => "it sets consul.hashicorp.com/connect-inject to false",
            Self::NotAsked => "it does not have the annotation consul.hashicorp.com/connect-inject: \"true\"",
            Self::HostNetwork => "a hostNetwork pod is injected only when it asks",
            Self::Windows => "Moorline's containers run only on Linux",
            Self::Infrastructure => "Consul's own pods are never injected",
        })
    }
}

/// Why no pod of `namespace` is in the mesh, if so.
pub fn excluded_namespace(namespace: &str, config: &Config) -> Option<Skip> {
    if config.connect_inject.enabled { unserved_namespace(namespace, config) } else { Some(Skip::Disabled) }
}

/// Why Moorline does nothing at all for the pods of `namespace`, if so.
pub fn unserved_namespace(namespace: &str, config: &Config) -> Option<Skip> {
    let inject = &config.connect_inject;
    if SYSTEM_NAMESPACES.contains(&namespace) {
        Some(Skip::SystemNamespace)
    } else if inject.k8s_deny_namespaces.iter().any(|denied| denied == namespace) {
        Some(Skip::DeniedNamespace)
    } else if !inject.k8s_allow_namespaces.iter().any(|allowed| allowed == "*" || allowed == namespace) {
        Some(Skip::UnlistedNamespace)
    } else {
        None
    }
}

pub fn asks_for_injection(pod: &Pod) -> bool {
    pod.metadata.annotation(keys::INJECT).is_some_and(|text| value::boolean(text) == Ok(true))
}

/// `namespace` is the pod's, where it is known.
pub fn decide(pod: &Pod, namespace: Option<&Meta>, config: &Config) -> Decision {
    let meta = &pod.metadata;
    if let Some(skip) = excluded_namespace(&meta.namespace, config) {
        return Decision::Skip(skip);
    }
    if pod.is_injected_by_us() {
        return Decision::Injected;
    }
    if config.connect_inject.namespace_selector.rules_out_namespace(&meta.namespace, namespace) {
        return Decision::Skip(Skip::UnselectedNamespace);
    }
    if meta.annotation(keys::STATUS).is_some_and(|status| !status.is_empty()) {
        return Decision::Skip(Skip::Marked);
    }
    if meta.namespace == config.consul.namespace && meta.label("app") == Some("consul") {
        return Decision::Skip(Skip::Infrastructure);
    }
    match meta.annotation(keys::INJECT) {
        Some(text) => match value::boolean(text) {
            Ok(true) if pod.is_for_windows() => Decision::Refuse(needs_linux(keys::INJECT)),
            Ok(true) => Decision::Inject,
            Ok(false) => Decision::Skip(Skip::OptedOut),
            Err(expected) => Decision::Refuse(bad_annotation(keys::INJECT, text, &expected)),
        },
        None if !config.connect_inject.default => Decision::Skip(Skip::NotAsked),
        None if pod.spec.host_network => Decision::Skip(Skip::HostNetwork),
        None if pod.is_for_windows() => Decision::Skip(Skip::Windows),
        None => Decision::Inject,
    }
}

/// `key` is the annotation with which a Windows pod asks for one of our containers.
pub(super) fn needs_linux(key: &str) -> Finding {
    let message = format!("this pod is for Windows, and {key} would give it a container that runs only on Linux");
    Finding::new(Code::InvalidPod, message, "remove that annotation from the pod template").at([Place::annotation(key)])
}
