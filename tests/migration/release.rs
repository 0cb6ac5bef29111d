//! A release of consul-k8s with TLS and ACLs, and a shell that is set up as its operator's would be.

use std::{os::unix::fs::symlink, path::PathBuf};

use moorline_tests::*;
use serde_json::{Value, json};
use tempfile::TempDir;

const REGISTRY: &str = "registry.example";

pub struct Release {
    pub namespace: Namespace,
    /// Stands for the repository's root. In it, `hashicorp/consul` is their chart.
    directory: TempDir,
}

fn path_in(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set")).into()
}

/// The lab has no storage driver, so the server's volume is made by hand.
fn create_volume(cluster: &Cluster) {
    cluster.shell("install -dm 777 $LAB_DIR/consul-data");
    let spec = json!({"capacity": {"storage": "10Gi"}, "accessModes": ["ReadWriteOnce"],
        "hostPath": {"path": path_in("LAB_DIR").join("consul-data")}});
    cluster
        .send("POST", "/api/v1/persistentvolumes", &json!({"metadata": {"name": "consul"}, "spec": spec}))
        .expect("a volume");
}

/// Without `global.name`, so that its names are not those of the guide's example.
fn values(has_cni_plugin: bool) -> Value {
    let lab = path_in("LAB_DIR");
    let global = json!({"image": "consul:lab", "imageK8S": "consul-k8s:lab", "imageConsulDataplane": "consul-dataplane:lab",
        "tls": {"enabled": true}, "acls": {"manageSystemACLs": true}});
    let cni = json!({"enabled": has_cni_plugin, "cniBinDir": lab.join("cni-bin"), "cniNetDir": lab.join("cni")});
    // Their limits of 50m to 100m would stretch each start to minutes on a small machine.
    let unlimited = json!({"requests": {"cpu": "1m", "memory": "50Mi"}, "limits": {"cpu": "2", "memory": "1Gi"}});
    json!({
        "global": global,
        "server": {"replicas": 1, "resources": unlimited},
        "connectInject": {"cni": cni, "resources": unlimited, "initContainer": {"resources": unlimited}},
    })
}

impl Release {
    pub fn install(cluster: &Cluster, has_cni_plugin: bool, more_values: Value) -> Self {
        cluster.shell("tests/lab/cluster kill consul && tests/lab/images consul consul-k8s consul-dataplane");
        cluster.shell(&format!("ctr images tag docker.io/library/moorline:dev {REGISTRY}/moorline:0.2.0"));
        create_volume(cluster);

        let this = Self { namespace: cluster.namespace("consul"), directory: TempDir::new().expect("a folder") };
        let root = this.directory.path();
        std::fs::create_dir(root.join("hashicorp")).expect("a folder");
        for (link, target) in [
            ("hashicorp/consul", path_in("LAB_CONSUL_K8S").join("chart")),
            ("helm", repository().join("helm")),
            ("examples", repository().join("examples")),
        ] {
            symlink(target, root.join(link)).expect("a link");
        }
        std::fs::write(root.join("release.json"), values(has_cni_plugin).to_string()).expect("a file");
        std::fs::write(root.join("more.json"), more_values.to_string()).expect("a file");
        this.run("helm install consul hashicorp/consul -n consul --values release.json --values more.json --wait --timeout 6m");

        // Their operator would use a port-forward, or a load balancer.
        this.run(
            r#"secret() { kubectl -n consul get secret "consul-consul-$1" -o "go-template={{index .data \"$2\" | base64decode}}"; }
            secret ca-cert tls.crt >ca.pem
            cat >operator.sh <<END
export CONSUL_HTTP_ADDR=https://$(kubectl -n consul get pod consul-consul-server-0 -o 'jsonpath={.status.podIP}'):8501
export CONSUL_CACERT=$PWD/ca.pem CONSUL_TLS_SERVER_NAME=server.dc1.consul
export CONSUL_HTTP_TOKEN=$(secret bootstrap-acl-token token)
END"#,
        );
        this
    }

    /// Runs commands as the operator would paste them, and gives what they printed. That must be what the guide says.
    #[track_caller]
    pub fn run(&self, commands: &str) -> String {
        println!("$ {}", commands.trim());
        let mut shell = self.namespace.cluster.command("bash");
        shell.current_dir(&self.directory).env("REGISTRY", REGISTRY);
        let preamble = r#"PATH=$MOORLINE_BIN:$PATH; [[ ! -f operator.sh ]] || source operator.sh"#;
        let printed = run(shell.args(["-eo", "pipefail", "-c", &format!("{preamble}\n{commands}")]));
        println!("{printed}");
        let in_the_guide = page::steps(&crate::guide()).into_iter().find(|step| step.commands == commands);
        if let Some(expected) = in_the_guide.and_then(|step| step.expected) {
            assert!(page::shows(&printed, &expected), "the guide promises:\n{expected}");
        }
        printed
    }

    /// Looks through the log of their controller, which has not been restarted since the move began.
    pub fn assert_no_error_about(&self, namespaces: &[&str]) {
        let log = self.namespace.cluster.shell("kubectl -n consul logs -l component=connect-injector --tail=-1");
        assert!(log.contains("retrieved"), "their controller has logged nothing:\n{log}");
        let is_about_ours = |line: &&str| namespaces.iter().any(|name| line.contains(&format!("\"{name}\"")));
        let is_error = |line: &&str| line.contains("\tERROR\t") || line.contains("pre-consul-dataplane");
        // Their controller can lose a race for its own custom resource, whoever has injected the pods.
        let is_about_pods = |line: &&str| !line.contains(r#""controllerKind": "ServiceIntentions""#);
        let errors: Vec<&str> = log.lines().filter(is_about_ours).filter(is_error).filter(is_about_pods).collect();
        assert_eq!(errors, [""; 0]);
    }
}
