//! Builds the manifests of the tests' workloads.

use serde_json::{Value, json};

use crate::text::key;

/// A pod template that asks for injection and serves HTTP on 8080.
#[derive(Clone)]
pub struct App {
    pub name: String,
    pub template: Value,
}

/// A Service that selects the pods of `app`, and leads port 80 to their 8080.
pub fn service(name: &str, app: &str) -> Value {
    let spec = json!({"selector": {"app": app}, "ports": [{"name": "http", "port": 80, "targetPort": 8080}]});
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec})
}

impl App {
    pub fn new(name: &str) -> Self {
        let container = json!({
            "name": name,
            "image": "busybox:lab",
            "command": ["lab-app", "serve", "8080"],
            "ports": [{"name": "http", "containerPort": 8080}],
        });
        let metadata = json!({"labels": {"app": name}, "annotations": {key("connect-inject"): "true"}});
        Self { name: name.into(), template: json!({"metadata": metadata, "spec": {"containers": [container]}}) }
    }

    /// An app that names its Consul service in an annotation, and so needs no Service.
    pub fn worker(name: &str) -> Self {
        Self::new(name).annotated("connect-service", name)
    }

    /// The objects of a three-member etcd, whose headless Service is ignored.
    pub fn etcd(self) -> [Value; 3] {
        let name = self.name.clone();
        let url = |member: &str| format!("http://{member}.{name}-peers:2380");
        let members = [0, 1, 2].map(|index| format!("{name}-{index}={}", url(&format!("{name}-{index}")))).join(",");
        let command = format!(
            "exec etcd --name $HOSTNAME --data-dir /tmp/etcd --initial-cluster {members} \
             --initial-advertise-peer-urls {} --listen-peer-urls http://0.0.0.0:2380 \
             --advertise-client-urls http://{name}:2379 --listen-client-urls http://0.0.0.0:2379",
            url("$HOSTNAME")
        );
        let ports = json!([{"name": "client", "containerPort": 2379}, {"name": "peer", "containerPort": 2380}]);
        let probe = json!({"httpGet": {"path": "/health", "port": "client"}, "periodSeconds": 1, "timeoutSeconds": 5});
        let app = self
            .running(&["sh", "-c", &command])
            .with_container("ports", ports)
            .with_container("readinessProbe", probe);
        let mut clients = app.service();
        let mut peers = app.headless_service();
        clients["spec"]["ports"] = json!([{"port": 2379}]);
        peers["spec"]["ports"] = json!([{"port": 2380}]);
        peers["spec"]["publishNotReadyAddresses"] = true.into();
        peers["metadata"]["labels"][key("service-ignore")] = "true".into();
        [clients, peers, app.stateful_set(3)]
    }

    #[must_use]
    pub fn outside_the_mesh(self) -> Self {
        self.annotated("connect-inject", "false")
    }

    /// Sets an annotation. A name without a slash gets consul-k8s's prefix.
    #[must_use]
    pub fn annotated(mut self, name: &str, value: &str) -> Self {
        let whole_key = if name.contains('/') { name.to_owned() } else { key(name) };
        self.template["metadata"]["annotations"][whole_key] = value.into();
        self
    }

    #[must_use]
    pub fn with_spec(mut self, field: &str, value: Value) -> Self {
        self.template["spec"][field] = value;
        self
    }

    #[must_use]
    pub fn with_container(mut self, field: &str, value: Value) -> Self {
        self.template["spec"]["containers"][0][field] = value;
        self
    }

    #[must_use]
    pub fn running(self, command: &[&str]) -> Self {
        self.with_container("command", command.into())
    }

    /// Adds a readiness probe, which `lab-app` fails while `/tmp/unready` exists.
    #[must_use]
    pub fn probed(self) -> Self {
        self.with_container(
            "readinessProbe",
            json!({"httpGet": {"port": "http"}, "periodSeconds": 1, "failureThreshold": 2, "timeoutSeconds": 5}),
        )
    }

    pub fn service(&self) -> Value {
        service(&self.name, &self.name)
    }

    pub fn headless_service(&self) -> Value {
        let mut service = service(&format!("{}-peers", self.name), &self.name);
        service["spec"]["clusterIP"] = "None".into();
        service
    }

    pub fn pod(&self, name: &str) -> Value {
        let mut pod = self.template.clone();
        pod["apiVersion"] = "v1".into();
        pod["kind"] = "Pod".into();
        pod["metadata"]["name"] = name.into();
        pod
    }

    pub fn deployment(&self, replicas: u32) -> Value {
        let spec =
            json!({"replicas": replicas, "selector": {"matchLabels": {"app": self.name}}, "template": self.template});
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": self.name}, "spec": spec})
    }

    pub fn stateful_set(&self, replicas: u32) -> Value {
        let mut set = self.deployment(replicas);
        set["kind"] = "StatefulSet".into();
        set["spec"]["serviceName"] = format!("{}-peers", self.name).into();
        set["spec"]["podManagementPolicy"] = "Parallel".into();
        set
    }
}
