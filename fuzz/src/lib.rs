//! What the targets share.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::LazyLock;

use farspan::raw::Job;
use farspan::{Options, Team};
use rustix::fs::{MemfdFlags, memfd_create};

/// A job of this process alone, which lasts until the process ends.
pub fn world() -> &'static Team {
    static JOB: LazyLock<Job> = LazyLock::new(|| Job::start(Options::default().ranks(1)).unwrap());
    JOB.world()
}

/// The path of a file in memory that holds `bytes` until the next call.
pub fn file_of(bytes: &[u8]) -> PathBuf {
    static FILE: LazyLock<File> =
        LazyLock::new(|| memfd_create("input", MemfdFlags::CLOEXEC).unwrap().into());
    FILE.write_all_at(bytes, 0).unwrap();
    FILE.set_len(bytes.len() as u64).unwrap();
    format!("/proc/self/fd/{}", FILE.as_raw_fd()).into()
}

/// Takes values from the front of a fuzzer's input. Past its end, all bytes are 0.
pub struct Input<'a>(pub &'a [u8]);

impl Input<'_> {
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    /// A number below `end`, which is at most 256.
    pub fn below(&mut self, end: usize) -> usize {
        usize::from(self.byte()) % end
    }

    /// Any number. Small ones of either sign, and those near a power of two, take the fewest bytes.
    pub fn number(&mut self) -> usize {
        match self.byte() {
            small @ ..0x80 => small.into(),
            0x80 => usize::from_le_bytes(std::array::from_fn(|_| self.byte())),
            // As a count, it makes a product come close to a limit.
            0x81 => (usize::MAX / (1 + self.below(256))).wrapping_add(self.below(3)),
            power @ ..0xc0 => (1_usize << (power & 63)).wrapping_add(self.byte() as i8 as usize),
            negative => negative as i8 as usize,
        }
    }

    /// Fewer than `end` values.
    pub fn list<T>(&mut self, end: usize, mut each: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.below(end)).map(|_| each(self)).collect()
    }
}
