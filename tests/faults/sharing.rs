//! What a rank shares with its neighbours and its program: memory, descriptor numbers and address
//! space.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use farspan::{Error, Options, Result, Team};
use rustix::process::Resource;

use crate::check::{self, Check};
use crate::support::{self, Job};

pub const NOBODY: u32 = 65534;
const ROUTES: &[&str] = &["shm", "tcp", "mixed"];

pub fn checks() -> Vec<Check> {
    vec![
        Check::new("not_dumpable", 3, &["shm", "mixed"], not_dumpable),
        Check::new("no_unix_sockets::in_one_rank", 4, &["shm"], || {
            refusing(2, libc::SYS_socket, [0, 0, 1, 0])
        })
        .judged_by(warns_once),
        Check::new(
            "no_unix_sockets::first_rank_cannot_send",
            4,
            &["shm"],
            || refusing(0, libc::SYS_connect, [0, 1, 1, 1]),
        )
        .judged_by(warns_once),
        Check::new("closed_streams", 3, ROUTES, closed_streams),
        Check::new("free_core", 3, &["mixed"], free_core),
        Check::new(
            "address_space::is_shared",
            3,
            ROUTES,
            address_space_is_shared,
        ),
        Check::new(
            "address_space::full_in_one_rank",
            3,
            &["shm"],
            full_in_one_rank,
        ),
        Check::new(
            "address_space::full_in_a_server",
            4,
            &["mixed"],
            full_in_a_server,
        )
        .judged_by(|job| {
            let outcome = job.run();
            outcome.assert_failed(&["rank 0: panicked in ", "ulimit -v"]);
            assert!(!outcome.stdout.contains("unwound"), "{outcome}");
        }),
        Check::new("late_rank", 2, &["shm"], late_rank)
            .with("FARSPAN_TIMEOUT", "1")
            .judged_by(|job| {
                let phrases = ["rank 0: timed out", "all ranks to start the job"];
                job.run().assert_failed(&phrases)
            }),
    ]
}

/// Each rank adds to the next one's word, and has a pointer to just those of its own node.
pub fn ring(world: &Team) -> Result<()> {
    let (word, me) = (world.allocate::<u64>(1)?, world.rank());
    world.accumulate(word.at((me + 1) % world.size(), 0)?, 1, &[7])?;
    world.barrier()?;
    for rank in 0..world.size() {
        assert_eq!(world.get_value(word.at(rank, 0)?)?, 7);
        let is_neighbour = world.node_of(rank)? == world.node_of(me)?;
        assert_eq!(word.as_ptr(rank).is_some(), is_neighbour);
    }
    Ok(())
}

fn own_rank() -> Option<usize> {
    check::place().map(|place| place[0])
}

fn not_dumpable() {
    if own_rank().is_some() {
        // SAFETY: both calls take plain numbers. Root could open any process's descriptors; for
        // other users the first call fails, and changes nothing.
        unsafe {
            libc::setuid(NOBODY);
            assert_eq!(libc::prctl(libc::PR_SET_DUMPABLE, 0), 0);
        }
    }
    check::run(ring);
}

/// A sandbox forbids `culprit` every Unix socket, or just sending over one, which must give `nodes`.
fn refusing(culprit: usize, call: libc::c_long, nodes: [usize; 4]) {
    if own_rank() == Some(culprit) {
        forbid(call);
    }
    let main = |world: &Team| {
        assert_eq!(world.size(), nodes.len());
        assert_eq!([0, 1, 2, 3].map(|rank| world.node_of(rank).unwrap()), nodes);
        ring(world)
    };
    farspan::run(main).expect("the job starts");
}

/// Makes `socket` fail for the Unix family, or `connect` for addresses longer than the Internet's.
fn forbid(call: libc::c_long) {
    let test = match call {
        libc::SYS_socket => (0, libc::BPF_JEQ, libc::AF_UNIX as u32),
        _ => (2, libc::BPF_JGT, size_of::<libc::sockaddr_in6>() as u32),
    };
    crate::support::seccomp::forbid_if(call, Some(test)).unwrap();
}

