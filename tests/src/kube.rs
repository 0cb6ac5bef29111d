//! The lab's API server: directly where a test polls, and through kubectl where a user would.

pub mod resources;

use std::{collections::BTreeSet, path::PathBuf, process::Command, sync::LazyLock};

use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};

use crate::{
    app::App,
    process::{Output, output, repository, run},
    text::{items, text},
    wait::{soon, until},
};

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build().expect("a runtime"));

#[derive(Clone)]
pub struct Cluster {
    pub kubeconfig: PathBuf,
    client: kube::Client,
}

/// The condition of that type; null if there is none.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    items(&object["status"]["conditions"]).iter().find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

/// The names and values of the variables that the kubelet would give the pod's init container of that index.
pub fn variables_of(pod: &Value, index: usize) -> impl Iterator<Item = (&str, &str)> {
    let variables = items(&pod["spec"]["initContainers"][index]["env"]);
    variables.iter().map(move |variable| (text(&variable["name"]), text(value_of(variable, pod))))
}

/// A variable's own value, or the one that the downward API gives it.
fn value_of<'a>(variable: &'a Value, pod: &'a Value) -> &'a Value {
    let Some(field_path) = variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() else {
        return &variable["value"];
    };
    if let Some(rest) = field_path.strip_prefix("metadata.annotations['") {
        return &pod["metadata"]["annotations"][rest.trim_end_matches("']")];
    }
    let mut value = pod;
    for field in field_path.split('.') {
        value = &value[field];
    }
    value
}

impl Cluster {
    pub fn lab() -> Self {
        // $KUBECONFIG is not used: outside the lab it may name a cluster that matters.
        let lab_directory = std::env::var_os("LAB_DIR").expect("these tests need the lab: run `make test`");
        Self::at(PathBuf::from(lab_directory).join("kubeconfig"))
    }

    pub fn at(kubeconfig: PathBuf) -> Self {
        let client = RUNTIME.block_on(async {
            let file = Kubeconfig::read_from(&kubeconfig).expect("a kubeconfig");
            kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default())
                .await
                .expect("a context")
                .try_into()
        });
        Self { kubeconfig, client: client.expect("a client") }
    }

    pub fn with_client<T>(&self, work: impl AsyncFnOnce(&kube::Client) -> T) -> T {
        RUNTIME.block_on(work(&self.client))
    }

    pub fn send(&self, method: &str, path: &str, body: &Value) -> Result<Value, String> {
        let kind = if method == "PATCH" { "application/strategic-merge-patch+json" } else { "application/json" };
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header("content-type", kind)
            .body(body)
            .expect("a request");
        RUNTIME.block_on(self.client.request(request)).map_err(|error| match error {
            kube::Error::Api(status) => status.message,
            other => moorline_process::describe(&other),
        })
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("KUBECONFIG", &self.kubeconfig).current_dir(repository());
        command
    }

    /// Runs a line as a user would paste it.
    #[track_caller]
    pub fn shell(&self, line: &str) -> String {
        run(self.command("sh").args(["-c", line]))
    }

    /// Creates a namespace unless it is there, and waits until it can take pods.
    pub fn namespace(&self, name: &str) -> Namespace {
        let _ = self.send("POST", "/api/v1/namespaces", &json!({"metadata": {"name": name}}));
        let namespace = Namespace { cluster: self.clone(), name: name.into() };
        soon("the namespace has its account", || !namespace.get("serviceaccounts/default").is_null());
        namespace
    }

    /// Installs or upgrades the chart, and returns once its webhook injects.
    pub fn install(&self, values: &Value) {
        let mut helm = self.command("helm");
        helm.args([
            "upgrade",
            "--install",
            "moorline",
            "./helm",
            "-n",
            "moorline",
            "--create-namespace",
            "--wait",
            "--values",
            "-",
        ]);
        let Output { code, printed } = output(&mut helm, &values.to_string());
        assert_eq!(code, 0, "{printed}\n{}", self.shell("kubectl -n moorline logs -l app.kubernetes.io/name=moorline"));
        let namespace = self.namespace("default");
        soon("the webhook answers", || namespace.admit(&App::new("probe").pod("probe")).is_ok());
    }
}

/// A namespace of the lab. Dropping it shows its pods and Events if the test has failed.
pub struct Namespace {
    pub cluster: Cluster,
    pub name: String,
}

