//! `moorline acl-setup`: all that Consul needs before pods can log in. Safe to repeat.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, ensure};
use moorline_consul::{Client, Error, Request, catalog::list};
use moorline_model::{config::Config, identity::acl};
use moorline_server::installation;
use serde_json::{Value, json};

use crate::values;

/// Consul may be starting along with us.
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
    let (mut retry, started) = (consul.retry(), std::time::Instant::now());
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
    let rules = acl::binding_rules(config, &args.namespace, &args.name).map_err(anyhow::Error::msg)?;
    let all = async |request: Request| list::<Value>(&consul.send(&request).await?);
    let put = async |path, id: Option<&str>, body: Value| {
        let request = id.into_iter().fold(Request::put(path, &body), Request::segment);
        consul.send(&request).await?.json::<Value>()
    };
    let named = |all: Vec<Value>, name: &str| all.into_iter().find(|one| one["Name"] == name).unwrap_or_default();

    let old = named(all(Request::get("acl/auth-methods")).await?, method);
    if !old.is_null() {
        let old: Value = consul.send(&Request::get("acl/auth-method").segment(method)).await?.json()?;
        let is_same = |key: &str| old["Config"][key] == reviewer[key];
        // Every cluster calls itself kubernetes.default.svc.
        let is_same_cluster = is_same("CACert") || is_same("Host") && !args.kubernetes_host.contains(".svc");
        ensure!(
            old["Description"] == acl::DESCRIPTION && is_same_cluster,
            "the auth method {method:?} belongs to another cluster or tool; choose another name with \
             consul.acls.authMethod"
        );
    }
    let name = acl::controller_role(method);
    let old_policy = named(all(Request::get("acl/policies")).await?, &name);
    let old_role = named(all(Request::get("acl/roles")).await?, &name);
    for (what, old) in [("policy", &old_policy), ("role", &old_role)] {
        ensure!(
            old.is_null() || old["Description"] == acl::DESCRIPTION,
            "the {what} {name:?} is someone else's; rename it, or choose another name with consul.acls.authMethod"
        );
    }

    let body = json!({"Name": method, "Type": "kubernetes", "Description": acl::DESCRIPTION, "Config": reviewer});
    put("acl/auth-method", old["Name"].as_str(), body).await?;

    let policy_rules = acl::controller_policy(&config.consul.acls);
    let body = json!({"Name": name, "Description": acl::DESCRIPTION, "Rules": policy_rules});
    let policy = put("acl/policy", old_policy["ID"].as_str(), body).await?;
    put(
        "acl/role",
        old_role["ID"].as_str(),
        json!({"Name": name, "Description": acl::DESCRIPTION, "Policies": [{"ID": policy["ID"]}]}),
    )
    .await?;

    let old_rules = all(Request::get("acl/binding-rules").query("authmethod", method)).await?;
    for acl::BindingRule { kind, name, selector } in rules {
        let old = old_rules.iter().find(|old| old["Description"] == acl::DESCRIPTION && old["BindType"] == kind);
        let body = json!({"AuthMethod": method, "Description": acl::DESCRIPTION, "BindType": kind, "BindName": name,
            "Selector": selector});
        put("acl/binding-rule", old.and_then(|old| old["ID"].as_str()), body).await?;
    }
    tracing::info!(auth_method = method, role = name, "Consul is set up for logins");
    Ok(())
}
