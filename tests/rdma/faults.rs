//! Settings, and jobs that lack something.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use farspan::{
    Compare, Error, Layout, Link, Operation, Options, Rdma, Result, Route, Team, Window, raw,
};
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::direct::pattern;
use crate::support::{self, Job};

pub fn options(rdma: Rdma) -> Options {
    Options::from_env().expect("valid settings").rdma(rdma)
}

/// Has rank 0 and the last move `rows` words to each other, and returns the route that they took.
pub fn exchange(world: &Team, window_len: usize, rows: usize) -> Result<Route> {
    support::assert_world(world);
    let (window, last) = (world.allocate::<u64>(window_len)?, world.size() - 1);
    let layout = Layout::new(world.rank(), [rows], [world.size() as isize])?;
    let remote = window.at(
        if world.node_of(world.rank())? == 0 {
            last
        } else {
            0
        },
        &layout,
    )?;
    let (values, mut back) = (pattern(world.rank() as u64, rows), vec![0; rows]);
    world.put(remote, &values)?;
    world.accumulate(remote, 0, &values)?;
    world.get(remote, &mut back)?;
    assert_eq!(back, values);
    Ok(world.explain(Operation::Get, remote, &back)?.route)
}

pub fn route(options: Options, rows: usize) -> Result<Route> {
    options.run(|world| exchange(world, 1000, rows))
}

#[track_caller]
pub fn assert_refused<T>(outcome: Result<T>, phrases: &[&str]) {
    let error = outcome.err().expect("a refusal").to_string();
    assert!(
        phrases.iter().all(|phrase| error.contains(phrase)),
        "{error}"
    );
}

pub fn settings_choose() {
    let port_of = |options: Options| options.run(|world| Ok(raw::rdma_port(world)));
    let (device, port, gid) = port_of(options(Rdma::Auto))
        .unwrap()
        .expect("auto uses RDMA");
    let named = options(Rdma::Require)
        .rdma_device(format!("{device}:{port}"))
        .rdma_gid_index(gid)
        .rdma_pkey(0x7fff);
    assert_eq!(route(named.rdma_crossover(8), 100).unwrap(), Route::Rdma);
    let link_only = options(Rdma::Off).link(Link::Verbs);
    assert_eq!(route(link_only, 2).unwrap(), Route::Server);

    let unknown = port_of(options(Rdma::Auto).rdma_device("none0"));
    assert_refused(
        unknown,
        &["FARSPAN_RDMA_DEVICE=\"none0\"", &format!("{device}:{port}")],
    );
    let unset = port_of(options(Rdma::Require).rdma_gid_index(255));
    assert_refused(unset, &["FARSPAN_RDMA=require", "no GID 255"]);
    let level = port_of(options(Rdma::Auto).rdma_sl(16));
    assert_refused(level, &["FARSPAN_RDMA_SL=\"16\"", "0 to 15"]);
    let key = port_of(options(Rdma::Auto).rdma_pkey(0x8000));
    assert_refused(key, &["FARSPAN_RDMA_PKEY=\"0x8000\"", "0x1 to 0xffff"]);
}