fn warns_once(job: Job) {
    let outcome = job.run();
    outcome.assert_passed();
    let warnings: Vec<&str> = outcome.stderr.lines().collect();
    let explains = |line: &str| line.contains("separate nodes") && line.contains("not permitted");
    assert!(warnings.len() == 1 && explains(warnings[0]), "{outcome}");
}

fn close_standard_streams() {
    // SAFETY: Rust's standard streams tolerate it, and nothing else owns these numbers.
    (0..3).for_each(|stream| _ = unsafe { libc::close(stream) });
}

/// Whether one of the three numbers is anything but closed, or a placeholder that takes no data.
fn a_stream_is_usable() -> bool {
    // SAFETY: the call only reads a descriptor's flags, and a closed one gives -1.
    (0..3).any(|stream| unsafe { libc::fcntl(stream, libc::F_GETFL) } & libc::O_PATH == 0)
}

/// The streams are closed before the job, and again before each thing that opens descriptors later.
fn closed_streams() {
    if own_rank().is_none() {
        return check::run(ring);
    }
    let saved = [1, 2].map(|stream| {
        // SAFETY: the call only makes a new descriptor.
        (stream, unsafe { libc::fcntl(stream, libc::F_DUPFD, 100) })
    });
    let file = |kind| {
        std::env::temp_dir().join(format!(
            "farspan-{}.{kind}",
            std::os::unix::process::parent_id()
        ))
    };
    let main = |world: &Team| {
        support::assert_world(world);
        // While the streams are being closed, no rank may be opening anything.
        let close_again = || -> Result<()> {
            world.barrier()?;
            close_standard_streams();
            world.barrier()
        };
        let word = world.allocate::<u64>(1)?;
        close_again()?;
        let context = world.new_context();
        (0..3).try_for_each(|rank| context.fetch_add(word.at(rank, 0)?, 1).map(drop))?;
        close_again()?;
        #[cfg(feature = "array")]
        {
            use farspan::array::{GlobalArray, Order};
            let array = GlobalArray::<f64, _>::new(world, [300, 300])?;
            close_again()?;
            array.save_npy(file("npy"), Order::RowMajor)?;
            close_again()?;
        }
        assert_eq!(context.get_value(word.at(0, 0)?)?, 3);
        close_again()
    };
    close_standard_streams();
    let is_over = AtomicBool::new(false);
    let (outcome, was_usable) = std::thread::scope(|scope| {
        // Files are open only briefly, so this looks all the time.
        let watcher = scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) && !a_stream_is_usable() {
                std::thread::yield_now();
            }
            !is_over.load(Ordering::Relaxed)
        });
        let outcome = Options::from_env().and_then(|options| options.trace(file("json")).run(main));
        is_over.store(true, Ordering::Relaxed);
        (outcome, watcher.join().unwrap())
    });
    for &(stream, copy) in &saved {
        // SAFETY: the stream's number is closed or holds a placeholder, which nothing owns.
        unsafe { libc::dup2(copy, stream) };
    }
    ["npy", "json"]
        .into_iter()
        .for_each(|kind| _ = std::fs::remove_file(file(kind)));
    outcome.expect("the job starts");
    assert!(!was_usable, "the library opened descriptor 0, 1 or 2");
}

const LIMIT: usize = 1 << 30;

/// What `ulimit -v` leaves, less a margin for rounding and for the test itself.
fn address_space_left() -> usize {
    LIMIT - 1024 * support::status_kib("VmSize") - (24 << 20)
}

fn malloc(bytes: usize) -> Option<Vec<u8>> {
    let mut memory = Vec::new();
    memory.try_reserve_exact(bytes).ok()?;
    Some(std::hint::black_box(memory))
}

