//! Keeps the Secret, the `caBundle`s and the serving certificate in step. Every replica does, and optimistic
//! locking picks the winner of each write.

use std::{fmt::Debug, sync::Arc, time::Duration};

use anyhow::Context;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use k8s_openapi::{
    ByteString,
    api::{
        admissionregistration::v1::{
            MutatingWebhookConfiguration, ValidatingWebhookConfiguration, WebhookClientConfig,
        },
        core::v1::Secret,
    },
    serde::de::DeserializeOwned,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams, PostParams},
    runtime::watcher,
};
use moorline_process::{Backoff, calls};
use serde_json::json;
use time::OffsetDateTime;
use tokio::time::Instant;

use crate::{
    owner,
    provided::Provided,
    rotation::{Authorities, Situation},
    serving::Serving,
};

/// This annotation on the Secret, with any value, starts a rotation.
const ROTATE: &str = "moorline.dev/rotate";
/// Watches report every change, so this is only for the steps that time alone brings.
const RECHECK: Duration = Duration::from_secs(60);
/// A rotation's next step is due seconds after a new bundle has been published.
const RECHECK_WHILE_NEW: Duration = Duration::from_secs(2);

pub struct Names {
    pub namespace: String,
    pub secret: String,
    /// Whether someone else keeps the serving certificate in that Secret. Otherwise it holds our CA.
    pub is_provided: bool,
    /// The name of both webhook configurations.
    pub configuration: String,
    pub hosts: Vec<String>,
}

pub struct Keeper {
    client: Client,
    names: Names,
    serving: Arc<Serving>,
    /// The last CAs read, which outlive a deleted Secret or an absent API server.
    known: Option<Authorities>,
    published: Option<Published>,
    has_warned_of_owner: bool,
}

/// The `caBundle` that every webhook has.
struct Published {
    bundle: String,
    since: Instant,
}

impl Keeper {
    pub fn new(client: Client, names: Names, serving: Arc<Serving>) -> Self {
        Self { client, names, serving, known: None, published: None, has_warned_of_owner: false }
    }

