//! The plugin's files, in folders that stand for a node's.

#![allow(clippy::unwrap_used)]

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use moorline_cni::{Installation, State};
use serde_json::{Value, json};
use tempfile::TempDir;

const LIST: &str = "{\r\n\t\"cniVersion\": \"1.0.0\", \"name\": \"pods\",\r\n\t\"plugins\": [ {\"type\": \"bridge\", \"mtu\": 1.45e3},\r\n\t\t{\"type\": \"portmap\", \"note\": \"]\"} ]\r\n}";

struct Node {
    root: TempDir,
    installation: Installation,
}

impl Node {
    fn with(configurations: &[(&str, &str)]) -> Self {
        let root = TempDir::new().unwrap();
        for folder in ["bin", "net.d"] {
            fs::create_dir(root.path().join(folder)).unwrap();
        }
        fs::write(root.path().join("bin/bridge"), "").unwrap();
        fs::write(root.path().join("image"), "the plugin").unwrap();
        let installation =
            Installation::new(root.path().join("image"), root.path(), Path::new("/bin"), Path::new("/net.d"), true);
        let node = Self { root, installation };
        for (name, text) in configurations {
            fs::write(node.path(name), text).unwrap();
        }
        node
    }

    fn path(&self, configuration: &str) -> PathBuf {
        self.root.path().join("net.d").join(configuration)
    }

    fn plugins(&self, configuration: &str) -> Vec<String> {
        let list: Value = serde_json::from_slice(&fs::read(self.path(configuration)).unwrap()).unwrap();
        list["plugins"].as_array().unwrap().iter().map(|plugin| plugin["type"].as_str().unwrap().into()).collect()
    }

    /// Each file with its mode and content, and where it links to.
    fn files(&self) -> BTreeMap<PathBuf, (u32, String, Option<PathBuf>)> {
        let entries =
            ["bin", "net.d"].into_iter().flat_map(|folder| fs::read_dir(self.root.path().join(folder)).unwrap());
        let describe = |path: PathBuf| {
            let state =
                (fs::metadata(&path).unwrap().mode(), fs::read_to_string(&path).unwrap(), fs::read_link(&path).ok());
            (path, state)
        };
        entries.map(|entry| describe(entry.unwrap().path())).collect()
    }

    fn uninstall(&self) {
        self.installation.remove_from_configuration().unwrap();
        assert_eq!(self.installation.remove_files(false).unwrap(), None);
    }
}

#[test]
fn an_uninstall_leaves_every_byte_mode_and_link_as_it_was() {
    let mut node = Node::with(&[("20-real.conflist", LIST), ("30-other.conflist", LIST), ("05-notes.txt", "")]);
    fs::set_permissions(node.path("20-real.conflist"), Permissions::from_mode(0o640)).unwrap();
    symlink("20-real.conflist", node.path("10-link.conflist")).unwrap();
    let before = node.files();

    node.installation.ensure().unwrap();
    assert_eq!(node.plugins("10-link.conflist"), ["bridge", "portmap", "moorline-cni"]);
    assert_eq!(node.plugins("30-other.conflist"), ["bridge", "portmap"]);
    let inode = || fs::metadata(node.root.path().join("net.d/20-real.conflist")).unwrap().ino();
    let installed = inode();
    node.installation.ensure().unwrap();
    assert_eq!(inode(), installed, "a round at rest has written the file");

    node.uninstall();
    assert_eq!(node.files(), before);
}

#[test]
fn the_binary_stays_while_a_runtime_may_still_call_it() {
    let binary_stays = |has_cri_o: bool, copy: Option<&str>| {
        let mut node = Node::with(&[("10-pods.conflist", LIST)]);
        node.installation.ensure().unwrap();
        if let Some(name) = copy {
            let list = fs::read_to_string(node.path("10-pods.conflist")).unwrap();
            fs::write(node.path(name), format!(r#"{{"type": "meta", "delegates": [{list}]}}"#)).unwrap();
        }
        node.installation.remove_from_configuration().unwrap();
        node.installation.remove_files(has_cri_o).unwrap();
        assert_eq!(fs::read_to_string(node.path("10-pods.conflist")).unwrap(), LIST);
        node.root.path().join("bin/moorline-cni").exists()
    };
    assert_eq!(
        [binary_stays(false, None), binary_stays(true, None), binary_stays(false, Some("00-meta.conf"))],
        [false, true, true]
    );
}

#[test]
fn a_plugin_that_another_installer_has_added_keeps_its_place() {
    let mut node = Node::with(&[("10-pods.conflist", LIST)]);
    node.installation.ensure().unwrap();
    let mut list: Value = serde_json::from_slice(&fs::read(node.path("10-pods.conflist")).unwrap()).unwrap();
    list["plugins"].as_array_mut().unwrap().push(json!({"type": "consul-cni"}));
    fs::write(node.path("10-pods.conflist"), format!("{list:#}")).unwrap();

    node.installation.ensure().unwrap();
    assert_eq!(node.plugins("10-pods.conflist"), ["bridge", "portmap", "moorline-cni", "consul-cni"]);
    node.uninstall();
    assert_eq!(node.plugins("10-pods.conflist"), ["bridge", "portmap", "consul-cni"]);
}

#[test]
fn a_configuration_with_which_the_plugin_could_stop_every_pod_is_left_alone() {
    let single = json!({"cniVersion": "0.3.1", "name": "pods", "type": "bridge"}).to_string();
    for (name, text, is_a_mistake, cause) in [
        ("10-pods.conflist", LIST.replace("1.0.0", "2.0.0"), false, "version \"2.0.0\""),
        ("10-pods.conflist", LIST.replace("1.0.0", "0.2.0"), false, "version \"0.2.0\""),
        ("10-pods.conf", single, false, "a single plugin"),
        ("10-pods.conflist", LIST.replace("bridge", "elsewhere"), true, "cniBinDir"),
        ("10-pods.conflist", LIST[..40].into(), true, "EOF"),
    ] {
        let mut node = Node::with(&[(name, &text)]);
        let before = node.files();
        let said = match node.installation.ensure() {
            Ok(State::NotChained(reason)) if !is_a_mistake => reason,
            Err(error) if is_a_mistake => format!("{error:#}"),
            other => panic!("{other:?}"),
        };
        assert!(said.contains(cause), "{said}");
        assert_eq!(node.files(), before);
    }
}

#[test]
fn a_damaged_binary_is_put_back_or_else_no_longer_named() {
    let mut node = Node::with(&[("10-pods.conflist", LIST)]);
    let binary = node.root.path().join("bin/moorline-cni");
    node.installation.ensure().unwrap();
    fs::write(&binary, "half").unwrap();
    node.installation.ensure().unwrap();
    assert_eq!(fs::read_to_string(&binary).unwrap(), "the plugin");

    fs::remove_file(&binary).unwrap();
    fs::remove_file(node.root.path().join("image")).unwrap();
    assert!(node.installation.ensure().is_err());
    assert_eq!(fs::read_to_string(node.path("10-pods.conflist")).unwrap(), LIST);
}
