//! Works out the patch for one pod, or the findings for which it is refused.

mod containers;
mod dataplane;
mod pod_spec;
mod redirection;
mod rollout;

use json_patch::Patch;
use moorline_model::{
    annotations::{
        consul_cni, openshift,
        settings::{self, Settings},
    },
    config::Config,
    consul::catalog::ClusterId,
    contract::{injected_pod, keys},
    finding::Finding,
    injection::{
        decision::{self, Decision, Skip},
        non_mesh::NonMeshFeatures,
    },
    kubernetes::{Container, LimitRange, Meta, Pod},
};
use pod_spec::Variable;
use serde_json::{Value, json};

use crate::patch::PatchBuilder;

pub struct Injector {
    pub config: Config,
    /// `moorline inject` does not know the cluster. The webhook adds its id later, when the pod is created.
    pub cluster: Option<ClusterId>,
}

/// What the cluster has to say about a pod's injection.
#[derive(Clone, Copy, Default)]
pub struct ClusterFacts<'a> {
    pub namespace: Option<&'a Meta>,
    pub limit_ranges: &'a [LimitRange],
    /// Whether consul-k8s's CNI plugin is installed, be it wanted for our pods or not.
    pub has_cni_plugin: bool,
    /// Where sidecars ask for their discovery stream.
    pub stream_addresses: &'a [String],
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    /// The patch is empty for a pod that is left alone.
    Patch(Patch),
    Refused(Vec<Finding>),
}

/// What a pod's annotations, its namespace and the chart ask for.
struct Requested {
    is_meshed: bool,
    /// These are read only for a pod that is yet to get its sidecar.
    settings: Option<Settings>,
    non_mesh: NonMeshFeatures,
}

impl Injector {
    /// `pod` is `raw` as the model reads it, in the namespace where it will be.
    pub fn inject(&self, raw: &Value, pod: &Pod, namespace: Option<&Meta>) -> Outcome {
        self.inject_among(raw, pod, ClusterFacts { namespace, ..ClusterFacts::default() })
    }