/// Windows and `malloc` can each have all the address space that the other does not use.
fn address_space_is_shared() {
    check::set_limit(Resource::As, LIMIT as u64, LIMIT as u64);
    // Else each new thread reserves 64 MiB at its first `malloc`, at a time that nobody knows.
    // SAFETY: the call takes plain numbers.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    check::run(|world| {
        ring(world)?;
        let left = world.collect(&[address_space_left()])?;
        let left = left.into_iter().min().expect("a rank");
        assert!(left > LIMIT * 3 / 4, "start-up has left only {left} bytes");
        for share in [left, left / 4] {
            assert!(malloc(left).is_some());
            // Only rank 1 has a part, so that all of its node, and nobody else, maps `share`.
            let window = world.allocate::<u8>(if world.rank() == 1 { share } else { 0 })?;
            world.accumulate(window.at(1, share - 1)?, 1, &[1])?;
            world.barrier()?;
            assert_eq!(world.get_value(window.at(1, share - 1)?)?, 3);
            assert!(malloc(left - share).is_some());
            world.free(window)?;
        }
        assert!(malloc(left).is_some());
        Ok(())
    });
}

/// A rank whose own memory leaves no room for a neighbour's part makes all get an error.
fn full_in_one_rank() {
    if own_rank() == Some(2) {
        check::set_limit(Resource::As, LIMIT as u64, LIMIT as u64);
    }
    check::run(|world| {
        let own = (world.rank() == 2).then(|| malloc(address_space_left()).expect("room"));
        let len = if world.rank() == 1 { 64 << 20 } else { 0 };
        let refusal = world.allocate::<u8>(len).map(drop).unwrap_err();
        let explained = refusal.to_string().contains("ulimit -v");
        assert!(
            matches!(refusal, Error::OutOfMemory(_)) && explained,
            "{refusal}"
        );
        drop(own);
        assert_eq!(world.get_value(world.allocate::<u8>(len)?.at(1, 0)?)?, 0);
        Ok(())
    });
}

/// Rank 0 serves a window that it has no room to map, most likely from within its own gets. If that
/// unwound, their buffers would be freed while they are under way.
fn full_in_a_server() {
    if own_rank() == Some(0) {
        check::set_limit(Resource::As, LIMIT as u64, LIMIT as u64);
    }
    check::run(|world| {
        let (far, last) = (world.allocate::<u8>(1 << 20)?, world.size() - 1);
        let Some(team) = world.split((world.rank() != 0).then_some(0), 0)? else {
            let gets = || -> Result<()> {
                loop {
                    world.get(far.at(last, ..)?, &mut vec![0; 1 << 20])?;
                }
            };
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(gets));
            println!("unwound");
            return Ok(());
        };
        let window = team.allocate::<u8>(if team.rank() == 0 {
            LIMIT - (1 << 20)
        } else {
            0
        })?;
        team.put_value(window.at(0, 0)?, 1)?;
        team.barrier()
    });
}

fn late_rank() {
    if own_rank() == Some(1) {
        std::thread::sleep(Duration::from_secs(100));
    }
    check::run(ring);
}

/// All ranks are bound to one of the launcher's cores. The first server takes the others, serves
/// from there while its rank computes, and sleeps when the job is idle.
fn free_core() {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
    let (mut free, mut own) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    if check::place().is_some() {
        let first = (0..).find(|&core| free.is_set(core)).unwrap();
        free.unset(first);
        own.set(first);
        sched_setaffinity(None, &own).unwrap();
    }
    check::run(|world| {
        let (window, rounds) = (world.allocate::<u64>(1)?, 500);
        for round in 0..rounds * u64::from(world.rank() == 2) {
            assert_eq!(world.fetch_add(window.at(0, 0)?, 1)?, round);
        }
        while world.fetch_add(window.at(0, 0)?, 0)? < rounds {
            std::thread::sleep(Duration::from_millis(5));
        }
        world.barrier()?;
        let status = || support::engine_status().expect("an engine");
        assert!(check::within(check::DEADLINE, || status().contains("(sleeping)")));
        let thread = status()
            .split_once("\nPid:\t")
            .unwrap()
            .1
            .lines()
            .next()
            .unwrap()
            .parse();
        let cores = sched_getaffinity(rustix::process::Pid::from_raw(thread.unwrap())).unwrap();
        let needed = [1, u32::MAX, 2][world.rank()];
        assert!(cores == if free.count() >= needed { free } else { own });
        Ok(())
    });
}
