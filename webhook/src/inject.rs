//! Works out the patch for one pod, or the findings for which it is refused.

mod containers;
mod dataplane;
mod pod_spec;

use moorline_model::{
    annotations::settings::{self, Rollout, Settings},
    cni_plugin,
    config::Config,
    consul::{catalog::ClusterId, expose::Expose},
    contract::{injected_pod, keys, probe::Probe, redirect::Span},
    finding::Finding,
    injection::{
        decision::{self, Decision, Skip},
        non_mesh::NonMeshFeatures,
        probes,
    },
    kubernetes::{Container, Meta, Pod},
};
use pod_spec::Variable;
use serde_json::{Value, json};

use crate::patch::{Additions, Patch};

const ANNOTATIONS: &str = "/metadata/annotations";
const LABELS: &str = "/metadata/labels";

pub struct Injector {
    pub config: Config,
    /// Unknown offline. The webhook adds it when the pod is created.
    pub cluster: Option<ClusterId>,
}

/// What the cluster has to say about a pod's injection.
#[derive(Clone, Copy)]
pub struct Surroundings<'a> {
    pub namespace: Option<&'a Meta>,
    /// Whether consul-k8s's CNI plugin is installed, be it wanted for our pods or not.
    pub has_cni_plugin: bool,
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    /// Empty for a pod that is left alone.
    Patch(Patch),
    Refused(Vec<Finding>),
}

/// What a pod's annotations, its namespace and the chart ask for.
struct Requested {
    is_meshed: bool,
    /// `None` unless the pod is yet to get its sidecar.
    settings: Option<Settings>,
    non_mesh: NonMeshFeatures,
}

impl Injector {
    /// `pod` is `raw` as the model reads it, in the namespace where it will be.
    pub fn inject(&self, raw: &Value, pod: &Pod, namespace: Option<&Meta>) -> Outcome {
        self.inject_among(raw, pod, Surroundings { namespace, has_cni_plugin: false })
    }

    pub fn inject_among(&self, raw: &Value, pod: &Pod, surroundings: Surroundings<'_>) -> Outcome {
        let Requested { is_meshed, mut settings, non_mesh } = match self.read_request(pod, surroundings.namespace) {
            Ok(requested) => requested,
            Err(problems) => return Outcome::Refused(problems),
        };
        let redirects_itself = match &settings {
            Some(settings) => settings.needs_net_admin(&self.config),
            None => is_meshed && cni_plugin::would_refuse(pod),
        };

        let mut patch = Additions::to(raw);
        keep_rollouts_in_step(&mut patch, pod, settings.as_ref(), &non_mesh);

        let mut added = Vec::new();
        if let Some(settings) = &mut settings {
            added = self.join_mesh(&mut patch, raw, pod, settings);
        }
        let waits_already = pod.spec.init_containers.iter().any(|old| old.name == injected_pod::WAIT_CONTAINER);
        if let Some(dependencies) = &non_mesh.dependencies
            && !waits_already
        {
            added.push(containers::wait(&self.config, dependencies, is_meshed));
        }
        self.add_containers(&mut patch, pod, added);

        let has_our_containers = is_meshed || non_mesh.dependencies.is_some();
        if has_our_containers && let Some(cluster) = &self.cluster {
            patch.set(ANNOTATIONS, keys::CLUSTER, cluster.to_string());
        }
        if redirects_itself && surroundings.has_cni_plugin {
            for (key, value) in cni_plugin::HANDS_OFF {
                patch.set(ANNOTATIONS, key, value);
            }
        }
        if is_meshed {
            patch.set(ANNOTATIONS, keys::K8S_VERSION, injected_pod::CONSUL_K8S_VERSION);
        }
        Outcome::Patch(patch.finish())
    }

    /// The error has every annotation that cannot work, so that the pod's author can mend them all at once.
    fn read_request(&self, pod: &Pod, namespace: Option<&Meta>) -> Result<Requested, Vec<Finding>> {
        let decision = decision::decide(pod, namespace, &self.config);
        let is_meshed = !matches!(decision, Decision::Skip(_));
        let needs_a_sidecar = matches!(decision, Decision::Inject | Decision::Refuse(_));
        let non_mesh = match decision {
            Decision::Skip(Skip::Marked | Skip::Infrastructure) => NonMeshFeatures::default(),
            _ => NonMeshFeatures::read(pod, namespace, &self.config),
        };

        let mut problems = Vec::new();
        if let Decision::Refuse(finding) = decision {
            problems.push(finding);
        }
        let mut settings = None;
        if needs_a_sidecar {
            let (read, bad_annotations) = settings::read(pod, namespace, &self.config);
            settings = Some(read);
            problems.extend(bad_annotations);
        }
        non_mesh.add_problems_to(&mut problems);

        if problems.is_empty() { Ok(Requested { is_meshed, settings, non_mesh }) } else { Err(problems) }
    }

