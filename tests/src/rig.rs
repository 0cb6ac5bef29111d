//! One installation of Moorline, which sees only its own namespace and its own Consul.

use std::{
    process::Command,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use crate::{
    app::App,
    consul::{Consul, ROOT_TOKEN},
    kube::{Cluster, Namespace, condition, variables_of},
    process::{Process, binary, free_port, run},
    text::text,
    wait::{soon, until},
};
use serde_json::{Value, json};
use tempfile::TempDir;

pub struct Rig {
    pub namespace: Namespace,
    pub consul_url: String,
    pub values: Value,
    pub server: Option<Server>,
    pub directory: TempDir,
    /// Environment variables for the replicas that are started from now on.
    pub variables: Vec<(String, String)>,
    port: u16,
    discovery_port: u16,
}

/// One replica of `moorline serve`.
pub struct Server {
    pub process: Process,
    pub port: u16,
    pub discovery_port: u16,
    status_port: u16,
}

impl Server {
    pub fn stream_address(&self) -> String {
        format!("127.0.0.1:{}", self.discovery_port)
    }

    /// The value of one series, whose name includes its labels.
    pub fn metric(&self, series: &str) -> Option<u64> {
        let metrics = self.status("metrics")?;
        metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    /// What the status port answers at `path`, or `None` for a failure.
    pub fn status(&self, path: &str) -> Option<String> {
        ureq::get(format!("http://127.0.0.1:{}/{path}", self.status_port)).call().ok()?.body_mut().read_to_string().ok()
    }

    #[track_caller]
    pub fn await_metric(&self, line: &str) {
        soon(line, || self.status("metrics").is_some_and(|metrics| metrics.lines().any(|shown| shown == line)));
    }
}

fn with_the_rigs_defaults(mut values: Value, name: &str, consul_url: &str) -> Value {
    if values["clusterId"].is_null() {
        values["clusterId"] = name.into();
    }
    // These pods share the machine's network, so their traffic cannot be redirected.
    if values["connectInject"]["transparentProxy"].is_null() {
        values["connectInject"]["transparentProxy"]["defaultEnabled"] = false.into();
    }
    values["consul"]["address"] = consul_url.into();
    if values["consul"]["grpcPort"].is_null()
        && let Some(port) = announced_grpc_port(consul_url)
    {
        values["consul"]["grpcPort"] = port.into();
    }
    values["connectInject"]["k8sAllowNamespaces"] = json!([name]);
    values
}

/// The gRPC port that the server gives in its own catalog entry. An old server gives none.
fn announced_grpc_port(consul_url: &str) -> Option<u16> {
    let servers = Consul::at(consul_url, ROOT_TOKEN).send("GET", "catalog/service/consul", &Value::Null).ok()?;
    text(&servers[0]["ServiceMeta"]["grpc_port"]).parse().ok()
}

impl Rig {
    pub fn new(name: &str, consul: &Consul) -> Self {
        Self::in_cluster(&Cluster::lab(), name, &consul.url, json!({}))
    }

    /// Installs into the namespace `name`, with these chart values and a ready node that is also called `name`.
    pub fn in_cluster(cluster: &Cluster, name: &str, consul_url: &str, values: Value) -> Self {
        let mut rig = Self {
            namespace: cluster.namespace(name),
            consul_url: consul_url.into(),
            values: with_the_rigs_defaults(values, name, consul_url),
            server: None,
            directory: TempDir::new().unwrap(),
            variables: Vec::new(),
            port: free_port(),
            discovery_port: free_port(),
        };
        std::fs::write(rig.values_file(), rig.values.to_string()).unwrap();
        rig.create_webhook_configurations();
        cluster.send("POST", "/api/v1/nodes", &json!({"metadata": {"name": name}})).unwrap();
        rig.set_node_ready(true);
        rig.start();
        rig
    }

    /// Creates the chart's own webhook configurations, but points them at loopback.
    fn create_webhook_configurations(&self) {
        let cluster = &self.namespace.cluster;
        let mut helm = cluster.command("helm");
        helm.args(["template", "moorline", "./helm", "-s", "templates/webhooks.yaml"]);
        helm.args(["-n", &self.namespace.name, "--values", &self.values_file()]);
        let configurations: Vec<Value> = serde_saphyr::from_multiple(&run(&mut helm)).unwrap();

        for mut configuration in configurations {
            for webhook in configuration["webhooks"].as_array_mut().unwrap() {
                let url =
                    format!("https://127.0.0.1:{}{}", self.port, text(&webhook["clientConfig"]["service"]["path"]));
                webhook["clientConfig"] = json!({"url": url});
            }
            let resource = format!("{}s", text(&configuration["kind"]).to_lowercase());
            cluster.send("POST", &format!("/apis/admissionregistration.k8s.io/v1/{resource}"), &configuration).unwrap();
        }
    }

    pub fn values_file(&self) -> String {
        self.directory.path().join("values.json").display().to_string()
    }

    /// Starts a further replica, whose webhook listens on `port`.
    pub fn replica(&self, port: u16) -> Server {
        self.replica_on(port, free_port())
    }

    fn replica_on(&self, port: u16, discovery_port: u16) -> Server {
        let status_port = free_port();
        let mut command = self.moorline(&[
            "serve",
            "--host=127.0.0.1",
            "--values",
            &self.values_file(),
            "--namespace",
            &self.namespace.name,
        ]);
        command
            .args([format!("--port={port}"), format!("--status-port={status_port}")])
            .arg(format!("--discovery-port={discovery_port}"))
            .env("POD_UID", port.to_string())
            .envs(self.variables.clone());
        Server { process: Process::start(&mut command), port, discovery_port, status_port }
    }

    /// Starts the replica that the API server calls, and waits until it injects.
    pub fn start(&mut self) {
        let server = self.server.insert(self.replica_on(self.port, self.discovery_port));
        soon("the server is ready", || server.status("readyz").is_some());
        let probe = App::new("probe").pod("probe");
        soon("the webhook injects", || {
            self.namespace.admit(&probe).is_ok_and(|pod| pod["spec"]["initContainers"].is_array())
        });
    }

    pub fn server(&self) -> &Server {
        self.server.as_ref().unwrap()
    }

    pub fn moorline(&self, arguments: &[&str]) -> Command {
        let mut command = binary("moorline");
        command.args(arguments).env("KUBECONFIG", &self.namespace.cluster.kubeconfig);
        command
    }

    pub fn set_node_ready(&self, is_ready: bool) {
        let status =
            json!({"status": {"conditions": [{"type": "Ready", "status": if is_ready { "True" } else { "Unknown" }}]}});
        self.namespace
            .cluster
            .send("PATCH", &format!("/api/v1/nodes/{}/status", self.namespace.name), &status)
            .unwrap();
    }

    /// Creates a pod on the node, and gives it an address on loopback.
    pub fn schedule(&self, app: &App, name: &str) -> Value {
        static NEXT: AtomicU32 = AtomicU32::new(std::net::Ipv4Addr::new(127, 1, 0, 1).to_bits());
        self.namespace.create(&app.clone().with_spec("nodeName", self.namespace.name.as_str().into()).pod(name));
        let address = std::net::Ipv4Addr::from(NEXT.fetch_add(1, Relaxed));
        self.namespace
            .patch(&format!("pods/{name}/status"), &json!({"status": {"podIP": address, "hostIP": "127.0.0.1"}}))
    }

    pub fn set_ready(&self, pod: &str, is_ready: bool) {
        let conditions = json!([{"type": "ContainersReady", "status": if is_ready { "True" } else { "False" }},
            {"type": "Initialized", "status": "True"}]);
        self.namespace.patch(&format!("pods/{pod}/status"), &json!({"status": {"conditions": conditions}}));
    }

    /// Creates the app's Service and one ready pod `NAME-0`, and gives the pod once Consul lists it as passing.
    pub fn deploy(&self, app: &App) -> Value {
        let name = format!("{}-0", app.name);
        self.namespace.create(&app.service());
        self.schedule(app, &name);
        self.set_ready(&name, true);
        self.await_gate(&name, "Registered")
    }

    /// Waits until the pod's readiness gate has that reason, and gives the pod.
    #[track_caller]
    pub fn await_gate(&self, name: &str, reason: &str) -> Value {
        until(&format!("the gate of {name} says {reason}"), || {
            let pod = self.namespace.get(&format!("pods/{name}"));
            if condition(&pod, "moorline.dev/registered")["reason"] == reason { Some(pod) } else { None }
        })
    }

    /// The folder that stands for the volume which the pod's injected containers share.
    pub fn pod_directory(&self, pod: &Value) -> std::path::PathBuf {
        let directory = self.directory.path().join(text(&pod["metadata"]["uid"]));
        std::fs::create_dir_all(&directory).unwrap();
        directory
    }

    /// The command of an injected container, with the variables that the kubelet would give it.
    pub fn container(&self, pod: &Value, index: usize) -> Command {
        let container = &pod["spec"]["initContainers"][index];
        let mut command = binary(text(&container["command"][0]).trim_start_matches("/bin/"));
        command.envs(variables_of(pod, index));
        let directory = self.pod_directory(pod);
        std::fs::write(directory.join("termination-log"), "").unwrap();
        command.env("MOORLINE_TERMINATION_LOG", directory.join("termination-log")).env("MOORLINE_DATA_DIR", directory);
        command
            .env("MOORLINE_BIND_ADDRESS", text(&pod["status"]["podIP"]))
            .env("MOORLINE_LIFECYCLE_PORT", free_port().to_string());
        command
    }

    pub fn termination_message(&self, pod: &Value) -> String {
        std::fs::read_to_string(self.pod_directory(pod).join("termination-log")).unwrap()
    }
}