fn await_stop(process: &i32) -> Result<()> {
    while !std::fs::read_to_string(format!("/proc/{process}/status"))?.contains("(stopped)") {
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

/// Messages that find no receive wait for as long as their target is stopped.
pub fn a_server_may_be_stopped(world: &Team) -> Result<()> {
    const LEN: usize = 40_000;
    let (mut window, last) = (world.allocate::<u64>(LEN)?, world.size() - 1);
    let (mut processes, values) = (vec![0; world.size()], pattern(1, LEN));
    world.fcollect(&[std::process::id() as i32], &mut processes)?;
    if world.rank() == 0 {
        let (remote, server) = (window.at(last, ..)?, Pid::from_raw(processes[last]));
        let signal = |it| kill_process(server.expect("a pid"), it).expect("a rank of this job");
        world.accumulate(remote, 1, &values)?;
        signal(Signal::STOP);
        await_stop(&processes[last])?;
        std::thread::scope(|scope| {
            scope.spawn(|| {
                // This is far longer than a finite number of tries would last.
                std::thread::sleep(Duration::from_millis(500));
                signal(Signal::CONT);
            });
            world.accumulate(remote, 2, &values)
        })?;
    }
    world.with_local(&mut window, |own| {
        assert!(world.rank() != last || own.iter().zip(values).all(|(&got, it)| got == 3 * it));
    })
}

/// With every thread of the other processes stopped, only the adapter can be at work.
pub fn the_target_may_be_stopped(world: &Team) -> Result<()> {
    const LEN: usize = 40_000;
    let window = world.allocate::<u64>(LEN)?;
    let mut processes = vec![0; world.size()];
    world.fcollect(&[std::process::id() as i32], &mut processes)?;
    if world.rank() == 0 {
        let remote = window.at(world.size() - 1, ..)?;
        let (values, mut back) = (pattern(1, LEN), vec![0; LEN]);
        let signal_all = |signal| {
            let others = processes[1..].iter().flat_map(|&id| Pid::from_raw(id));
            others.for_each(|id| kill_process(id, signal).expect("a rank of this job"));
        };
        world.get(remote, &mut back)?;
        signal_all(Signal::STOP);
        processes[1..].iter().try_for_each(await_stop)?;
        world.put(remote, &values)?;
        world.fence_all()?;
        world.get(remote, &mut back)?;
        signal_all(Signal::CONT);
        assert!(back == values);
    }
    world.barrier()
}

fn limit_locked_memory(bytes: u64) {
    let mut sets = capabilities(None).expect("the capabilities");
    sets.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, sets).expect("dropping one");
    let (current, maximum) = (Some(bytes), Some(bytes));
    setrlimit(Resource::Memlock, Rlimit { current, maximum }).expect("a lower limit");
}

/// Gives this thread a view of the files in which there are no devices.
fn hide_devices() {
    let (none, private) = (std::ptr::null(), libc::MS_REC | libc::MS_PRIVATE);
    let (tmpfs, devices) = (c"tmpfs".as_ptr(), c"/dev/infiniband".as_ptr());
    // SAFETY: C strings, and the mounts are in a new namespace.
    let hidden = unsafe {
        libc::unshare(libc::CLONE_NEWNS) == 0
            && libc::mount(none, c"/".as_ptr(), none, private, none.cast()) == 0
            && libc::mount(tmpfs, devices, tmpfs, 0, none.cast()) == 0
    };
    assert!(hidden, "{}", std::io::Error::last_os_error());
}

/// The last rank alone is short of things, and all must come to the same verdict.
pub fn lack_memory_then_a_device() {
    let is_last = options(Rdma::Off)
        .run(|world| Ok(world.rank() == world.size() - 1))
        .unwrap();
    let remedy = ["FARSPAN_RDMA=require", "rank 2", "`ulimit -l unlimited`"];

    is_last.then(|| limit_locked_memory(4 << 20));
    let falls_back = |world: &Team| {
        let to_last = world.node_of(world.rank())? == 0;
        for _ in 0..2 {
            let expected = if to_last { Route::Server } else { Route::Rdma };
            assert_eq!(exchange(world, 1 << 20, 2)?, expected);
        }
        assert_eq!(exchange(world, 1000, 2)?, Route::Rdma);
        // Neither can this buffer be registered, nor the pool grow as far as it would.
        const LEN: usize = 1 << 18;
        let window = world.allocate::<u64>(if is_last { LEN - (1 << 15) } else { LEN })?;
        if is_last {
            let (mut buffer, values) = (world.buffer::<u64>(2 * LEN)?, pattern(1, LEN));
            world.put(window.at(0, ..)?, &values)?;
            world.get(window.at(0, ..)?, &mut buffer[LEN..])?;
            assert!(buffer[LEN..] == values);
        }
        Ok(())
    };
    options(Rdma::Auto).run(falls_back).unwrap();
    let refuses = |world: &Team| {
        let refusal = world.allocate::<u64>(1 << 20);
        assert!(matches!(refusal, Err(Error::OutOfMemory(_))));
        assert_refused(refusal, &remedy);
        exchange(world, 1000, 2)
    };
    assert_eq!(options(Rdma::Require).run(refuses).unwrap(), Route::Rdma);

    is_last.then(|| limit_locked_memory(64 << 10));
    assert_eq!(route(options(Rdma::Auto), 2).unwrap(), Route::Server);
    assert_refused(route(options(Rdma::Require), 2), &remedy);

    hide_devices();
    assert_eq!(route(options(Rdma::Auto), 2).unwrap(), Route::Server);
    assert_refused(
        route(options(Rdma::Require), 2),
        &["no RDMA device", "ibv_devinfo"],
    );
}

pub fn judge_warnings(job: Job) {
    let outcome = job.run();
    outcome.assert_passed();
    let warnings: Vec<&str> = outcome
        .stderr
        .lines()
        .filter(|line| line.contains("warning"))
        .collect();
    let [window, job] = warnings[..] else {
        panic!("expected two warnings: {outcome}");
    };
    assert!(
        window.contains("8388608 bytes of rank 2 cannot be registered"),
        "{window}"
    );
    assert!(
        job.contains("not using RDMA") && job.contains("the limit is 64 KiB"),
        "{job}"
    );
}

/// Has the kernel destroy this process's queue pairs, unknown to libibverbs and to the other ends.
fn destroy_own_queue_pairs() {
    /// `IB_USER_VERBS_CMD_DESTROY_QP` of `<rdma/ib_user_verbs.h>`, of 6 words with an answer of 1.
    const HEADER: u64 = 27 | 6 << 32 | 1 << 48;
    let mut entries = std::fs::read_dir("/proc/self/fd")
        .expect("the descriptors")
        .flatten();
    let is_device = |to: std::path::PathBuf| to.starts_with("/dev/infiniband");
    let entry = entries.find(|entry| std::fs::read_link(entry.path()).is_ok_and(is_device));
    let number = entry
        .expect("an open device")
        .file_name()
        .to_string_lossy()
        .parse();
    // SAFETY: the device stays open for as long as the job runs.
    let device = unsafe { BorrowedFd::borrow_raw(number.expect("a number")) };
    let mut answer = 0_u32;
    // Handles count up from 0, and those of other objects are refused.
    let destroyed = (0..256).filter(|&handle| {
        let command = [HEADER, (&raw mut answer).expose_provenance() as u64, handle];
        rustix::io::write(device, bytemuck::bytes_of(&command)).is_ok()
    });
    assert!(destroyed.count() > 0);
}

/// The last rank's queue pairs vanish, so the packets of rank 0's second `operation` go unanswered.
fn lose_the_queue_pairs(
    world: &Team,
    operation: fn(&Team, &Window<u64>) -> Result<()>,
) -> Result<()> {
    let (window, last) = (world.allocate::<u64>(2)?, world.size() - 1);
    let mut processes = vec![0; world.size()];
    world.fcollect(&[std::process::id() as i32], &mut processes)?;
    if world.rank() == 0 {
        operation(world, &window)?;
        world.put(window.at(last, ..)?, &[1; 2])?;
        await_stop(&processes[last])?;
        operation(world, &window)?;
        panic!("the operation did not fail");
    } else if world.rank() == last {
        world.wait_until(&window, 0, Compare::Eq, 1)?;
        destroy_own_queue_pairs();
        kill_process(rustix::process::getpid(), Signal::STOP).expect("stopping itself");
    }
    // A barrier would use the connections too, and might be the first to fail.
    world.wait_until(&window, 0, Compare::Eq, 2).map(drop)
}

pub fn lose_a_direct_connection(world: &Team) -> Result<()> {
    lose_the_queue_pairs(world, |world, window| {
        world.get(window.at(world.size() - 1, ..)?, &mut [0; 2])
    })
}

pub fn lose_a_message_connection(world: &Team) -> Result<()> {
    lose_the_queue_pairs(world, |world, window| {
        world
            .fetch_add(window.at(world.size() - 1, 0)?, 0)
            .map(drop)
    })
}

pub fn judge_completion_error(job: Job) {
    let status = "completed with status 12, \"transport retry counter exceeded\"";
    job.run()
        .assert_failed(&["rank 0: the connection to node", "(rank 2)", status]);
}
