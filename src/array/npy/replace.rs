//! Replacing a file only once its successor, which several ranks write, is complete.

use std::cell::Cell;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crate::boot::prepare_descriptors;

pub(super) struct Replacement {
    target: PathBuf,
    draft: PathBuf,
    /// Whether this rank must remove the draft if the save fails.
    owns_draft: Cell<bool>,
}

impl Replacement {
    pub(super) fn random_tag() -> u64 {
        RandomState::new().hash_one(())
    }

    /// Ranks that give the same `tag` name the same draft.
    pub(super) fn new(path: &Path, tag: u64) -> io::Result<Self> {
        // Writing through a symbolic link keeps the link.
        let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        match fs::metadata(&target) {
            Ok(old) if !old.is_file() => Err(io::Error::other("it is not a regular file")),
            Ok(old) if old.permissions().readonly() => Err(io::Error::new(
                io::ErrorKind::PermissionDenied,
                "it is read-only",
            )),
            _ => Ok(Self {
                draft: target.with_file_name(format!("farspan-{tag:016x}.partial")),
                target,
                owns_draft: Cell::new(false),
            }),
        }
    }

    /// For one rank to call, before any opens the draft.
    pub(super) fn create(&self, header: &[u8]) -> io::Result<()> {
        // The data of a private file must not show in its draft.
        let mode = if self.target.exists() { 0o600 } else { 0o666 };
        prepare_descriptors();
        let mut options = File::options();
        let mut file = (options.write(true).create_new(true).mode(mode)).open(&self.draft)?;
        self.owns_draft.set(true);
        file.write_all(header)
    }

    pub(super) fn open(&self) -> io::Result<File> {
        prepare_descriptors();
        let opened = File::options().write(true).open(&self.draft);
        opened.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => io::Error::new(
                error.kind(),
                "this rank does not see the directory that rank 0 writes to",
            ),
            _ => error,
        })
    }

    /// For the rank that created the draft.
    pub(super) fn finish(self) -> io::Result<()> {
        if let Ok(old) = fs::metadata(&self.target) {
            fs::set_permissions(&self.draft, old.permissions())?;
        }
        fs::rename(&self.draft, &self.target)?;
        self.owns_draft.set(false);
        Ok(())
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        if self.owns_draft.get() {
            let _ = fs::remove_file(&self.draft);
        }
    }
}
