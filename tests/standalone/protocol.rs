//! The plugin as a runtime other than the lab's calls it: every verb, at every version, and with no annotations.

use std::{fs, os::unix::fs::symlink, process::Command};

use moorline_tests::*;
use serde_json::{Value, json};
use tempfile::TempDir;

const POD_UID: &str = "0b5c1f9e-8a54-4c0f-9d3e-2f6a7b8c9d0e";

/// A network namespace, and the plugin under its name on a node.
struct Sandbox {
    pause: Process,
    folder: TempDir,
}

impl Sandbox {
    fn new() -> Self {
        let pause = Process::start(Command::new("unshare").args(["--net", "sleep", "infinity"]));
        let folder = TempDir::new().unwrap();
        symlink(binary("connect-init").get_program(), folder.path().join("moorline-cni")).unwrap();
        let this = Self { pause, folder };
        soon("the namespace is made", || fs::read_link(this.netns()).ok() != fs::read_link("/proc/self/ns/net").ok());
        this
    }

    fn netns(&self) -> String {
        format!("/proc/{}/ns/net", self.pause.id())
    }

    fn command(&self, verb: &str) -> Command {
        // A call that hangs for good must fail the test, and not hold it up.
        let mut command = Command::new("timeout");
        command.arg("30").arg(self.folder.path().join("moorline-cni"));
        command.envs([
            ("CNI_COMMAND", verb),
            ("CNI_CONTAINERID", "4f2a"),
            ("CNI_IFNAME", "eth0"),
            ("CNI_NETNS", &self.netns()),
        ]);
        command.env("CNI_ARGS", format!("IgnoreUnknown=1;K8S_POD_NAME=api;K8S_POD_UID={POD_UID}"));
        command
    }

    fn config(&self, version: &str) -> Value {
        json!({"cniVersion": version, "name": "pods", "type": "moorline-cni", "rulesDir": self.folder.path()})
    }

    fn call(&self, verb: &str, config: &Value) -> (i32, Value) {
        answer(&mut self.command(verb), &config.to_string())
    }

    fn rules(&self) -> String {
        run(Command::new("nsenter").args([&format!("--net={}", self.netns()), "nft", "list", "ruleset"]))
    }
}

/// The exit code, and the JSON on standard output.
fn answer(command: &mut Command, input: &str) -> (i32, Value) {
    let Output { code, printed } = output(command, input);
    (code, serde_json::from_str(printed.lines().next().unwrap_or_default()).unwrap_or_default())
}

