//! The plugin's files on a node. The binary comes first and goes last, so that no configuration names a missing one.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use moorline_model::contract::cni_plugin::{self, NAME};

use crate::{
    files::{self, Access},
    network_config::List,
};

pub struct Installation {
    /// The plugin in our image.
    source: PathBuf,
    bin_dir: PathBuf,
    net_dir: PathBuf,
    /// That folder as the node sees it.
    net_dir_on_node: PathBuf,
    /// With `false` the runtime's configuration is left alone, as Multus calls the plugin.
    is_chained: bool,
    /// The binary as it was when it was last found right.
    checked_binary: Option<Stamp>,
}

/// What changes when a file is replaced or written to.
#[derive(PartialEq)]
struct Stamp {
    inode: u64,
    size: u64,
    mode: u32,
    modified: (i64, i64),
}

impl Stamp {
    fn of(path: &Path) -> Option<Self> {
        let found = fs::metadata(path).ok()?;
        Some(Self {
            inode: found.ino(),
            size: found.size(),
            mode: found.mode() & 0o777,
            modified: (found.mtime(), found.mtime_nsec()),
        })
    }
}

#[derive(Debug, PartialEq)]
pub enum State {
    /// The runtime calls the plugin, or Multus can.
    Installed,
    /// The node's configuration cannot take the plugin, for this reason. The DaemonSet writes every pod's rules there.
    NotChained(String),
}

impl Installation {
    /// `root` is where the node's `bin_dir` and `net_dir` are mounted.
    pub fn new(source: PathBuf, root: &Path, bin_dir: &Path, net_dir: &Path, is_chained: bool) -> Self {
        let mounted = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
        Self {
            source,
            bin_dir: mounted(bin_dir),
            net_dir: mounted(net_dir),
            net_dir_on_node: net_dir.into(),
            is_chained,
            checked_binary: None,
        }
    }

    pub fn net_dir(&self) -> &Path {
        &self.net_dir
    }

    /// A runtime passes over a folder among its configurations.
    pub fn rules_folder(&self) -> PathBuf {
        self.net_dir.join(NAME)
    }

    /// Puts right whatever is not. Where the plugin cannot work, it is taken out of the configuration.
    pub fn ensure(&mut self) -> anyhow::Result<State> {
        let first = self.configurations()?.into_iter().next();
        let state = match &first {
            _ if !self.is_chained => self.ensure_binary().map(|()| State::Installed),
            Some(first) => {
                self.chain_to(first).with_context(|| format!("cannot add the plugin to {}", first.display()))
            }
            None => Err(anyhow::anyhow!(
                "the node has no network configuration yet, or connectInject.cni.cniNetDir is wrong"
            )),
        };
        let is_in_first = self.is_chained && matches!(state, Ok(State::Installed));
        self.unchain_all_but(first.as_deref().filter(|_| is_in_first))?;
        // Multus may have copied a list with our plugin in it.
        if state.is_ok() && self.file_that_names_the_plugin()?.is_some() {
            self.ensure_binary()?;
        }
        state
    }

    pub fn remove_from_configuration(&self) -> anyhow::Result<()> {
        self.unchain_all_but(None)
    }

