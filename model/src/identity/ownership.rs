//! Which namespaces and accounts may hold a name in Consul.

use crate::{
    config::Consul,
    finding::{Code, Finding},
    text::quoting::quoted,
};

/// Whether the chart lets `namespace` hold `name`.
pub(crate) fn check_namespace_may_hold(name: &str, namespace: &str, consul: &Consul) -> Result<(), Finding> {
    let Some(owners) = consul.owners_of(name) else { return Ok(()) };
    if owners.iter().any(|owner| owner == namespace) {
        return Ok(());
    }
    let message =
        format!("the Consul name {} is tied to [{}], and this is {namespace}", quoted(name), owners.join(", "));
    let fix = format!("choose another name, or add {namespace} to the chart value consul.serviceNamespaces.{name}");
    Err(Finding::new(Code::NameNotAllowed, message, fix))
}

/// Checks a name that the annotation `key` asks for outside the mesh, where only the controller's token would vouch for
/// it. `account` is the pod's, where a pod asks.
pub(crate) fn check_request(
    name: &str,
    key: &str,
    namespace: &str,
    account: Option<&str>,
    consul: &Consul,
) -> Result<(), Finding> {
    check_namespace_may_hold(name, namespace, consul)?;
    let is_own = account == Some(name) && name != "default";
    if !consul.acls.enabled || consul.acls.allow_any_name || is_own || consul.owners_of(name).is_some() {
        return Ok(());
    }
    let message = format!("{key} asks for {}, which under Consul ACLs needs the operator's permission", quoted(name));
    let mut fix = format!(
        "set the chart value consul.serviceNamespaces.{name}={{{namespace}}}, or consul.acls.allowAnyName=true"
    );
    if account.is_some() {
        fix += &format!(",\nor run the pod under an account of that name:\n  serviceAccountName: {name}");
    }
    Err(Finding::new(Code::NameNotAllowed, message, fix))
}
