//! The `service-defaults` and `proxy-defaults` entries.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::{
    access_log::AccessLog,
    protocol::Protocol,
    route::Timeouts,
    upstream_config::{UpstreamConfigs, UpstreamSettings},
};
use crate::{
    consul::{
        expose::{Expose, ExposedPath},
        upstream::MeshGateway,
    },
    text::json::or_default,
};

/// This extension decides who may call, whether or not it is marked as required.
const EXTERNAL_AUTHORIZATION: &str = "builtin/ext-authz";

/// What the sidecar reads of a `service-defaults` entry or of the `proxy-defaults`.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "PascalCase")]
pub struct Defaults {
    #[serde(rename = "MutualTLSMode")]
    mutual_tls_mode: String,
    #[serde(deserialize_with = "or_default")]
    envoy_extensions: Vec<Extension>,
    #[serde(deserialize_with = "or_default")]
    mesh_gateway: MeshGateway,
    #[serde(deserialize_with = "or_default")]
    expose: Expose,
    /// Only a service's entry has these five.
    pub max_inbound_connections: usize,
    protocol: String,
    local_request_timeout_ms: i64,
    local_connect_timeout_ms: i64,
    #[serde(deserialize_with = "or_default")]
    upstream_config: UpstreamConfigs,
    /// Only the `proxy-defaults` have these two.
    config: Value,
    #[serde(rename = "AccessLogs", deserialize_with = "access_log")]
    pub access_log: Option<Arc<AccessLog>>,
}

fn access_log<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Arc<AccessLog>>, D::Error> {
    Ok(AccessLog::of(or_default(deserializer)?).map(Arc::new))
}

/// One of `EnvoyExtensions`. The aliases are the names in consul-k8s's resources.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Extension {
    #[serde(rename = "Name", alias = "name")]
    pub name: String,
    #[serde(rename = "Required", alias = "required")]
    is_required: bool,
    #[serde(rename = "Arguments", alias = "arguments")]
    arguments: Value,
}

impl Extension {
    /// Whether a sidecar that cannot run it must refuse calls.
    pub fn is_a_guard(&self) -> bool {
        self.is_required || self.name == EXTERNAL_AUTHORIZATION
    }

    /// Whether it is about the pod's own calls, and not about its callers'.
    pub fn is_outbound(&self) -> bool {
        let mut arguments = self.arguments.as_object().into_iter().flatten();
        arguments.any(|(name, value)| name.to_ascii_lowercase().starts_with("listener") && *value == "outbound")
    }
}

impl Defaults {
    /// Whether Consul lets callers without a certificate reach the registered port. The service's own entry goes first.
    pub fn are_permissive(of_service: &Self, of_all_proxies: &Self) -> bool {
        let deciding = if of_service.mutual_tls_mode.is_empty() { of_all_proxies } else { of_service };
        deciding.mutual_tls_mode == "permissive"
    }

    /// The service's own paths take the place of all the others.
    pub fn exposed_paths<'a>(of_service: &'a Self, of_all_proxies: &'a Self) -> &'a [ExposedPath] {
        if of_service.expose.paths.is_empty() { &of_all_proxies.expose.paths } else { &of_service.expose.paths }
    }

    /// The protocol that this entry sets, if it sets one.
    pub fn protocol(&self) -> Option<Protocol> {
        Protocol::parse(self.config["protocol"].as_str().unwrap_or(&self.protocol))
    }

    /// The limits on the app's answers. The service's own entry goes first.
    pub fn local_timeouts(of_service: &Self, of_all_proxies: &Self) -> Timeouts {
        let request = milliseconds(of_service.local_request_timeout_ms);
        Timeouts {
            request: request.or_else(|| of_all_proxies.duration_in_config("local_request_timeout_ms")),
            idle: of_all_proxies.duration_in_config("local_idle_timeout_ms"),
        }
    }

    /// The limit on a connection to the app. The service's own entry goes first.
    pub fn local_connect_timeout(of_service: &Self, of_all_proxies: &Self) -> Option<Duration> {
        let own = milliseconds(of_service.local_connect_timeout_ms);
        own.or_else(|| of_all_proxies.duration_in_config("local_connect_timeout_ms"))
    }

    fn duration_in_config(&self, key: &str) -> Option<Duration> {
        // Consul takes a number also when it is written as text.
        let value = &self.config[key];
        milliseconds(value.as_i64().or_else(|| value.as_str()?.parse().ok())?)
    }

