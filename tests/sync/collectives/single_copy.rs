//! Long broadcasts of a pair, which the kernel copies on a node unless it refuses.

use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use farspan::{Error, Op, Result, Team, raw};
use libc::{c_ulong, iovec, pid_t};

use super::model::noise;
use crate::cases;
use crate::support::Suite;
use crate::support::seccomp::forbid;

/// Just too short, just long enough, odd, and with halves that take two system calls each.
const LENGTHS: [usize; 4] = [16 << 10, (16 << 10) + 1, 300_001, 9_000_001];

/// This process's calls of `process_vm_writev`, which only a root makes.
static WRITES: AtomicUsize = AtomicUsize::new(0);
static BEFORE_WRITE: Mutex<Option<fn()>> = Mutex::new(None);

/// Takes the place of the C library's function, and makes the same system call.
#[unsafe(no_mangle)]
unsafe extern "C" fn process_vm_writev(
    pid: pid_t,
    local: *const iovec,
    locals: c_ulong,
    remote: *const iovec,
    remotes: c_ulong,
    flags: c_ulong,
) -> isize {
    WRITES.fetch_add(1, SeqCst);
    BEFORE_WRITE.lock().unwrap().take().inspect(|hook| hook());
    let number = libc::SYS_process_vm_writev;
    // SAFETY: the arguments are the caller's, and the function has the system call's contract.
    unsafe { libc::syscall(number, pid, local, locals, remote, remotes, flags) as isize }
}

/// Bytes that differ for each `seed`, and whose period divides no offset of a half or a piece.
fn pattern(seed: usize, length: usize) -> Vec<u8> {
    let period: Vec<_> = (0..251).map(|index| noise(seed, index) as u8).collect();
    let mut bytes = period.repeat(length.div_ceil(period.len()));
    bytes.truncate(length);
    bytes
}

fn is_on_one_node(world: &Team) -> Result<bool> {
    Ok(world.node_of(0)? == world.node_of(1)?)
}

/// Broadcasts new and unchanged data from both roots. Returns how often they wrote to each other.
fn broadcast_all(world: &Team) -> Result<usize> {
    let before = WRITES.load(SeqCst);
    for length in LENGTHS {
        let mut buffer = vec![7; length + 2];
        for (root, seed) in [(0, 1), (0, 1), (0, 2), (1, 3)] {
            let (data, expected) = (&mut buffer[1..=length], pattern(seed, length));
            if world.rank() == root {
                data.copy_from_slice(&expected);
            }
            world.broadcast(root, data)?;
            assert!(data == expected, "{length} bytes from {root}");
            assert_eq!((buffer[0], buffer[length + 1]), (7, 7));
        }
    }
    let mut writes = [WRITES.load(SeqCst) - before];
    world.all_reduce_in_place(Op::Sum, &mut writes)?;
    Ok(writes[0])
}

/// Whether the ranks share a node, and its kernel lets each of them read the other's memory.
fn kernel_copies(world: &Team) -> Result<bool> {
    let mut byte = 0_u8;
    let local = iovec {
        iov_base: (&raw mut byte).cast(),
        iov_len: 1,
    };
    let all = world.collect(&[std::process::id() as usize, (&raw const WRITES).addr()])?;
    let theirs = &all[2 * (1 - world.rank())..];
    let remote = iovec {
        iov_base: std::ptr::without_provenance_mut(theirs[1]),
        ..local
    };
    // SAFETY: it writes only `byte`.
    let read = || unsafe { libc::process_vm_readv(theirs[0] as pid_t, &local, 1, &remote, 1, 0) };
    let mut is_allowed = [u8::from(is_on_one_node(world)? && read() == 1)];
    world.all_reduce_in_place(Op::Min, &mut is_allowed)?;
    Ok(is_allowed == [1])
}

fn the_kernel_copies_where_it_may(world: &Team) -> Result<()> {
    let expected = match kernel_copies(world)? {
        true => 4 * (1 + 1 + 2),
        false => usize::from(is_on_one_node(world)?),
    };
    assert_eq!(broadcast_all(world)?, expected);
    Ok(())
}

/// Only one half fails, so the other member has to be told.
fn a_refusal_makes_both_use_shared_memory(world: &Team) -> Result<()> {
    let calls = [libc::SYS_process_vm_writev, libc::SYS_process_vm_readv];
    for (refused, call) in calls.into_iter().enumerate() {
        let team = world.split(Some(0), 0)?.unwrap();
        let filtered = || {
            if team.rank() == refused {
                forbid(call);
            }
            broadcast_all(&team)
        };
        let writes = std::thread::scope(|scope| scope.spawn(filtered).join().unwrap())?;
        assert_eq!(writes, usize::from(is_on_one_node(world)?));
    }
    Ok(())
}

/// The CPU reads a page that is mapped only for writing, but the kernel does not pin it for reading.
fn a_partial_copy_is_repeated(world: &Team) -> Result<()> {
    use rustix::mm::{MprotectFlags, mprotect};
    const BYTES: usize = 1 << 20;
    let (mut data, expected) = (memmap2::MmapMut::map_anon(BYTES)?, pattern(0, BYTES));
    if world.rank() == 0 {
        data.copy_from_slice(&expected);
        let end = &mut data[BYTES - BYTES / 4..];
        // SAFETY: the pages are this mapping's, and stay accessible.
        unsafe { mprotect(end.as_mut_ptr().cast(), end.len(), MprotectFlags::WRITE).unwrap() };
    }
    world.broadcast(0, &mut data)?;
    assert!(*data == *expected);
    Ok(())
}

/// The root is about to write when the other member is interrupted, which then reuses its buffer.
fn nothing_is_written_after_an_interruption(world: &Team) -> Result<()> {
    /// A file that the root makes when it is about to write, and the other member removes.
    static MARK: Mutex<Option<PathBuf>> = Mutex::new(None);
    fn mark() -> Option<PathBuf> {
        MARK.lock().unwrap().clone()
    }
    if !kernel_copies(world)? {
        return broadcast_all(world).map(drop);
    }
    let (team, mut name) = (world.split(Some(0), 0)?.unwrap(), [fastrand::u64(..)]);
    world.broadcast(0, &mut name)?;
    *MARK.lock().unwrap() = Some(std::env::temp_dir().join(format!("farspan-{}", name[0])));
    let mut data = vec![world.rank() as u8; 1 << 20];
    if world.rank() == 0 {
        *BEFORE_WRITE.lock().unwrap() = Some(|| {
            std::fs::write(mark().unwrap(), "").unwrap();
            while mark().unwrap().exists() {
                std::thread::yield_now();
            }
            // A member that did not wait for this write would now go ahead.
            std::thread::sleep(Duration::from_millis(50));
        });
        let outcome = team.broadcast(0, &mut data);
        assert!(matches!(outcome, Ok(()) | Err(Error::Mismatch(_))));
        return world.sync();
    }
    raw::set_interrupt_check(|| mark().is_some_and(|mark| std::fs::remove_file(mark).is_ok()));
    assert!(matches!(team.broadcast(0, &mut data), Err(Error::Io(_))));
    data.fill(2);
    world.sync()?;
    assert!(data == vec![2; data.len()]);
    Ok(())
}

pub fn suite() -> Suite {
    let all = cases![
        the_kernel_copies_where_it_may,
        a_refusal_makes_both_use_shared_memory,
        a_partial_copy_is_repeated,
        nothing_is_written_after_an_interruption,
    ];
    Suite::cases("single_copy", &[2], all)
}
