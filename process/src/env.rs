//! Environment variables. An empty one counts as unset, which is how the downward API gives a missing field.

use std::{fmt::Display, net::IpAddr, path::PathBuf, str::FromStr};

use anyhow::{Context, anyhow};
use moorline_model::{
    consul::catalog::ClusterId,
    contract::{injected_pod, keys},
    identity::advice,
    registration::startup::OwnPod,
};

pub fn optional(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|text| !text.is_empty())
}

pub fn required(name: &str) -> anyhow::Result<String> {
    optional(name)
        .with_context(|| format!("the variable {name} is not set; in a pod, Moorline's webhook or chart sets it"))
}

pub fn parsed<T: FromStr<Err: Display>>(name: &str) -> anyhow::Result<Option<T>> {
    let parse = |text: String| text.parse().map_err(|error| anyhow!("the variable {name} is {text:?}: {error}"));
    optional(name).map(parse).transpose()
}

pub fn json<T: serde::de::DeserializeOwned>(name: &str) -> anyhow::Result<Option<T>> {
    let parse =
        |text: String| serde_json::from_str(&text).with_context(|| format!("cannot understand the variable {name}"));
    optional(name).map(parse).transpose()
}

pub fn cluster() -> anyhow::Result<ClusterId> {
    let text = optional(injected_pod::env::CLUSTER).with_context(|| {
        format!(
            "this pod lacks the annotation {}, which Moorline's webhook adds: install the chart, then recreate the pod\n{}",
            keys::CLUSTER,
            advice::DEBUG_COPY
        )
    })?;
    ClusterId::parse(&text).map_err(anyhow::Error::msg)
}

/// The pod's address in each family. The list is empty in a container that is not given them.
pub fn pod_addresses() -> anyhow::Result<Vec<IpAddr>> {
    let text = optional(injected_pod::env::POD_IPS).unwrap_or_default();
    let parse = |item: &str| item.parse().with_context(|| format!("{} has {item:?} in it", injected_pod::env::POD_IPS));
    moorline_model::text::value::list(&text).map(parse).collect()
}

/// The pod's first name server.
pub fn name_server() -> Option<IpAddr> {
    first_name_server(&std::fs::read_to_string("/etc/resolv.conf").ok()?)
}

pub fn first_name_server(resolv_conf: &str) -> Option<IpAddr> {
    resolv_conf.lines().find_map(|line| line.strip_prefix("nameserver")?.trim().parse().ok())
}

/// The directory that connect-init and the sidecar share.
pub fn data_directory() -> PathBuf {
    optional(injected_pod::env::DATA_DIRECTORY).unwrap_or_else(|| injected_pod::DATA_DIRECTORY.into()).into()
}

pub fn own_pod() -> anyhow::Result<OwnPod> {
    Ok(OwnPod {
        namespace: required(injected_pod::env::POD_NAMESPACE)?,
        name: required(injected_pod::env::POD_NAME)?,
        uid: required(injected_pod::env::POD_UID)?,
        address: optional(injected_pod::env::POD_IP),
        account: optional(injected_pod::env::SERVICE_ACCOUNT).unwrap_or_else(|| "default".into()),
    })
}