    /// Gives the containers to add.
    fn join_mesh<'a>(
        &'a self,
        patch: &mut Additions<'_>,
        raw: &Value,
        pod: &Pod,
        settings: &'a mut Settings,
    ) -> Vec<pod_spec::Container<'a>> {
        add_marks(patch, pod, settings);
        add_upstream_variables(patch, pod, settings);
        let probes = self.add_redirection(patch, raw, pod, settings);
        add_volumes(patch, pod, settings);
        let sidecars = match &settings.dataplane {
            Some(envoy) => dataplane::sidecars(&self.config, settings, envoy),
            None => vec![containers::sidecar(&self.config, settings, &probes)],
        };
        let mut added = vec![containers::init(&self.config, settings)];
        if let Some(redirect) = &settings.redirect
            && self.config.connect_inject.cni.enabled
        {
            added.push(containers::redirect_check(&self.config, redirect));
        }
        added.extend(sidecars);
        added
    }

    /// Moves the probes, and completes the excluded inbound ports of `settings` with the sidecar's own.
    fn add_redirection(
        &self,
        patch: &mut Additions<'_>,
        raw: &Value,
        pod: &Pod,
        settings: &mut Settings,
    ) -> Vec<Probe> {
        let open = settings.open_ports();
        // Callers trust both marks, so neither may be left as the pod's author wrote it.
        if !open.is_empty() || pod.metadata.annotation(keys::OPEN_PORTS).is_some() {
            patch.set(ANNOTATIONS, keys::OPEN_PORTS, open.iter().map(Span::to_string).collect::<Vec<_>>().join(","));
        }
        let Some(redirect) = &mut settings.redirect else {
            if pod.metadata.annotation(keys::REDIRECT_STATUS).is_some() {
                patch.set(ANNOTATIONS, keys::REDIRECT_STATUS, "");
            }
            return Vec::new();
        };
        let mut probes = Vec::new();
        for rewrite in
            probes::rewrites(pod, raw, settings.dataplane.is_some()).into_iter().filter(|_| settings.rewrites_probes)
        {
            patch.set(&rewrite.container, rewrite.field, rewrite.replacement);
            probes.push(rewrite.probe);
        }
        if settings.dataplane.is_some() {
            patch.set(ANNOTATIONS, keys::EXPOSED_PATHS, json!(Expose::of_probes(&probes)).to_string());
        }
        if let Some(dns) = self.config.dns.of_cluster.as_ref().filter(|_| redirect.dns_on_loopback) {
            patch.set("/spec", "dnsPolicy", "None");
            patch.set("/spec", "dnsConfig", dns.behind_dataplane(&pod.metadata.namespace));
        }
        let ready =
            settings.dataplane.iter().filter(|envoy| envoy.uses_health_check).map(|_| injected_pod::ENVOY_READY_PORT);
        let own = settings
            .scrape
            .iter()
            .map(|scrape| scrape.own.port)
            .chain(ready)
            .chain(probes.iter().map(|probe| probe.listener));
        redirect.inbound_ports.splice(..0, own.map(Span::from));
        patch.set(ANNOTATIONS, keys::REDIRECT_STATUS, "enabled");
        let cni = &self.config.connect_inject.cni;
        if cni.enabled {
            patch.set(ANNOTATIONS, keys::REDIRECT_CONFIG, redirect.for_cni_plugin().to_string());
            patch.set(ANNOTATIONS, keys::DUAL_STACK, cni.dual_stack.to_string());
        } else if pod.metadata.annotation(keys::REDIRECT_CONFIG).is_some() {
            patch.set(ANNOTATIONS, keys::REDIRECT_CONFIG, "");
        }
        probes
    }

    /// After those of ours that the pod has, and before its own, with the volumes that they mount.
    fn add_containers(&self, patch: &mut Additions<'_>, pod: &Pod, added: Vec<pod_spec::Container<'_>>) {
        let mounts = || added.iter().flat_map(|container| &container.volume_mounts);
        for (name, _) in containers::volumes(&self.config) {
            if mounts().any(|mount| mount.is_of(name)) && pod.spec.volumes.iter().all(|old| old.name != name) {
                patch.push("/spec/volumes", containers::volume(name, &self.config));
            }
        }
        let first = pod.spec.init_containers.iter().rposition(Container::is_ours).map_or(0, |last| last + 1);
        for (index, container) in (first..).zip(added) {
            patch.insert("/spec/initContainers", index, container);
        }
    }
}