#[test]
#[ignore = "needs the lab: make test"]
fn every_verb_follows_the_specification_at_every_declared_version() {
    let sandbox = Sandbox::new();
    let rules = json!({"rules": r#"{"dnsDomain": "consul"}"#, "nameServer": "10.96.0.10"});
    fs::write(sandbox.folder.path().join(POD_UID), rules.to_string()).unwrap();
    let (_, declared) = sandbox.call("VERSION", &json!({"cniVersion": "0.4.0"}));
    assert_eq!(
        declared,
        json!({"cniVersion": "0.4.0", "supportedVersions": ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"]})
    );

    for version in items(&declared["supportedVersions"]).iter().map(text) {
        let mut config = sandbox.config(version);
        config["prevResult"] = json!({"cniVersion": version, "ips": [{"address": "10.0.0.2/24"}], "vendor": 7});
        let code_of = |verb: &str| sandbox.call(verb, &config).1["code"].take();
        let too_old = |since: &str| if version < since { json!(1) } else { Value::Null };

        assert_eq!(code_of("CHECK"), too_old("0.4.0").as_u64().unwrap_or(100));
        for _ in 0..2 {
            assert_eq!(sandbox.call("ADD", &config), (0, config["prevResult"].clone()));
        }
        assert_has(&sandbox.rules(), &["redirect to :15001", "10.96.0.10", "redirect to :8600"]);
        assert_eq!([code_of("CHECK"), code_of("GC"), code_of("STATUS")], ["0.4.0", "1.1.0", "1.1.0"].map(too_old));
        for _ in 0..2 {
            assert_eq!(sandbox.call("DEL", &config), (0, Value::Null));
        }
        assert_eq!(sandbox.rules(), "");
    }

    let config = sandbox.config("1.0.0").to_string();
    sandbox.call("ADD", &sandbox.config("1.0.0"));
    run(Command::new("nsenter").args([
        &format!("--net={}", sandbox.netns()),
        "nft",
        "flush",
        "table",
        "inet",
        "moorline",
    ]));
    assert_eq!(answer(sandbox.command("DEL").env_remove("CNI_NETNS"), &config), (0, Value::Null));
    assert_eq!(answer(sandbox.command("DEL").env("CNI_NETNS", "/gone"), &config), (0, Value::Null));
    for (command, input, code) in [
        (sandbox.command("ADD").env_remove("CNI_IFNAME"), config.as_str(), 4),
        (&mut sandbox.command("CHECK"), &config, 100),
        (sandbox.command("CHECK").env("CNI_NETNS", "/gone"), &config, 100),
        (&mut sandbox.command("FLUSH"), &config, 4),
        (&mut sandbox.command("ADD"), "{", 6),
        (&mut sandbox.command("ADD"), &sandbox.config("0.2.0").to_string(), 1),
    ] {
        let (exit_code, error) = answer(command, input);
        assert_eq!((exit_code, &error["code"]), (1, &json!(code)), "{error}");
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn the_definition_for_multus_gives_a_pod_its_rules_and_no_interface() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.folder.path().join("moorline-cni.d")).unwrap();
    let net_dir = sandbox.folder.path().join("moorline-cni.d");
    let values = json!({"connectInject": {"cni": {"enabled": true, "provider": "moorline", "multus": true, "cniNetDir": net_dir}}});
    let mut helm = Cluster::lab().command("helm");
    let rendered =
        output(helm.args(["template", "./helm", "-s", "templates/cni.yaml", "--values", "-"]), &values.to_string());
    let objects: Vec<Value> = serde_saphyr::from_multiple(&rendered.printed).unwrap();
    let definition = objects.iter().find(|object| object["kind"] == "NetworkAttachmentDefinition").unwrap();
    let config: Value = serde_json::from_str(text(&definition["spec"]["config"])).unwrap();

    fs::create_dir(net_dir.join("moorline-cni")).unwrap();
    fs::write(net_dir.join("moorline-cni").join(POD_UID), json!({"rules": "{}"}).to_string()).unwrap();
    assert_eq!(sandbox.call("ADD", &config), (0, json!({"cniVersion": "0.3.1"})));
    assert_has(&sandbox.rules(), &["redirect to :15001"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn in_any_doubt_a_pod_passes_and_the_node_gets_no_rules() {
    let sandbox = Sandbox::new();
    let config = sandbox.config("1.0.0");
    let passed = (0, json!({"cniVersion": "1.0.0"}));
    let file = sandbox.folder.path().join(POD_UID);
    assert_eq!(sandbox.call("ADD", &config), passed);
    fs::write(&file, "{\"rules\": 7").unwrap();
    assert_eq!(sandbox.call("ADD", &config), passed);

    fs::write(&file, json!({"rules": "{}"}).to_string()).unwrap();
    for netns in ["/gone", "/etc/passwd", "/proc/self/ns/net"] {
        assert_eq!(answer(sandbox.command("ADD").env("CNI_NETNS", netns), &config.to_string()), passed);
    }
    assert!(!run(Command::new("nft").args(["list", "tables"])).contains("moorline"));

    // Nobody writes to this pipe, so reading it never ends.
    fs::remove_file(&file).unwrap();
    run(Command::new("mkfifo").arg(&file));
    assert_eq!(sandbox.call("ADD", &config), passed);
    assert_eq!(sandbox.rules(), "");
}