    pub fn inject_among(&self, raw: &Value, pod: &Pod, cluster_facts: ClusterFacts<'_>) -> Outcome {
        let Requested { is_meshed, mut settings, non_mesh } = match self.read_request(pod, cluster_facts.namespace) {
            Ok(requested) => requested,
            Err(findings) => return Outcome::Refused(findings),
        };
        let has_rules_of_ours = match &settings {
            Some(settings) => settings.redirect.is_some() && !self.config.connect_inject.cni.is_consul_k8s(),
            None => is_meshed && consul_cni::would_refuse(pod),
        };

        let mut patch = PatchBuilder::new(raw);
        rollout::keep_in_step(&mut patch, pod, settings.as_ref(), &non_mesh);

        let mut added = Vec::new();
        if let Some(settings) = &mut settings {
            added = self.join_mesh(&mut patch, raw, pod, settings);
        }
        let waits_already = pod.has_init_container(injected_pod::WAIT_CONTAINER);
        if let Some(dependencies) = &non_mesh.dependencies
            && !waits_already
        {
            let user = openshift::user_ids(pod, cluster_facts.namespace).wait;
            added.push(containers::wait(&self.config, pod, dependencies, is_meshed, user));
        }
        for container in &mut added {
            container.resources.fit(cluster_facts.limit_ranges);
        }
        let before_mesh = settings.as_ref().map_or(0, |settings| settings.before_mesh);
        self.add_containers(&mut patch, pod, before_mesh, added);

        let has_our_containers = is_meshed || non_mesh.dependencies.is_some();
        if has_our_containers && let Some(cluster) = &self.cluster {
            patch.annotate(keys::CLUSTER, cluster.to_string());
        }
        let asks_for_a_stream = match &settings {
            Some(settings) => settings.dataplane.is_none(),
            None => is_meshed && containers::sidecar_asks_for_a_stream(raw),
        };
        if asks_for_a_stream && !cluster_facts.stream_addresses.is_empty() {
            patch.annotate(keys::DISCOVERY, cluster_facts.stream_addresses.join(","));
        }
        if has_rules_of_ours && cluster_facts.has_cni_plugin {
            for (key, value) in consul_cni::HANDS_OFF {
                patch.annotate(key, value);
            }
        }
        if is_meshed {
            patch.annotate(keys::K8S_VERSION, injected_pod::CONSUL_K8S_VERSION);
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

        let mut findings = Vec::new();
        if let Decision::Refuse(finding) = decision {
            findings.push(finding);
        }
        let mut settings = None;
        if needs_a_sidecar {
            let settings::ReadSettings { settings: read, findings: bad_annotations } =
                settings::read(pod, namespace, &self.config);
            settings = Some(read);
            findings.extend(bad_annotations);
        }
        non_mesh.add_findings_to(&mut findings);

        if findings.is_empty() { Ok(Requested { is_meshed, settings, non_mesh }) } else { Err(findings) }
    }

    /// Patches the pod's own fields for the mesh, and gives the containers that are still to be added.
    fn join_mesh(
        &self,
        patch: &mut PatchBuilder<'_>,
        raw: &Value,
        pod: &Pod,
        settings: &mut Settings,
    ) -> Vec<pod_spec::Container> {
        let config = &self.config;
        add_labels_and_annotations(patch, pod, settings);
        add_upstream_variables(patch, pod, settings);
        let moved = redirection::add(patch, raw, pod, settings, config);
        add_volumes(patch, pod, settings);

        let mut added = vec![containers::init(config, pod, settings)];
        if let Some(redirect) = &settings.redirect
            && config.connect_inject.cni.enabled
        {
            added.push(containers::redirect_check(config, pod, redirect));
        }
        match &settings.dataplane {
            Some(envoy) => added.extend(dataplane::sidecars(config, pod, settings, envoy)),
            None => added.push(containers::sidecar(config, pod, settings, &moved)),
        }
        added
    }

    /// Adds init containers, with the volumes that they mount. They start after those of ours that the pod has already,
    /// and before all but the first `before_mesh` of its own.
    fn add_containers(
        &self,
        patch: &mut PatchBuilder<'_>,
        pod: &Pod,
        before_mesh: usize,
        added: Vec<pod_spec::Container>,
    ) {
        for volume in containers::Volume::all(&self.config) {
            let is_mounted = added.iter().any(|container| container.mounts(volume.name()));
            let is_present = pod.spec.volumes.iter().any(|present| present.name == volume.name());
            if is_mounted && !is_present {
                patch.push("/spec/volumes", volume.to_json(&self.config));
            }
        }
        let first = match pod.spec.init_containers.iter().rposition(Container::is_ours) {
            Some(last_of_ours) => last_of_ours + 1,
            None => before_mesh,
        };
        for (index, container) in (first..).zip(added) {
            patch.insert("/spec/initContainers", index, container);
        }
    }
}

fn add_volumes(patch: &mut PatchBuilder<'_>, pod: &Pod, settings: &Settings) {
    for volume in &settings.volumes.volumes {
        patch.push("/spec/volumes", volume);
    }
    for (index, container) in pod.spec.containers.iter().enumerate() {
        if settings.volumes.shared_with.contains(&container.name) {
            let mount = json!({"name": injected_pod::DATA_VOLUME, "mountPath": injected_pod::DATA_DIRECTORY});
            patch.push(&format!("/spec/containers/{index}/volumeMounts"), mount);
        }
    }
}

fn add_labels_and_annotations(patch: &mut PatchBuilder<'_>, pod: &Pod, settings: &Settings) {
    if let Some(scrape) = &settings.scrape {
        patch.annotate(keys::prometheus::SCRAPE, "true");
        patch.annotate(keys::prometheus::PORT, scrape.own.port.to_string());
        patch.annotate(keys::prometheus::PATH, scrape.own.path.as_str());
        let serves_tls = settings.dataplane.as_ref().is_some_and(|envoy| envoy.scrape_tls.is_some());
        if pod.metadata.annotation(keys::prometheus::SCHEME).is_some() && !serves_tls {
            patch.annotate(keys::prometheus::SCHEME, "http");
        }
    }
    patch.annotate(keys::STATUS, injected_pod::INJECTED);
    patch.label(keys::STATUS, injected_pod::INJECTED);
    patch.label(keys::MANAGED_BY, "moorline");
    if pod.metadata.annotation(keys::PORT).is_none()
        && let Some(ports) = settings::default_port_annotation(pod)
    {
        patch.annotate(keys::PORT, ports);
    }
}

/// Tells each container where its upstreams listen. A variable that the user has set stays the user's.
fn add_upstream_variables(patch: &mut PatchBuilder<'_>, pod: &Pod, settings: &Settings) {
    let mut variables: Vec<Variable> = Vec::new();
    for (name, value) in settings.upstreams.iter().flat_map(|declared| declared.variables()) {
        // Of two upstreams with one target, the later wins, as it does under consul-k8s.
        variables.retain(|earlier| earlier.name != name);
        variables.push(Variable::text(&name, value));
    }
    for placed in pod.placed_containers() {
        let env = format!("{}/env", placed.pointer);
        let present = match patch.original(&env) {
            Some(Value::Array(present)) => present.as_slice(),
            _ => &[],
        };
        for variable in &variables {
            if !present.iter().any(|users| users["name"] == variable.name) {
                patch.push(&env, variable);
            }
        }
    }
}
