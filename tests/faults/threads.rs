//! Threads and child processes that get in the library's way.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Wake};
use std::time::Duration;

use farspan::{Options, Result};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::check::{self, Check};
use crate::support;

pub fn checks() -> Vec<Check> {
    vec![
        Check::new(
            "threads::context_being_dropped",
            4,
            &["mixed"],
            being_dropped,
        ),
        Check::new("threads::context_of_a_panic", 2, &["tcp"], of_a_panic),
        Check::new(
            "threads::wait_any_on_a_shared_context",
            2,
            &["tcp"],
            wait_any,
        ),
        Check::new("threads::waker_that_panics", 2, &["tcp"], waker_panics)
            .judged_by(|job| job.run().assert_failed(&["in a waker", "rank 0"])),
        Check::new("forked_child", 2, &["tcp"], forked_child),
    ]
}

/// `with_local` has to wait for a context that another thread is in the middle of dropping.
/// With two servers, the collective does not queue behind that context's writes.
fn being_dropped() {
    let options = Options::from_env().expect("valid settings").servers(2);
    let slow = options.server_delay(Duration::from_millis(3));
    let outcome = slow.run(|world| {
        support::assert_world(world);
        let mut window = world.allocate::<u64>(1)?;
        if world.rank() == 1 {
            let context = world.new_context();
            (0..100).try_for_each(|_| context.accumulate(window.at(2, 0)?, 1, &[1]))?;
            std::thread::spawn(move || drop(context));
            std::thread::sleep(Duration::from_millis(50));
        }
        let expected = if world.rank() == 2 { 100 } else { 0 };
        world.with_local(&mut window, |own| assert_eq!(own[0], expected))
    });
    outcome.expect("the job starts");
}

/// A program may survive a thread's panic, and then relies on what that thread had written.
fn of_a_panic() {
    let options = Options::from_env().expect("valid settings");
    let outcome = options.server_delay(Duration::from_millis(1)).run(|world| {
        support::assert_world(world);
        let (window, peer) = (world.allocate::<u64>(5000)?, 1 - world.rank());
        let write = || -> Result<()> {
            let context = world.new_context();
            (0..50).try_for_each(|_| context.accumulate(window.at(peer, ..)?, 1, &[1; 5000]))?;
            std::panic::resume_unwind(Box::new(()))
        };
        assert!(std::thread::scope(|scope| scope
            .spawn(write)
            .join()
            .is_err()));
        assert_eq!(world.get_value(window.at(peer, 4999)?)?, 50);
        Ok(())
    });
    outcome.expect("the job starts");
}

/// A thread in `wait_any` queues for the connection behind one that awaits the other node. If it
/// kept its own node's server from running meanwhile, the two nodes would deadlock.
fn wait_any() {
    check::run(|world| {
        let (window, peer) = (world.allocate::<u8>(1 << 16)?, 1 - world.rank());
        world.put(window.at(world.rank(), ..)?, &[7; 1 << 16])?;
        world.barrier()?;
        let read = |blocking: bool| -> Result<()> {
            for _ in 0..500 {
                let (remote, mut got) = (window.at(peer, ..)?, vec![0; 1 << 16]);
                if blocking {
                    world.get(remote, &mut got)?;
                } else {
                    world.scope(|scope| {
                        let mut handles = vec![scope.get(remote, &mut got)?];
                        scope.wait_any(&mut handles).map(drop)
                    })?;
                }
                assert!(got == [7; 1 << 16]);
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let threads = [true, false, false].map(|blocking| scope.spawn(move || read(blocking)));
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().unwrap())
        })
    });
}

/// The panic must not unwind out of the get whose wait runs the waker, even if that is caught.
fn waker_panics() {
    struct Panics;
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            panic!("in a waker");
        }
    }
    check::run(|world| {
        let (window, waker) = (world.allocate::<u8>(8)?, Arc::new(Panics).into());
        if world.rank() == 0 {
            // A get that is answered before its first poll keeps no waker.
            let _pending = loop {
                let mut handle = world.start_get(window.at(1, ..)?, vec![0; 8])?;
                let polled = Pin::new(&mut handle).poll(&mut task::Context::from_waker(&waker));
                if polled.is_pending() {
                    break handle;
                }
            };
            let get = || world.get_value(window.at(1, 0)?);
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(get));
        }
        world.barrier()
    });
}

/// A child's copy of a closed connection must not keep the server awake.
fn forked_child() {
    let processor_time = || {
        // SAFETY: zeros are a valid time, which the call overwrites.
        let time = unsafe {
            let mut time = std::mem::zeroed();
            libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time);
            time
        };
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    };
    check::run(|world| {
        let (window, context) = (world.allocate::<u8>(1)?, world.new_context());
        context.get_value(window.at(1 - world.rank(), 0)?)?;
        world.barrier()?;
        // SAFETY: the child makes only system calls.
        let child = unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::sleep(10);
                libc::_exit(0);
            }
            child
        };
        assert!(child > 0);
        world.barrier()?;
        drop(context);
        world.barrier()?;
        let before = processor_time();
        std::thread::sleep(Duration::from_millis(500));
        let used = processor_time() - before;
        let child = Pid::from_raw(child).expect("a child");
        kill_process(child, Signal::KILL).expect("a signal");
        waitpid(Some(child), WaitOptions::empty()).expect("a status");
        assert!(
            used < Duration::from_millis(50),
            "an idle rank used {used:?}"
        );
        Ok(())
    });
}