impl Namespace {
    /// `path` is relative to the namespace, in the core group.
    pub fn send(&self, method: &str, path: &str, body: &Value) -> Result<Value, String> {
        self.cluster.send(method, &format!("/api/v1/namespaces/{}/{path}", self.name), body)
    }

    /// The object at `path`, or null if it is not there.
    pub fn get(&self, path: &str) -> Value {
        self.send("GET", path, &Value::Null).unwrap_or_default()
    }

    #[track_caller]
    pub fn create(&self, object: &Value) -> Value {
        let root = if object["apiVersion"] == "v1" { "api" } else { "apis" };
        let path = format!(
            "/{root}/{}/namespaces/{}/{}s",
            text(&object["apiVersion"]),
            self.name,
            text(&object["kind"]).to_lowercase()
        );
        self.cluster.send("POST", &path, object).expect("the object is created")
    }

    #[track_caller]
    pub fn patch(&self, path: &str, patch: &Value) -> Value {
        self.send("PATCH", path, patch).expect("the patch applies")
    }

    /// Deletes an object with no grace period.
    pub fn remove(&self, path: &str) {
        self.send("DELETE", path, &json!({"gracePeriodSeconds": 0})).expect("the object is deleted");
    }

    /// The pod as admission leaves it, or the refusal.
    pub fn admit(&self, pod: &Value) -> Result<Value, String> {
        self.send("POST", "pods?dryRun=All", pod)
    }

    pub fn kubectl(&self, arguments: &[&str]) -> Command {
        let mut command = self.cluster.command("kubectl");
        command.args(["-n", &self.name]).args(arguments);
        command
    }

    /// Runs `kubectl apply`, and gives what it printed.
    #[track_caller]
    pub fn apply(&self, objects: &[Value]) -> String {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        let Output { code, printed } =
            output(&mut self.kubectl(&["apply", "--validate=false", "-f", "-"]), &list.to_string());
        assert_eq!(code, 0, "{printed}");
        printed
    }

    pub fn pods(&self, app: &str) -> Vec<Value> {
        items(&self.get(&format!("pods?labelSelector=app%3D{app}"))["items"]).to_vec()
    }

    /// Starts one pod for each app, under the app's name, and waits until all are ready.
    #[track_caller]
    pub fn start(&self, apps: &[&App]) {
        let pods: Vec<Value> = apps.iter().map(|app| app.pod(&app.name)).collect();
        self.apply(&pods);
        for app in apps {
            self.await_ready(&app.name, 1);
        }
    }

    /// Waits until the app has just `count` pods, all ready, and gives their names.
    #[track_caller]
    pub fn await_ready(&self, app: &str, count: usize) -> Vec<String> {
        let is_ready =
            |pod: &Value| condition(pod, "Ready")["status"] == "True" && pod["metadata"]["deletionTimestamp"].is_null();
        let pods = until(&format!("{count} ready pods of {app}"), || {
            let pods = self.pods(app);
            if pods.len() == count && pods.iter().all(is_ready) { Some(pods) } else { None }
        });
        pods.iter().map(|pod| text(&pod["metadata"]["name"]).into()).collect()
    }

    /// The pod's IPv4 address.
    pub fn address(&self, pod: &str) -> String {
        text(&self.get(&format!("pods/{pod}"))["status"]["podIP"]).into()
    }

    #[track_caller]
    pub fn await_answer(&self, pod: &str, url: &str) -> String {
        until(&format!("{url} answers {pod}"), || self.fetch(pod, url))
    }

    /// The pods that answer twenty calls. A call that fails gives an empty set.
    pub fn who_answers(&self, caller: &str, url: &str) -> BTreeSet<String> {
        let calls = format!("for i in $(seq 20); do timeout 5 wget -qO- {url} || exit 1; done");
        let answers = self.exec(caller, &calls).unwrap_or_default();
        // Each answer begins with "hello from POD".
        answers.lines().map(|line| line.split(' ').nth(2).unwrap_or_default().to_owned()).collect()
    }

    /// Waits until just these pods answer. They must be sorted.
    #[track_caller]
    pub fn await_answers(&self, caller: &str, url: &str, pods: &[&str]) {
        soon(&format!("in {}, {url} leads {caller} to {pods:?}", self.name), || {
            self.who_answers(caller, url).iter().eq(pods)
        });
    }