    pub async fn run(mut self) {
        let mut changes = stream::select_all([
            changes_of(self.secrets(), &self.names.secret),
            changes_of(Api::<MutatingWebhookConfiguration>::all(self.client.clone()), &self.names.configuration),
            changes_of(Api::<ValidatingWebhookConfiguration>::all(self.client.clone()), &self.names.configuration),
        ]);
        let mut outage: Option<Backoff> = None;
        loop {
            let pause = match self.reconcile().await {
                Ok(()) => {
                    outage = None;
                    self.set_owner().await;
                    if !self.names.is_provided && self.published_for() < RECHECK { RECHECK_WHILE_NEW } else { RECHECK }
                }
                Err(error) => {
                    let lost_a_race =
                        matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 409);
                    if outage.is_none() && !lost_a_race {
                        tracing::warn!(error = format!("{error:#}"), "cannot keep the webhook's certificate; retrying");
                    }
                    if self.serving.expires().is_some() {
                        self.renew();
                    }
                    outage.get_or_insert_default().delay()
                }
            };
            let _ = tokio::time::timeout(pause, changes.next()).await;
        }
    }

    /// The webhook works without an owner, so a refusal is no reason to hurry or to fill the log.
    async fn set_owner(&mut self) {
        let outcome = owner::set(&self.client, &self.names.configuration, &self.names.namespace).await;
        if let Err(error) = &outcome
            && !self.has_warned_of_owner
        {
            tracing::warn!(error = format!("{error:#}"), "cannot tie the webhook configurations to their namespace");
        }
        self.has_warned_of_owner = outcome.is_err();
    }

    fn secrets(&self) -> Api<Secret> {
        Api::namespaced(self.client.clone(), &self.names.namespace)
    }

    fn published_for(&self) -> Duration {
        self.published.as_ref().map(|published| published.since.elapsed()).unwrap_or_default()
    }

    fn renew(&self) {
        let Some(known) = &self.known else { return };
        if let Err(error) = self.serving.renew(&known.signing, &self.names.hosts, OffsetDateTime::now_utc()) {
            tracing::error!(%error, "cannot sign a serving certificate");
        }
    }

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let secret = || format!("Secret {}", self.names.secret);
        if self.names.is_provided {
            let provided = self.read_provided().await.with_context(secret)?;
            // Without a CA there, caBundle is someone else's to keep.
            if let Some(bundle) = &provided.bundle {
                self.publish_to_both(bundle).await?;
            }
            self.serving.adopt(provided);
            return Ok(());
        }
        let authorities = self.settle_secret().await.with_context(secret)?;
        let bundle = authorities.bundle();
        self.known = Some(authorities);
        // Taking it out leaves nothing published if the call below fails.
        let before = self.published.take();
        let has_changed = self.publish_to_both(&bundle).await?;
        self.published = match before {
            Some(before) if before.bundle == bundle && !has_changed => Some(before),
            _ => Some(Published { bundle, since: Instant::now() }),
        };
        self.renew();
        Ok(())
    }

    async fn read_provided(&self) -> anyhow::Result<Provided> {
        let secret =
            calls::kubernetes(self.secrets().get_opt(&self.names.secret)).await?.context("it does not exist")?;
        Provided::read(&secret.data.unwrap_or_default(), &self.names.hosts)
    }

    /// Says whether anything had to change.
    async fn publish_to_both(&self, bundle: &str) -> anyhow::Result<bool> {
        let mutating = self.publish(bundle, |configuration: &MutatingWebhookConfiguration| {
            configuration.webhooks.iter().flatten().map(|hook| (&hook.name, &hook.client_config)).collect()
        });
        let validating = self.publish(bundle, |configuration: &ValidatingWebhookConfiguration| {
            configuration.webhooks.iter().flatten().map(|hook| (&hook.name, &hook.client_config)).collect()
        });
        let (mutating, validating) = tokio::try_join!(mutating, validating).context("publishing caBundle")?;
        Ok(mutating || validating)
    }

    /// Reads the CAs from the Secret, and stores the next step of a rotation if one is due.
    async fn settle_secret(&self) -> anyhow::Result<Authorities> {
        let secrets = self.secrets();
        let now = OffsetDateTime::now_utc();
        let stored = calls::kubernetes(secrets.get_opt(&self.names.secret)).await?;
        let is_stored = stored.is_some();
        let mut secret = stored.unwrap_or_default();
        let rotation_asked = secret.annotations_mut().remove(ROTATE).is_some();
        let wanted = match secret.data.as_ref().and_then(Authorities::from_data) {
            Some(current) => {
                let is_published =
                    self.published.as_ref().is_some_and(|published| published.bundle == current.bundle());
                let published_for = if is_published { self.published_for().try_into()? } else { time::Duration::ZERO };
                match current.advance(Situation { now, published_for, rotation_asked })? {
                    Some(next) => next,
                    None => return Ok(current),
                }
            }
            // A Secret that was deleted or damaged gets back the CAs that the API server still trusts.
            None => match &self.known {
                Some(known) => known.clone(),
                None => Authorities::first(now)?,
            },
        };
        secret.metadata.name = Some(self.names.secret.clone());
        secret.data = Some(wanted.to_data());
        if is_stored {
            calls::kubernetes(secrets.replace(&self.names.secret, &PostParams::default(), &secret)).await?;
        } else {
            calls::kubernetes(secrets.create(&PostParams::default(), &secret)).await?;
        }
        tracing::info!(secret = self.names.secret, expires = %wanted.signing.expires, "stored the webhook's CA");
        Ok(wanted)
    }

    async fn publish<K>(
        &self,
        bundle: &str,
        hooks: fn(&K) -> Vec<(&String, &WebhookClientConfig)>,
    ) -> anyhow::Result<bool>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        let api = Api::<K>::all(self.client.clone());
        let name = &self.names.configuration;
        let Some(configuration) = calls::kubernetes(api.get_opt(name)).await? else { return Ok(false) };
        let bundle = ByteString(bundle.as_bytes().to_vec());
        let mut stale = Vec::new();
        for (hook, client_config) in hooks(&configuration) {
            if client_config.ca_bundle.as_ref() != Some(&bundle) {
                stale.push(json!({"name": hook, "clientConfig": {"caBundle": bundle}}));
            }
        }
        if stale.is_empty() {
            return Ok(false);
        }
        let patch = json!({"metadata": {"resourceVersion": configuration.resource_version()}, "webhooks": stale});
        calls::kubernetes(api.patch(name, &PatchParams::default(), &Patch::Strategic(patch))).await?;
        tracing::info!(kind = %K::kind(&()), name, "published caBundle");
        Ok(true)
    }
}

fn changes_of<K>(api: Api<K>, name: &str) -> BoxStream<'static, ()>
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let events = watcher(api, watcher::Config::default().fields(&format!("metadata.name={name}")));
    let pause_after_error = async |event: watcher::Result<watcher::Event<K>>| {
        // The watcher would try again at once. A second spares the API server, and still repairs `caBundle` soon.
        if event.is_err() {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    events.then(pause_after_error).boxed()
}
