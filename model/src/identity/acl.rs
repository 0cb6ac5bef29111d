//! The ACL objects that Moorline asks Consul for.

use crate::{
    config::Config,
    consul::servers::{Feature, Servers},
    contract::service_name::{ADDRESS_INDEX_SERVICE, BLOCKED_SERVICE, PROXY_SUFFIX, ServiceName},
};

/// `acl-setup` changes only the objects that have this description.
pub const DESCRIPTION: &str = "Managed by Moorline";

/// `acl` is for removing the tokens of pods that are gone. `peering` and reading `mesh` are for telling sidecars of cluster
/// peers.
pub fn controller_policy(config: &Config, servers: &Servers) -> String {
    let writes_entries = config.custom_resources.enabled;
    let intentions = if writes_entries { " intentions = \"write\"" } else { "" };
    let mesh = if config.consul.acls.mesh_write || writes_entries { "write" } else { "read" };
    let mut policy = format!(
        r#"node_prefix "" {{ policy = "write" }}
service_prefix "" {{ policy = "write"{intentions} }}
acl = "write"
peering = "read"
mesh = "{mesh}"
"#
    );
    if writes_entries && !servers.have(Feature::MeshRule) {
        policy += "operator = \"write\"\n";
    }
    policy
}

/// The policy of a controller that logs in under `account`. That also makes it the service of that name, whose rules may
/// only read intentions. Consul lets a token write those toward `*` only if every one of its rules may write them.
pub fn login_policy(config: &Config, servers: &Servers, account: &str) -> Result<String, String> {
    let mut policy = controller_policy(config, servers);
    if config.custom_resources.enabled {
        for service in [account.to_owned(), format!("{account}{PROXY_SUFFIX}")] {
            policy += &format!("service {} {{ policy = \"write\" intentions = \"write\" }}\n", literal(&service)?);
        }
    }
    Ok(policy)
}

#[derive(Debug, PartialEq)]
pub struct BindingRule {
    pub kind: &'static str,
    pub name: String,
    pub selector: String,
}

/// The name of the controller's role, and of its policy too.
pub fn controller_role(auth_method: &str) -> String {
    format!("{auth_method}-controller")
}

/// One rule for the controller, and one that makes each other account the service of its name. A pod can log in
/// without us, so a name's tie to namespaces is enforced here as well as by the controller.
pub fn binding_rules(config: &Config, namespace: &str, account: &str) -> Result<[BindingRule; 2], String> {
    // An annotation on the account can replace its name, and Consul lowers the case only after this selector.
    let mut conditions = vec![r#"serviceaccount.name matches "^[a-z0-9_-]+$""#.to_owned()];
    for reserved in ["default", "consul", BLOCKED_SERVICE] {
        conditions.push(format!("serviceaccount.name != {}", literal(reserved)?));
    }
    // Such an account could rewrite another service's proxy, or the address index.
    for part in [PROXY_SUFFIX, ADDRESS_INDEX_SERVICE] {
        conditions.push(format!("\"{part}\" not in serviceaccount.name"));
    }
    for (name, namespaces) in &config.consul.service_namespaces {
        let mut either = vec![format!("serviceaccount.name != {}", literal(name)?)];
        for namespace in namespaces {
            either.push(format!("serviceaccount.namespace == {}", literal(namespace)?));
        }
        conditions.push(format!("({})", either.join(" or ")));
    }
    let controller =
        format!("serviceaccount.namespace == {} and serviceaccount.name == {}", literal(namespace)?, literal(account)?);
    Ok([
        BindingRule { kind: "role", name: controller_role(&config.consul.acls.auth_method), selector: controller },
        BindingRule { kind: "service", name: "${serviceaccount.name}".into(), selector: conditions.join(" and ") },
    ])
}

/// A name as a string in a selector. Only the letters of a service's name are taken, so none needs an escape.
fn literal(text: &str) -> Result<String, String> {
    let name = ServiceName::try_from(text.to_ascii_lowercase())?;
    Ok(format!("\"{name}\""))
}

/// Why another datacenter may seem to have no instances. Consul forwards a request there without its local token.
pub fn anonymous_policy_hint(datacenter: &str) -> String {
    format!(
        "{datacenter} answers this pod as the anonymous token, whose policy there needs \
         node_prefix \"\" {{ policy = \"read\" }} and service_prefix \"\" {{ policy = \"read\" }}"
    )
}