    /// Gives the reason if the binary has to stay. CRI-O and Multus take a pod's network down with the configuration
    /// that they set it up with, and a missing binary would keep every such pod from ending.
    pub fn remove_files(&self, has_cri_o: bool) -> anyhow::Result<Option<String>> {
        if self.rules_folder().exists() {
            fs::remove_dir_all(self.rules_folder())?;
        }
        if let Some(path) = self.file_that_names_the_plugin()? {
            return Ok(Some(format!("{} still names it", path.display())));
        }
        let is_of_multus =
            |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().contains("multus"));
        if has_cri_o || !self.is_chained || self.configurations()?.iter().any(is_of_multus) {
            return Ok(Some("CRI-O or Multus calls it once more for each pod that has started with it".into()));
        }
        files::remove(&self.bin_dir.join(NAME)).map(|()| None)
    }

    fn ensure_binary(&mut self) -> anyhow::Result<()> {
        const MODE: u32 = 0o755;
        let target = self.bin_dir.join(NAME);
        let found = Stamp::of(&target);
        if found.is_some() && found == self.checked_binary {
            return Ok(());
        }
        let wanted = fs::read(&self.source).with_context(|| format!("cannot read {}", self.source.display()))?;
        let can_be_run = found.is_some_and(|found| found.mode == MODE);
        if !can_be_run || !fs::read(&target).is_ok_and(|content| content == wanted) {
            files::replace(&target, &wanted, MODE)?;
            tracing::info!(path = %target.display(), "installed the plugin's binary");
        }
        self.checked_binary = Stamp::of(&target);
        Ok(())
    }

    /// The files that a runtime looks at. It uses the first.
    fn configurations(&self) -> anyhow::Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for entry in fs::read_dir(&self.net_dir).with_context(|| format!("cannot read {}", self.net_dir.display()))? {
            let path = entry?.path();
            let is_configuration =
                path.extension().is_some_and(|end| end == "conf" || end == "conflist" || end == "json");
            if is_configuration && !path.is_dir() {
                paths.push(path);
            }
        }
        paths.sort();
        Ok(paths)
    }

    fn file_that_names_the_plugin(&self) -> anyhow::Result<Option<PathBuf>> {
        let names_it =
            |path: &PathBuf| fs::read_to_string(path).is_ok_and(|text| text.contains(&format!("\"{NAME}\"")));
        Ok(self.configurations()?.into_iter().find(names_it))
    }

    fn chain_to(&mut self, path: &Path) -> anyhow::Result<State> {
        // A list of our own in its place would go stale while we are away, and break pods that are none of our business.
        if path.extension().is_some_and(|end| end != "conflist") {
            return Ok(State::NotChained(format!("{} is for a single plugin", path.display())));
        }
        let before = fs::read_to_string(path)?;
        let list = List::parse(&before)?;
        if let Some(version) = list.unknown_version() {
            return Ok(State::NotChained(format!("{} is for version {version:?} of CNI", path.display())));
        }
        // In another folder the runtime would not find our binary, and then no pod at all could start.
        let first_type = list.first_type().context("it has no plugins")?;
        ensure!(
            self.bin_dir.join(first_type).symlink_metadata().is_ok(),
            "its plugin {first_type:?} is not in the folder of connectInject.cni.cniBinDir, so that value seems wrong"
        );
        self.ensure_binary()?;
        let after = list.with_ours(&cni_plugin::config(&self.net_dir_on_node.join(NAME)));
        if after != before {
            rewrite(path, &before, &after)?;
            tracing::info!(path = %path.display(), "added the plugin to the node's configuration");
        }
        Ok(State::Installed)
    }

    fn unchain_all_but(&self, in_use: Option<&Path>) -> anyhow::Result<()> {
        // Two names can lead to one file.
        let in_use = in_use.and_then(|path| path.canonicalize().ok());
        for path in self.configurations()? {
            if path.canonicalize().ok() != in_use
                && let Ok(before) = fs::read_to_string(&path)
                && let Ok(list) = List::parse(&before)
                && list.without_ours() != before
            {
                rewrite(&path, &before, &list.without_ours())?;
                tracing::info!(path = %path.display(), "took the plugin out of a configuration");
            }
        }
        Ok(())
    }
}

/// The file keeps its mode and its owner, and a link stays a link. One that has just been written again is left for the
/// next round.
fn rewrite(path: &Path, before: &str, after: &str) -> anyhow::Result<()> {
    let found = fs::metadata(path)?;
    let access = Access { mode: found.mode() & 0o777, user: Some(found.uid()), group: Some(found.gid()) };
    let is_unchanged = || fs::read_to_string(path).is_ok_and(|now| now == before);
    files::replace_if(&path.canonicalize()?, after.as_bytes(), access, is_unchanged)
}
