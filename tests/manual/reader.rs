//! A reader of the manual: their Consul, their registry, and their shell in a clone of the repository.

use std::{collections::BTreeSet, os::unix::fs::symlink, process::Command};

use moorline_tests::{page::Step, *};
use serde_json::{Value, json};
use tempfile::TempDir;

const ADDRESS: &str = "10.10.0.1";
const REGISTRY: &str = "registry.example";
const NEW_TAG: &str = "0.2.1";

pub struct Reader {
    pub cluster: Cluster,
    pub followed: BTreeSet<String>,
    _consul: Process,
    directory: TempDir,
}

fn start_consul(directory: &TempDir) -> Process {
    run(Command::new("sh")
        .args(["-c", "consul tls ca create && consul tls cert create -server"])
        .current_dir(directory));
    let mut settings = json!({
        "server": true, "bootstrap_expect": 1, "data_dir": "data", "bind_addr": ADDRESS, "addresses": {"https": ADDRESS},
        "ports": {"http": 18500, "https": 8501, "server": 18300, "serf_lan": 18301, "serf_wan": -1, "dns": -1},
        "ca_file": "consul-agent-ca.pem", "cert_file": "dc1-server-consul-0.pem", "key_file": "dc1-server-consul-0-key.pem",
        "acl": acl_settings(), "connect": {"enabled": true}, "disable_update_check": true, "log_level": "warn",
    });
    if consul_is_at_least(1, 14) {
        settings["addresses"]["grpc_tls"] = ADDRESS.into();
    }
    std::fs::write(directory.path().join("consul.json"), settings.to_string()).expect("a file");
    let server =
        Process::start(Command::new("consul").args(["agent", "-config-file=consul.json"]).current_dir(directory));
    let consul = Consul::at("http://127.0.0.1:18500", ROOT_TOKEN);
    soon("Consul has ACLs", || consul.send("GET", "acl/tokens", &Value::Null).is_ok());
    server
}

/// The lab is closed, so it gets its own images under the names that a cluster would pull.
fn pull_images(cluster: &Cluster) {
    cluster.shell("tests/lab/images redis traefik");
    let names = [
        ("moorline:dev", format!("{REGISTRY}/moorline:0.2.0 {REGISTRY}/moorline:{NEW_TAG}")),
        ("busybox:lab", "docker.io/library/busybox:1.37".into()),
        ("redis:lab", "docker.io/library/redis:8".into()),
        ("traefik:lab", "docker.io/library/traefik:v3.7".into()),
    ];
    for (own, pulled) in names {
        cluster.shell(&format!("ctr images tag docker.io/library/{own} {pulled}"));
    }
}

impl Reader {
    pub fn new(cluster: Cluster) -> Self {
        cluster.shell("tests/lab/cluster kill consul");
        pull_images(&cluster);
        let directory = TempDir::new().expect("a folder");
        for name in ["helm", "examples"] {
            symlink(repository().join(name), directory.path().join(name)).expect("a link");
        }
        Self { cluster, followed: BTreeSet::new(), _consul: start_consul(&directory), directory }
    }

    fn shell(&self, commands: &str) -> Command {
        let mut shell = self.cluster.command("bash");
        shell.current_dir(&self.directory).envs([
            ("REGISTRY", REGISTRY),
            ("NEW_TAG", NEW_TAG),
            ("CONSUL_HTTP_ADDR", &format!("https://{ADDRESS}:8501")),
            ("CONSUL_CACERT", "consul-agent-ca.pem"),
            ("CONSUL_TLS_SERVER_NAME", "server.dc1.consul"),
            ("CONSUL_HTTP_TOKEN", ROOT_TOKEN),
        ]);
        shell.args(["-eo", "pipefail", "-c", &format!("exec 2>&1; PATH=$MOORLINE_BIN:$PATH\n{commands}")]);
        shell
    }

    #[track_caller]
    pub fn run(&self, commands: &str) -> String {
        run(&mut self.shell(commands))
    }

    pub fn follow(&mut self, name: &str) {
        println!("\n==> {name}");
        let markdown = std::fs::read_to_string(repository().join(format!("docs/tasks/{name}.md"))).expect("the page");
        let steps = page::steps(&markdown);
        assert!(steps.iter().any(|step| step.expected.is_some()), "{name} promises no output");
        for Step { commands, expected } in steps {
            println!("$ {}", commands.trim_end());
            match expected {
                Some(expected) => self.await_output(&commands, &expected),
                None => print!("{}", self.run(&commands)),
            }
        }
        self.followed.insert(name.into());
    }

    /// A change takes a moment to reach the sidecars, so a reader who is too quick runs the commands again.
    fn await_output(&self, commands: &str, expected: &str) {
        let mut last_shown = None;
        until(&format!("the output has:\n{expected}"), || {
            let printed = output(&mut self.shell(commands), "").printed;
            let is_right = page::shows(&printed, expected);
            let lines = printed.lines().count();
            if is_right || last_shown.replace(lines) != Some(lines) {
                print!("{printed}");
            }
            is_right.then_some(())
        });
    }
}
