//! `moorline acl-setup` creates all that Consul needs before pods can log in. It is safe to repeat.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, ensure};
use moorline_consul::{Client, Error, Request, catalog::list};
use moorline_model::{config::Config, identity::acl};
use moorline_server::installation;
use serde_json::{Value, json};

use crate::values;

/// Consul may be starting along with us, and its servers can take a minute or two to elect a leader.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
#[command(
    after_help = "Needs a Consul token with acl = \"write\", in CONSUL_HTTP_TOKEN or the file CONSUL_HTTP_TOKEN_FILE."
)]
pub struct Args {
    /// The chart's values
    #[arg(long, value_name = "FILE")]
    values: Vec<PathBuf>,
    /// The controller's ServiceAccount
    #[arg(long, default_value = "moorline")]
    name: String,
    /// Its namespace
    #[arg(long, env = "POD_NAMESPACE")]
    namespace: String,
    /// The API server's URL, as Consul's servers reach it
    #[arg(long, value_name = "URL")]
    kubernetes_host: String,
    /// A folder with the files `token` and `ca.crt` of the account with which Consul reviews tokens
    #[arg(long, value_name = "DIR")]
    reviewer: PathBuf,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut config = values::load(&args.values)?;
    moorline_process::start_logging(&config.log_level, config.log_json)?;
    let consul = Client::new(installation::consul_settings(&mut config)?)?;
    let read = |name| {
        std::fs::read_to_string(args.reviewer.join(name))
            .with_context(|| format!("cannot read {name} in {}", args.reviewer.display()))
    };
    let reviewer =
        json!({"Host": args.kubernetes_host, "CACert": read("ca.crt")?, "ServiceAccountJWT": read("token")?.trim()});
    let mut retry = consul.retry();
    let started = std::time::Instant::now();
    loop {
        let Err(error) = set_up(&consul, &config, &args, &reviewer).await else { return Ok(()) };
        match error.downcast_ref::<Error>() {
            Some(cause) if cause.is_transient() && started.elapsed() < PATIENCE => {
                tracing::warn!(%error, "retrying");
                retry.after(cause).await;
            }
            _ => return Err(error),
        }
    }
}

async fn set_up(consul: &Client, config: &Config, args: &Args, reviewer: &Value) -> anyhow::Result<()> {
    let method = &config.consul.acls.auth_method;
    let role = acl::controller_role(method);
    let rules = acl::binding_rules(config, &args.namespace, &args.name).map_err(anyhow::Error::msg)?;

    // Nothing is written until all that would be replaced is known to be ours.
    let old_method = find_named(consul, "acl/auth-methods", method).await?;
    if !old_method.is_null() {
        check_auth_method(consul, method, &args.kubernetes_host, reviewer).await?;
    }
    let old_policy = find_named(consul, "acl/policies", &role).await?;
    let old_role = find_named(consul, "acl/roles", &role).await?;
    for (what, old) in [("policy", &old_policy), ("role", &old_role)] {
        ensure!(
            old.is_null() || old["Description"] == acl::DESCRIPTION,
            "the {what} {role:?} is someone else's; rename it, or choose another name with consul.acls.authMethod"
        );
    }

    let body = json!({"Name": method, "Type": "kubernetes", "Description": acl::DESCRIPTION, "Config": reviewer});
    put(consul, "acl/auth-method", old_method["Name"].as_str(), &body).await?;

    let policy_rules = acl::login_policy(config, &*consul.servers().await?, &args.name).map_err(anyhow::Error::msg)?;
    let body = json!({"Name": role, "Description": acl::DESCRIPTION, "Rules": policy_rules});
    let policy = put(consul, "acl/policy", old_policy["ID"].as_str(), &body).await?;

    let body = json!({"Name": role, "Description": acl::DESCRIPTION, "Policies": [{"ID": policy["ID"]}]});
    put(consul, "acl/role", old_role["ID"].as_str(), &body).await?;

    put_binding_rules(consul, method, &rules).await?;
    tracing::info!(auth_method = method, role, "Consul is set up for logins");
    Ok(())
}

/// Fails unless `acl-setup` has made the existing auth method, and for this very cluster.
async fn check_auth_method(
    consul: &Client,
    method: &str,
    kubernetes_host: &str,
    reviewer: &Value,
) -> anyhow::Result<()> {
    let old: Value = consul.send(&Request::get("acl/auth-method").segment(method)).await?.json()?;
    let has_same_ca = old["Config"]["CACert"] == reviewer["CACert"];
    // Every cluster calls itself kubernetes.default.svc, so that host proves nothing.
    let has_same_host = old["Config"]["Host"] == reviewer["Host"] && !kubernetes_host.contains(".svc");
    ensure!(
        old["Description"] == acl::DESCRIPTION && (has_same_ca || has_same_host),
        "the auth method {method:?} belongs to another cluster or tool; choose another name with \
         consul.acls.authMethod"
    );
    Ok(())
}

async fn put_binding_rules(consul: &Client, method: &str, rules: &[acl::BindingRule]) -> Result<(), Error> {
    let request = Request::get("acl/binding-rules").query("authmethod", method);
    let old_rules: Vec<Value> = list(&consul.send(&request).await?)?;
    for rule in rules {
        let old = old_rules.iter().find(|old| old["Description"] == acl::DESCRIPTION && old["BindType"] == rule.kind);
        let body = json!({
            "AuthMethod": method,
            "Description": acl::DESCRIPTION,
            "BindType": rule.kind,
            "BindName": rule.name,
            "Selector": rule.selector,
        });
        put(consul, "acl/binding-rule", old.and_then(|old| old["ID"].as_str()), &body).await?;
    }
    Ok(())
}

/// The object of that name in the list at `path`, or null.
async fn find_named(consul: &Client, path: &'static str, name: &str) -> Result<Value, Error> {
    let all: Vec<Value> = list(&consul.send(&Request::get(path)).await?)?;
    Ok(all.into_iter().find(|object| object["Name"] == name).unwrap_or_default())
}

/// Replaces the object with that `id`, or creates one where there is no id.
async fn put(consul: &Client, path: &'static str, id: Option<&str>, body: &Value) -> Result<Value, Error> {
    let mut request = Request::put(path, body);
    if let Some(id) = id {
        request = request.segment(id);
    }
    consul.send(&request).await?.json()
}