    /// Deletes the namespace, unless the test has failed and its pods are still to be shown.
    pub fn delete_unless_failed(&self) {
        if !std::thread::panicking() {
            let _ = self.cluster.send("DELETE", &format!("/api/v1/namespaces/{}", self.name), &json!({}));
        }
    }

    /// Writes a key through the Service of an [`App::etcd`], and reads it back from each member.
    #[track_caller]
    pub fn assert_etcd_serves(&self, client: &str, name: &str) {
        until("a write", || self.exec(client, &format!("etcdctl --endpoints {name}:2379 put tide high")));
        for index in 0..3 {
            let read = format!("etcdctl --endpoints {name}-{index}.{name}-peers:2379 get tide --print-value-only");
            assert_eq!(until("a read", || self.exec(client, &read)), "high\n");
        }
    }

    pub fn log(&self, pod: &str, container: &str) -> String {
        let path = format!("/api/v1/namespaces/{}/pods/{pod}/log?container={container}", self.name);
        RUNTIME
            .block_on(self.cluster.client.request_text(http::Request::get(path).body(Vec::new()).expect("a request")))
            .unwrap_or_default()
    }

    /// Runs a shell line in the pod's app container, and gives what it printed, or `None` if it failed.
    pub fn exec(&self, pod: &str, line: &str) -> Option<String> {
        let ended = output(&mut self.kubectl(&["exec", "--quiet", pod, "--", "sh", "-c", line]), "");
        if ended.code == 0 { Some(ended.printed) } else { None }
    }

    pub fn fetch(&self, pod: &str, url: &str) -> Option<String> {
        self.exec(pod, &format!("timeout 5 wget -qO- {url}"))
    }

    /// Waits for connect-init's termination message.
    #[track_caller]
    pub fn await_termination_message(&self, pod: &str) -> String {
        self.await_termination_message_of(pod, "consul-connect-inject-init")
    }

    #[track_caller]
    pub fn await_termination_message_of(&self, pod: &str, init_container: &str) -> String {
        until(&format!("{init_container} gives up"), || {
            let statuses = self.get(&format!("pods/{pod}"))["status"]["initContainerStatuses"].take();
            let status = items(&statuses).iter().find(|status| status["name"] == init_container)?;
            // The kubelet may have started the container again already.
            for state in ["state", "lastState"] {
                if let Some(message) = status[state]["terminated"]["message"].as_str() {
                    return Some(message.to_owned());
                }
            }
            None
        })
    }

    /// Waits for an Event with that reason, and gives its message.
    #[track_caller]
    pub fn await_event(&self, reason: &str) -> String {
        until(&format!("an Event {reason}"), || {
            self.get(&format!("events?fieldSelector=reason%3D{reason}"))["items"][0]["message"]
                .as_str()
                .map(String::from)
        })
    }

    /// Waits until a `lab-app load` has had its first answer.
    #[track_caller]
    pub fn await_load(&self, app: &str) -> String {
        let pod = self.await_ready(app, 1).remove(0);
        soon("traffic flows", || self.log(&pod, app).contains("flowing"));
        pod
    }

    /// Stops a `lab-app load`, which must not have lost a request.
    #[track_caller]
    pub fn assert_lossless(&self, pod: &str, app: &str) {
        until("the load is told to stop", || self.exec(pod, "touch /tmp/stop"));
        soon("the load has stopped", || self.log(pod, app).contains("failed="));
        let log = self.log(pod, app);
        assert!(log.ends_with("failed=0\n"), "{:.1000}\n{:.3000}", log, self.log(pod, "moorline-sidecar"));
        println!("{}", log.lines().last().unwrap_or_default());
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        let listed = output(&mut self.kubectl(&["get", "pods,events", "--request-timeout=5s"]), "");
        for line in listed.printed.lines().take(40) {
            println!("{line}");
        }
        for pod in items(&self.get("pods")["items"]).iter().take(5) {
            let name = text(&pod["metadata"]["name"]);
            let logs = ["logs", name, "--all-containers", "--tail=8", "--ignore-errors", "--request-timeout=5s"];
            println!("--- {name}\n{}", output(&mut self.kubectl(&logs), "").printed);
        }
    }
}
