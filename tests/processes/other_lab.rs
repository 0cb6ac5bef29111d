//! A further API server, for a test that cannot share the suite's.

use moorline_tests::*;

/// It is gone when this is dropped.
pub struct OtherLab {
    name: String,
}

impl OtherLab {
    pub fn start(purpose: &str) -> Self {
        let other = Self { name: format!("{purpose}-{}", std::process::id()) };
        other.run(&["up", "--no-node"]);
        other
    }

    pub fn cluster(&self) -> Cluster {
        Cluster::at(self.run(&["exec", "printenv", "KUBECONFIG"]).trim().into())
    }

    fn run(&self, arguments: &[&str]) -> String {
        run(lab().args(arguments).env("LAB_NAME", &self.name).env_remove("LAB_DIR"))
    }
}

impl Drop for OtherLab {
    fn drop(&mut self) {
        self.run(&["down"]);
    }
}
