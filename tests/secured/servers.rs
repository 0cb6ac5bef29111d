//! Three Consul servers on disk, with TLS, client certificates and default-deny ACLs.

use std::process::Command;

use moorline_tests::*;
use serde_json::{Value, json};
use tempfile::TempDir;

const ADDRESSES: [&str; 3] = ["10.10.0.11", "10.10.0.12", "10.10.0.13"];

pub struct Servers {
    running: [Option<Process>; 3],
    directory: TempDir,
}

impl Servers {
    pub fn start(cluster: &Cluster) -> Self {
        let mut this = Self { running: [None, None, None], directory: TempDir::new().unwrap() };
        for address in ADDRESSES {
            cluster.shell(&format!("ip address replace {address}/24 dev node0"));
        }
        cluster.namespace("moorline");
        cluster.shell(&format!(
            "cd {} && consul tls ca create && consul tls cert create -server && consul tls cert create -cli \
             && kubectl -n moorline create secret generic consul-ca --from-file=tls.crt=consul-agent-ca.pem \
             && kubectl -n moorline create secret generic consul-root --from-literal=token={ROOT_TOKEN}",
            this.directory.path().display()
        ));
        this.give_client_certificate(cluster, "moorline");
        this.revive();
        this
    }

    pub fn give_client_certificate(&self, cluster: &Cluster, namespace: &str) {
        let stem = self.directory.path().join("dc1-cli-consul-0").display().to_string();
        cluster.shell(&format!(
            "kubectl -n {namespace} create secret tls consul-client --cert={stem}.pem --key={stem}-key.pem"
        ));
    }

    pub fn values() -> Value {
        json!({
            "address": ADDRESSES.map(|address| format!("https://{address}:18501")).join(","),
            "grpcPort": 8503,
            "tls": {"caCert": {"secretName": "consul-ca"}, "serverName": "server.dc1.consul", "clientCert": {"secretName": "consul-client"}},
            "acls": {"enabled": true, "bootstrapToken": {"secretName": "consul-root"}, "kubernetesHost": "https://10.10.0.1:6443"},
            "serviceNamespaces": {"payments": ["billing"]},
        })
    }

    fn spawn(&self, index: usize) -> Process {
        let mut settings = json!({
            "server": true, "bootstrap_expect": 3, "node_name": format!("server-{index}"), "data_dir": format!("data-{index}"),
            "bind_addr": ADDRESSES[index], "retry_join": ADDRESSES, "retry_interval": "1s",
            // The plain port is the tests' own way in, on loopback, where no pod reaches it.
            "addresses": {"http": format!("127.0.1.{}", index + 1), "https": ADDRESSES[index]},
            "ports": {"http": 18500, "https": 18501, "server": 18300, "serf_lan": 18301, "serf_wan": -1, "dns": -1},
            "ca_file": "consul-agent-ca.pem", "cert_file": "dc1-server-consul-0.pem", "key_file": "dc1-server-consul-0-key.pem",
            "verify_incoming": true, "verify_outgoing": true, "verify_server_hostname": true,
            "acl": acl_settings(),
            "connect": {"enabled": true}, "performance": {"raft_multiplier": 1}, "disable_update_check": true, "log_level": "warn",
        });
        // Such a server has gRPC with TLS on 8503, and none without. `addresses.https` does not move it.
        if consul_is_at_least(1, 14) {
            settings["addresses"]["grpc_tls"] = ADDRESSES[index].into();
        }
        let file = format!("server-{index}.json");
        std::fs::write(self.directory.path().join(&file), settings.to_string()).unwrap();
        Process::start(Command::new("consul").args(["agent", "-config-file", &file]).current_dir(&self.directory))
    }

    /// Starts those that are not running, and returns once all take writes.
    pub fn revive(&mut self) {
        for index in 0..3 {
            if self.running[index].is_none() {
                self.running[index] = Some(self.spawn(index));
            }
        }
        for index in 0..3 {
            await_service(&client(index));
        }
    }

    pub fn admin(&self) -> Consul {
        client(self.running.iter().position(Option::is_some).unwrap())
    }

    pub fn kill_leader(&mut self) {
        let index = until("Consul has a leader", || {
            let leader = self.admin().get("status/leader");
            ADDRESSES.iter().position(|address| text(&leader).starts_with(address))
        });
        self.running[index] = None;
    }

    pub fn await_leader(&self) {
        await_service(&self.admin());
    }

    /// Leaves one server, which cannot elect a leader.
    pub fn kill_all_but_one(&mut self) {
        // Any of the three may be gone already.
        for server in self.running.iter_mut().filter(|server| server.is_some()).skip(1) {
            *server = None;
        }
        soon("there is no leader", || self.admin().get("status/leader") == "");
    }

    pub fn kill_all(&mut self) {
        self.running = [None, None, None];
    }
}

fn client(index: usize) -> Consul {
    Consul::at(&format!("http://127.0.1.{}:18500", index + 1), ROOT_TOKEN)
}

fn await_service(consul: &Consul) {
    soon("Consul has a leader, ACLs and a CA", || {
        consul.send("PUT", "kv/alive", &json!(1)).is_ok()
            && consul.send("GET", "acl/tokens", &Value::Null).is_ok()
            && consul.send("GET", "connect/ca/roots", &Value::Null).is_ok_and(|ca| !items(&ca["Roots"]).is_empty())
    });
}
