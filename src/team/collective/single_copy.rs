//! A broadcast between two members of one node, which the kernel copies from buffer to buffer.
//!
//! Through shared memory every byte is copied twice, by one member after the other. Here the root
//! writes the first half with `process_vm_writev` while the other member reads the second with
//! `process_vm_readv`. They meet before, to exchange addresses, and after, to learn whether the
//! kernel did both. Larger teams keep to the shared buffer, which one copy fills for all readers.

use std::hint::black_box;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use bytemuck::{Pod, Zeroable};

use super::{PAGE, Phase, pieces};
use crate::Result;
use crate::access::BytesMut;
use crate::progress::Wakeup;

/// Up to here, a system call and a second meeting cost as much as the second copy.
const SHORT_BYTES: usize = 16 << 10;
/// A fresh page goes to the NUMA node of whoever writes it first, so the owner of a longer buffer
/// touches the root's half. A shorter one stays in cache wherever its pages are.
const PLACED_BYTES: usize = 512 << 10;
/// The most that one system call copies, and so the most that a failing member has to wait for.
const PIECE_BYTES: usize = 4 << 20;

/// The bits of a member's guard word. It sets this one while it copies.
const COPYING: u64 = 1;
/// The other member sets this one when it leaves with an error, after which its buffer may be freed.
const REVOKED: u64 = 2;

/// Where a member's data is.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RemoteBuffer {
    address: u64,
    process: ProcessId,
}

/// A pid, which names another process in any other namespace. Zeros say that a member declines.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ProcessId {
    pid: u32,
    namespace: u32,
}

impl ProcessId {
    /// This process's, unless it should keep to shared memory.
    fn own() -> Option<Self> {
        // Valgrind does not see another process's writes, and would report them as uninitialised.
        let preloaded = std::env::var_os("LD_PRELOAD").unwrap_or_default();
        if preloaded.to_string_lossy().contains("vgpreload") {
            return None;
        }
        let namespace = std::fs::metadata("/proc/self/ns/pid").ok()?;
        Some(Self {
            pid: std::process::id(),
            namespace: namespace.ino().try_into().ok()?,
        })
    }
}

impl RemoteBuffer {
    /// Copies `range` of `own` to the same range of this buffer if `is_write`, or else from it, and
    /// says whether the kernel did.
    ///
    /// # Safety
    /// This buffer is as long as `own`, and its process lends it until the call returns.
    unsafe fn copy(self, own: BytesMut, range: Range<usize>, is_write: bool) -> bool {
        let local = libc::iovec {
            iov_base: own.slice(range.clone()).as_ptr().cast(),
            iov_len: range.len(),
        };
        let remote = libc::iovec {
            iov_base: std::ptr::without_provenance_mut(self.address as usize + range.start),
            ..local
        };
        let copy = match is_write {
            true => libc::process_vm_writev,
            false => libc::process_vm_readv,
        };
        // SAFETY: `slice` has checked the range against `own`, so it is within both buffers.
        let copied = unsafe { copy(self.process.pid as libc::pid_t, &local, 1, &remote, 1, 0) };
        copied == range.len() as isize
    }
}

impl Phase<'_> {
    /// Broadcasts `data` if that suits this method and the kernel allows it, and says whether it
    /// has. Both members get the same answer, and after one refusal the team does not ask again.
    #[inline]
    pub(super) fn try_single_copy(&self, is_root: bool, data: &mut [u8]) -> Result<bool> {
        let is_pair = self.is_on_one_node() && self.levels.node.size() == 2;
        if data.len() <= SHORT_BYTES || !is_pair || self.schedule.single_copy_refused.get() {
            return Ok(false);
        }
        let is_copied = self.copy_halves(is_root, data);
        let is_copied = is_copied.or_else(|error| self.revoke_buffer().and(Err(error)))?;
        self.schedule.single_copy_refused.set(!is_copied);
        Ok(is_copied)
    }

    fn copy_halves(&self, is_root: bool, data: &mut [u8]) -> Result<bool> {
        let (me, half) = (self.levels.node.me(), data.len() / 2);
        if !is_root && data.len() > PLACED_BYTES {
            (data[..half].iter_mut().step_by(PAGE)).for_each(|byte| *byte = black_box(*byte));
        }
        let data = BytesMut::from(data);
        let address = data.as_ptr().expose_provenance() as u64;
        let process = *(self.schedule.process).get_or_init(|| ProcessId::own().unwrap_or_default());
        let step = self.begin(size_of::<RemoteBuffer>());
        (self.own_buffer(step)).write(0, RemoteBuffer { address, process });
        self.meet(step)?;
        let theirs: RemoteBuffer = self.buffer(1 - me, step).read(0);
        if process.namespace == 0 || process.namespace != theirs.process.namespace {
            return Ok(false);
        }

        // Cutting the destination at a page keeps each CPU's stores and prefetches to its own half.
        let destination = if is_root { theirs.address } else { address } as usize;
        let cut = (destination + half + PAGE / 2) / PAGE * PAGE - destination;
        let share = if is_root { 0..cut } else { cut..data.len() };
        let guard = self.guard_word(me);
        let is_copied = pieces(share.len(), PIECE_BYTES).all(|piece| {
            let range = share.start + piece.start..share.start + piece.end;
            let is_lent = guard.fetch_or(COPYING, Acquire) & REVOKED == 0;
            // SAFETY: members in the same call have equal lengths. The other stays in it until the
            // next meeting, or else until it has set `REVOKED` and seen `COPYING` clear.
            let is_copied = is_lent && unsafe { theirs.copy(data, range, is_root) };
            guard.fetch_and(!COPYING, Release);
            is_copied
        });
        let step = self.begin(1);
        self.own_buffer(step).write(0, u8::from(is_copied));
        self.meet(step)?;
        Ok(is_copied && self.buffer(1 - me, step).read::<u8>(0) != 0)
    }

    /// Returns once the other member has stopped copying, and will not start again.
    #[cold]
    fn revoke_buffer(&self) -> Result<()> {
        let other = 1 - self.levels.node.me();
        let guard = self.guard_word(other);
        guard.fetch_or(REVOKED, AcqRel);
        let what = || format!("rank {} to copy {}", self.world_rank(other), self.call);
        let has_stopped = || guard.load(Acquire) & COPYING == 0;
        (self.context.runtime().waiter).until(Wakeup::Silent, &what, has_stopped)
    }
}
