//! The plugin's files, in folders that stand for a node's.

#![allow(clippy::unwrap_used)]

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use moorline_cni::Installation;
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
        self.installation.remove_files().unwrap();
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
fn a_single_plugins_file_gets_a_list_that_sorts_before_it_and_follows_it() {
    let single = |mtu: u32| json!({"cniVersion": "0.3.1", "name": "pods", "type": "bridge", "mtu": mtu}).to_string();
    let mut node = Node::with(&[("10-pods.conf", &single(1500))]);
    node.installation.ensure().unwrap();
    assert_eq!(
        node.files().into_keys().find(|path| path.starts_with(node.path(""))),
        Some(node.path("10-pods-moorline.conflist"))
    );
    assert_eq!(node.plugins("10-pods-moorline.conflist"), ["bridge", "moorline-cni"]);

    fs::write(node.path("10-pods.conf"), single(9000)).unwrap();
    node.installation.ensure().unwrap();
    assert!(fs::read_to_string(node.path("10-pods-moorline.conflist")).unwrap().contains("9000"));

    fs::remove_file(node.path("10-pods.conf")).unwrap();
    assert!(node.installation.ensure().is_err());
    assert!(!node.path("10-pods-moorline.conflist").exists());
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
    for (text, cause) in [
        (LIST.replace("1.0.0", "2.0.0"), "its cniVersion is \"2.0.0\""),
        (LIST.replace("1.0.0", "0.2.0"), "its cniVersion is \"0.2.0\""),
        (LIST.replace("bridge", "elsewhere"), "cniBinDir"),
        (LIST[..40].into(), "EOF"),
    ] {
        let mut node = Node::with(&[("10-pods.conflist", &text)]);
        let error = format!("{:#}", node.installation.ensure().unwrap_err());
        assert!(error.contains(cause), "{error}");
        assert_eq!(fs::read_to_string(node.path("10-pods.conflist")).unwrap(), text);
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
