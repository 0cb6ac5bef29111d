//! The plugin's files on a node. The binary comes first and goes last, so that no configuration names a missing one.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use moorline_model::contract::cni_plugin::{self, NAME};

use crate::{
    files,
    network_config::{List, list_of_one},
};

/// A single plugin's file cannot have a second plugin, so a list is made beside it. With this ending it sorts before that
/// file, and a runtime takes the first.
const OWN_LIST: &str = "-moorline.conflist";

pub struct Installation {
    /// The plugin in our image.
    source: PathBuf,
    bin_dir: PathBuf,
    net_dir: PathBuf,
    /// That folder as the node sees it.
    net_dir_on_node: PathBuf,
    /// With `false` the runtime's configuration is left alone, as Multus calls the plugin.
    is_chained: bool,
    /// The inode, size, mode and time of the binary when it was last found right.
    checked_binary: Option<(u64, u64, u32, i64, i64)>,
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
    pub fn ensure(&mut self) -> anyhow::Result<()> {
        let chained = self.ensure_binary().and_then(|()| if self.is_chained { self.chain() } else { Ok(None) });
        let unchained = self.unchain_all_but(chained.as_ref().ok().and_then(Option::as_deref));
        chained.and(unchained)
    }

    pub fn remove_from_configuration(&self) -> anyhow::Result<()> {
        self.unchain_all_but(None)
    }

    pub fn remove_files(&self) -> anyhow::Result<()> {
        files::remove(&self.bin_dir.join(NAME))?;
        if self.rules_folder().exists() {
            fs::remove_dir_all(self.rules_folder())?;
        }
        Ok(())
    }

    fn ensure_binary(&mut self) -> anyhow::Result<()> {
        const MODE: u32 = 0o755;
        let target = self.bin_dir.join(NAME);
        let state = || {
            let found = fs::metadata(&target).ok()?;
            Some((found.ino(), found.size(), found.mode() & 0o777, found.mtime(), found.mtime_nsec()))
        };
        if self.checked_binary.is_some() && state() == self.checked_binary {
            return Ok(());
        }
        let wanted = fs::read(&self.source).with_context(|| format!("cannot read {}", self.source.display()))?;
        let can_be_run = state().is_some_and(|(_, _, mode, ..)| mode == MODE);
        if !can_be_run || !fs::read(&target).is_ok_and(|found| found == wanted) {
            files::replace(&target, &wanted, MODE)?;
            tracing::info!(path = %target.display(), "installed the plugin's binary");
        }
        self.checked_binary = state();
        Ok(())
    }

    /// The files that a runtime looks at, in its order.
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

    /// Adds the plugin to the configuration that the runtime uses, and gives that file.
    fn chain(&self) -> anyhow::Result<Option<PathBuf>> {
        let first = self.configurations()?.into_iter().find(|path| !is_own_list(path));
        let first =
            first.context("the node has no network configuration yet, or connectInject.cni.cniNetDir is wrong")?;
        self.chain_to(&first).map(Some).with_context(|| format!("cannot add the plugin to {}", first.display()))
    }

    fn chain_to(&self, first: &Path) -> anyhow::Result<PathBuf> {
        let mut text = fs::read_to_string(first)?;
        let mut path = first.to_owned();
        let mut before = Some(text.clone());
        if first.extension().is_some_and(|end| end != "conflist") {
            let single = list_of_one(&text)?;
            path = first.with_file_name(format!("{}{OWN_LIST}", first.file_stem().unwrap_or_default().display()));
            before = fs::read_to_string(&path).ok();
            // Others may have added their own plugins to our list.
            let is_current =
                |ours: &String| List::parse(ours).is_ok_and(|list| list.first_plugin() == Some(&single["plugins"][0]));
            text = before.clone().filter(is_current).unwrap_or_else(|| format!("{single:#}\n"));
        }

        let list = List::parse(&text)?;
        // In another folder the runtime would not find our binary, and then no pod at all could start.
        let first_type = list.other_types().next().unwrap_or_default();
        ensure!(
            self.bin_dir.join(first_type).symlink_metadata().is_ok(),
            "its plugin {first_type:?} is not in the folder of connectInject.cni.cniBinDir, so that value seems wrong"
        );
        let after = list.with_ours(&cni_plugin::config(&self.net_dir_on_node.join(NAME)))?;
        if before.as_ref() != Some(&after) {
            rewrite(&path, before.as_deref(), &after, first)?;
            tracing::info!(path = %path.display(), "added the plugin to the node's configuration");
        }
        Ok(path)
    }

    fn unchain_all_but(&self, in_use: Option<&Path>) -> anyhow::Result<()> {
        let configurations = self.configurations()?;
        // Two names can lead to one file.
        let in_use = in_use.and_then(|path| path.canonicalize().ok());
        for path in configurations.iter().filter(|path| in_use.is_none() || path.canonicalize().ok() != in_use) {
            if is_own_list(path) {
                files::remove(path)?;
            } else if let Ok(before) = fs::read_to_string(path)
                && let Ok(list) = List::parse(&before)
                && list.without_ours() != before
            {
                rewrite(path, Some(&before), &list.without_ours(), path)?;
                tracing::info!(path = %path.display(), "took the plugin out of a configuration");
            }
        }
        Ok(())
    }
}

fn is_own_list(path: &Path) -> bool {
    path.to_string_lossy().ends_with(OWN_LIST)
}

/// Gives the file the mode of `like`. One that its owner has just written again is left for the next round.
fn rewrite(path: &Path, before: Option<&str>, after: &str, like: &Path) -> anyhow::Result<()> {
    let mode = fs::metadata(like)?.mode() & 0o777;
    // A link stays a link.
    let target = path.canonicalize().unwrap_or_else(|_| path.into());
    files::replace_if(&target, after.as_bytes(), mode, || fs::read_to_string(path).ok().as_deref() == before)
}
