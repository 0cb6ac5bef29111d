//! Changes files on the node so that no reader, and no reboot, ever meets half of one.

use std::{
    fs::{self, Permissions},
    io::{ErrorKind, Write},
    os::unix::fs::{PermissionsExt, fchown},
    path::Path,
};

use anyhow::Context;

/// Who may use a file. Without a user or a group it gets ours.
pub(crate) struct Access {
    pub mode: u32,
    pub user: Option<u32>,
    pub group: Option<u32>,
}

pub(crate) fn replace(path: &Path, content: &[u8], mode: u32) -> anyhow::Result<()> {
    replace_if(path, content, Access { mode, user: None, group: None }, || true)
}

/// `is_still_due` is asked at the last moment. A runtime passes over the draft, whose name has no ending.
pub(crate) fn replace_if(
    path: &Path,
    content: &[u8],
    access: Access,
    is_still_due: impl Fn() -> bool,
) -> anyhow::Result<()> {
    let write = || -> anyhow::Result<()> {
        let folder = path.parent().context("it is in no folder")?;
        let mut draft = tempfile::Builder::new().prefix(".moorline-").tempfile_in(folder)?;
        draft.write_all(content)?;
        fchown(draft.as_file(), access.user, access.group)?;
        draft.as_file().set_permissions(Permissions::from_mode(access.mode))?;
        draft.as_file().sync_all()?;
        if !is_still_due() {
            return Ok(());
        }
        // A binary cannot be run while it is open for writing.
        draft.into_temp_path().persist(path)?;
        Ok(fs::File::open(folder)?.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// A file that is not there counts as removed.
pub(crate) fn remove(path: &Path) -> anyhow::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(error).with_context(|| format!("cannot remove {}", path.display()))
        }
        _ => Ok(()),
    }
}