    /// What a caller's own entry, and after it that of all proxies, say of its calls to `name`. An empty `peer` is none.
    pub fn upstream(of_caller: &Self, of_all_proxies: &Self, name: &str, peer: &str) -> UpstreamSettings {
        let mut settings = of_caller.upstream_config.of(name, peer);
        if settings.mesh_gateway.is_none() {
            settings.mesh_gateway = of_caller.mesh_gateway.mode().or(of_all_proxies.mesh_gateway.mode());
        }
        settings
    }

    pub fn guarding_extensions(&self) -> impl Iterator<Item = &Extension> {
        self.envoy_extensions.iter().filter(|extension| extension.is_a_guard())
    }
}

fn milliseconds(count: i64) -> Option<Duration> {
    (count > 0).then(|| Duration::from_millis(count.unsigned_abs()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::consul::upstream::GatewayMode;

    fn entry(fields: Value) -> Defaults {
        serde_json::from_value(fields).unwrap()
    }

    #[test]
    fn a_services_own_mode_goes_before_that_of_all_proxies() {
        let mode = |text: &str| entry(json!({"MutualTLSMode": text}));
        assert!(Defaults::are_permissive(&mode(""), &mode("permissive")));
        assert!(!Defaults::are_permissive(&mode("strict"), &mode("permissive")));
        assert!(!Defaults::are_permissive(&mode(""), &mode("")));
    }

    #[test]
    fn a_services_own_timeout_goes_before_that_of_all_proxies() {
        let of_all = entry(json!({"Config": {"local_request_timeout_ms": "2000", "local_idle_timeout_ms": 0}}));
        let request_timeout = |own: Value| Defaults::local_timeouts(&entry(own), &of_all).request;
        assert_eq!(request_timeout(json!({})), Some(Duration::from_secs(2)));
        assert_eq!(request_timeout(json!({"LocalRequestTimeoutMs": 1000})), Some(Duration::from_secs(1)));
        assert_eq!(Defaults::local_timeouts(&Defaults::default(), &of_all).idle, None);
        let own = entry(json!({"LocalConnectTimeoutMs": 9000}));
        assert_eq!(Defaults::local_connect_timeout(&own, &of_all), Some(Duration::from_secs(9)));
    }

    #[test]
    fn an_upstreams_override_goes_before_the_defaults_field_by_field() {
        let own = entry(json!({"UpstreamConfig": {
            "Defaults": {"Protocol": "http", "Limits": {"MaxConnections": 2, "MaxPendingRequests": null}},
            "Overrides": [{"Name": "db", "Peer": "partner", "Protocol": "grpc"}, {"Name": "db", "Protocol": "TCP"}],
        }}));
        let [api, db] = ["api", "db"].map(|name| Defaults::upstream(&own, &Defaults::default(), name, ""));
        assert_eq!(api.protocol, Some(Protocol::Http));
        assert_eq!((db.protocol, db.limits.max_connections), (Some(Protocol::Tcp), 2));
    }

    #[test]
    fn the_most_particular_of_a_callers_gateway_modes_holds() {
        let mode = |text: &str| json!({"Mode": text});
        let of_all = entry(json!({"MeshGateway": mode("local")}));
        let mode_to = |own: Value, name| Defaults::upstream(&entry(own), &of_all, name, "").mesh_gateway;
        assert_eq!(mode_to(json!({"MeshGateway": {}}), "api"), Some(GatewayMode::Local));

        let overrides = json!([{"Name": "db", "MeshGateway": mode("none")}]);
        let own = json!({"MeshGateway": mode("remote"), "UpstreamConfig": {"Overrides": overrides}});
        assert_eq!(mode_to(own.clone(), "api"), Some(GatewayMode::Remote));
        assert_eq!(mode_to(own, "db"), Some(GatewayMode::Direct));
    }

    #[test]
    fn a_required_extension_and_external_authorization_are_guards() {
        let guards =
            |extension: Value| entry(json!({"EnvoyExtensions": [extension]})).guarding_extensions().count() == 1;
        assert!(guards(json!({"Name": "builtin/lua", "Required": true})));
        assert!(guards(json!({"Name": "builtin/ext-authz"})));
        assert!(!guards(json!({"Name": "builtin/lua", "Required": false})));
    }
}