/// A readiness gate holds a rollout until Consul lists the new pod, and a delay keeps the old one serving meanwhile.
fn keep_rollouts_in_step(patch: &mut Additions<'_>, pod: &Pod, mesh: Option<&Settings>, non_mesh: &NonMeshFeatures) {
    if let Some(catalog_only) = &non_mesh.catalog_only {
        add_shutdown_delay(patch, pod, catalog_only.rollout, true);
    } else if let Some(settings) = mesh {
        add_shutdown_delay(patch, pod, settings.rollout, !settings.ports.is_empty());
    }

    let mut add_gate = |gate: &str, rollout: Rollout| {
        if rollout.readiness_gate && !pod.has_gate(gate) {
            patch.push("/spec/readinessGates", json!({"conditionType": gate}));
        }
    };
    if let Some(settings) = mesh {
        add_gate(keys::REGISTERED, settings.rollout);
    }
    if let Some(catalog_only) = &non_mesh.catalog_only {
        add_gate(keys::katalog::GATE, catalog_only.rollout);
    }
}

/// Nothing else in Kubernetes delays an app's SIGTERM until its callers have seen it turn critical.
fn add_shutdown_delay(patch: &mut Additions<'_>, pod: &Pod, rollout: Rollout, has_port: bool) {
    // The delay comes out of the grace period, and the app keeps at least half of that.
    let grace = patch.get("/spec/terminationGracePeriodSeconds").and_then(Value::as_u64).unwrap_or(30);
    let seconds = u64::from(rollout.shutdown_delay_seconds).min(grace / 2);
    let containers = &pod.spec.containers;
    let any_may_serve = has_port && containers.iter().all(|container| container.ports.is_empty());
    for (index, container) in containers.iter().enumerate() {
        let hooks = format!("/spec/containers/{index}/lifecycle");
        if seconds > 0
            && (any_may_serve || !container.ports.is_empty())
            && patch.get(&format!("{hooks}/preStop")).is_none()
        {
            patch.set(&hooks, "preStop", json!({"sleep": {"seconds": seconds}}));
        }
    }
}

fn add_volumes(patch: &mut Additions<'_>, pod: &Pod, settings: &Settings) {
    settings.volumes.volumes.iter().for_each(|volume| patch.push("/spec/volumes", volume));
    for (index, _) in
        pod.spec.containers.iter().enumerate().filter(|(_, one)| settings.volumes.shared_with.contains(&one.name))
    {
        let mount = json!({"name": injected_pod::DATA_VOLUME, "mountPath": injected_pod::DATA_DIRECTORY});
        patch.push(&format!("/spec/containers/{index}/volumeMounts"), mount);
    }
}

fn add_marks(patch: &mut Additions<'_>, pod: &Pod, settings: &Settings) {
    if let Some(scrape) = &settings.scrape {
        patch.set(ANNOTATIONS, "prometheus.io/scrape", "true");
        patch.set(ANNOTATIONS, "prometheus.io/port", scrape.own.port.to_string());
        patch.set(ANNOTATIONS, "prometheus.io/path", scrape.own.path.as_str());
    }
    patch.set(ANNOTATIONS, keys::STATUS, injected_pod::INJECTED);
    patch.set(LABELS, keys::STATUS, injected_pod::INJECTED);
    patch.set(LABELS, keys::MANAGED_BY, "moorline");
    if let Some(ports) =
        settings::default_port_annotation(pod).filter(|_| pod.metadata.annotation(keys::PORT).is_none())
    {
        patch.set(ANNOTATIONS, keys::PORT, ports);
    }
}

/// A variable that the user has set stays the user's.
fn add_upstream_variables(patch: &mut Additions<'_>, pod: &Pod, settings: &Settings) {
    let mut variables: Vec<(String, String)> = Vec::new();
    for (name, value) in settings.upstreams.iter().flat_map(|declared| declared.variables()) {
        // Of two upstreams with one target, the later wins, as it does under consul-k8s.
        variables.retain(|(earlier, _)| *earlier != name);
        variables.push((name, value));
    }
    for (list, containers) in [("containers", &pod.spec.containers), ("initContainers", &pod.spec.init_containers)] {
        for index in 0..containers.len() {
            let env = format!("/spec/{list}/{index}/env");
            let present = patch.get(&env).and_then(Value::as_array).map(Vec::as_slice).unwrap_or_default();
            for (name, value) in variables.iter().filter(|(name, _)| present.iter().all(|old| old["name"] != **name)) {
                patch.push(&env, Variable::text(name, value));
            }
        }
    }
}
