//! The consul-k8s that `LAB_CONSUL_K8S` names, as processes: its injector with its controllers, and its connect-init.

use std::{path::PathBuf, process::Command};

use base64::{Engine, prelude::BASE64_STANDARD};
use moorline_tests::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    connection::{Connection, api_server_port},
    report::record_not_run,
};

pub const NAME: &str = "consul-k8s";
/// It runs with its account in this namespace.
const OWN_NAMESPACE: &str = "consul";

/// It reads its account from where a pod has it, so it gets a `/var/run` of its own.
const AS_IN_A_POD: &str = r#"mount -t tmpfs tmpfs /var/run && mkdir -p /var/run/secrets/kubernetes.io &&
    ln -s "$0" /var/run/secrets/kubernetes.io/serviceaccount && exec "$@""#;

pub struct ConsulK8s {
    cluster: Cluster,
    /// It acts only on the pods of this namespace.
    namespace: String,
    program: PathBuf,
    /// This has the files of its account, and its webhook's certificate.
    directory: TempDir,
    webhook_port: u16,
}

pub fn say_not_run(what: &str) {
    record_not_run(what, NAME, "`LAB_CONSUL_K8S`, `LAB_CONSUL` and root");
}

impl ConsulK8s {
    /// Creates what its chart would. Gives `None` if it has not been supplied.
    pub fn install(cluster: &Cluster, namespace: &str) -> Option<Self> {
        let folder = PathBuf::from(std::env::var_os("LAB_CONSUL_K8S")?);
        if !consul_is_at_least(1, 14) {
            return None;
        }
        cluster.namespace(OWN_NAMESPACE);
        cluster.shell(&format!(
            r#"helm template consul "$LAB_CONSUL_K8S/chart" -s 'templates/crd-*.yaml' | kubectl create -f - &&
            kubectl create clusterrolebinding consul --clusterrole=cluster-admin --serviceaccount={OWN_NAMESPACE}:default"#
        ));

        let directory = TempDir::new().unwrap();
        let certified = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        for (name, contents) in [
            ("token", cluster.shell(&format!("kubectl -n {OWN_NAMESPACE} create token default --duration=6h"))),
            ("ca.crt", cluster.shell(r#"cat "$LAB_DIR/ca.crt""#)),
            ("namespace", OWN_NAMESPACE.into()),
            ("tls.crt", certified.cert.pem()),
            ("tls.key", certified.signing_key.serialize_pem()),
        ] {
            std::fs::write(directory.path().join(name), contents.trim()).unwrap();
        }
        let program = folder.join("consul-k8s-control-plane");
        Some(Self {
            cluster: cluster.clone(),
            namespace: namespace.into(),
            program,
            directory,
            webhook_port: free_port(),
        })
    }

    /// Starts it with the chart's defaults, and without the chart's limits on its processor time and memory.
    pub fn start(&self, consul: &Consul) -> Process {
        // It would wait until the Lease of its last run has run out.
        let lease = format!("/apis/coordination.k8s.io/v1/namespaces/{OWN_NAMESPACE}/leases/consul-controller-lock");
        let _ = self.cluster.send("DELETE", &lease, &json!({}));

        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-c", AS_IN_A_POD]).arg(self.directory.path());
        command.arg(&self.program).arg("inject-connect").arg("-tls-cert-dir").arg(self.directory.path());
        command.args(["-default-inject=false", "-default-enable-transparent-proxy", "-enable-consul-dns"]);
        command.args(["-consul-image=consul", "-consul-dataplane-image=dataplane", "-consul-k8s-image=consul-k8s"]);
        command.args([
            format!("-listen=127.0.0.1:{}", self.webhook_port),
            format!("-release-namespace={OWN_NAMESPACE}"),
            format!("-allow-k8s-namespace={}", self.namespace),
        ]);
        command.env_remove("KUBECONFIG").env("KUBERNETES_SERVICE_HOST", "127.0.0.1");
        command.env("KUBERNETES_SERVICE_PORT", api_server_port().to_string());
        Process::start(with_address_of(consul, &mut command))
    }

    fn certificate(&self) -> Vec<u8> {
        std::fs::read(self.directory.path().join("tls.crt")).unwrap()
    }

    pub fn connect_to_webhook(&self) -> Connection {
        soon("its webhook listens", || connect(self.webhook_port).is_ok());
        Connection::secure(self.webhook_port, &self.certificate())
    }

    /// Has the API server send it the pods of its namespace, and waits until it injects them.
    pub fn register_webhook(&self) {
        let webhook = json!({
            "name": "connect-injector.consul.hashicorp.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {"url": format!("https://127.0.0.1:{}/mutate", self.webhook_port),
                "caBundle": BASE64_STANDARD.encode(self.certificate())},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.namespace}},
            "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}],
        });
        let path = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
        self.cluster.send("POST", path, &json!({"metadata": {"name": NAME}, "webhooks": [webhook]})).unwrap();
        let namespace = self.cluster.namespace(&self.namespace);
        let probe = App::new("probe").pod("probe");
        soon("it injects", || namespace.admit(&probe).is_ok_and(|pod| pod["spec"]["initContainers"].is_array()));
    }

    /// Its connect-init for that pod, without the redirect rules.
    pub fn connect_init(&self, consul: &Consul, pod: &Value) -> Command {
        let name = text(&pod["metadata"]["name"]);
        let mut command = Command::new(&self.program);
        command.arg("connect-init").arg("-proxy-id-file").arg(self.directory.path().join(name));
        command.args([
            format!("-pod-name={name}"),
            format!("-pod-namespace={}", self.namespace),
            format!("-consul-node-name={}-virtual", text(&pod["spec"]["nodeName"])),
        ]);
        with_address_of(consul, &mut command);
        command
    }
}

fn with_address_of<'a>(consul: &Consul, command: &'a mut Command) -> &'a mut Command {
    command.env("CONSUL_ADDRESSES", "127.0.0.1").env("CONSUL_DATACENTER", "dc1").env("CONSUL_API_TIMEOUT", "5s");
    command.env("CONSUL_HTTP_PORT", consul.http_port().to_string());
    command.env("CONSUL_GRPC_PORT", consul.grpc_port.to_string())
}
