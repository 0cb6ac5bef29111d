//! Today's code reads what the first release stored. The frozen bytes are in `0ab53bc/`.

mod catalog;
mod pods;

use moorline_model::{config::Config, consul::catalog::ClusterId, kubernetes::Pod};
use serde::de::DeserializeOwned;

fn frozen_text(file: &str) -> String {
    let path = moorline_tests::released_file(file);
    std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

fn frozen<T: DeserializeOwned>(file: &str) -> T {
    serde_json::from_str(&frozen_text(file)).unwrap_or_else(|error| panic!("{file}: {error}"))
}

fn cluster() -> ClusterId {
    ClusterId::parse("first").expect("a cluster id")
}

fn config() -> Config {
    let values = serde_saphyr::from_str(&frozen_text("values.yaml")).expect("YAML");
    Config::from_values(values).expect("the released values still load")
}

/// The first pod whose name starts with `stem`.
fn pod(stem: &str) -> Pod {
    let pods: Vec<Pod> = frozen("kubernetes/pods.json");
    pods.into_iter().find(|pod| pod.metadata.name.starts_with(stem)).expect("the pod is in the capture")
}
