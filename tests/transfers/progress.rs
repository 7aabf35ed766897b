//! Non-blocking operations on other nodes run in the background, and apart from each other.
//!
//! These cases look at what has arrived. Where the library is wrong, they hang or never see it.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use farspan::{Link, Result, Team, raw};

use crate::support::is_hostile;

/// Of `u64`. Far more than sockets or queue pairs hold.
const BULK: usize = 2 << 20;

pub fn last_rank(world: &Team) -> Result<(usize, bool)> {
    let last = world.size() - 1;
    Ok((last, world.node_of(last)? != world.node_of(0)?))
}

/// Makes no call of the library's.
fn sleep_until(done: impl Fn() -> bool) {
    while !done() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn sleep_until_word(word: *const u64, value: u64) {
    // SAFETY: the callers keep the word alive, and the library writes it as a whole.
    sleep_until(|| unsafe { word.read_volatile() } == value);
}

pub fn gets_finish_while_the_program_sleeps(world: &Team) -> Result<()> {
    let (mut window, (last, _)) = (world.allocate::<u64>(BULK)?, last_rank(world)?);
    world.with_local(&mut window, |own| own.fill(7))?;
    if world.rank() == 0 {
        let (mut long, mut short) = (vec![0; BULK], [0; 10]);
        let ends = [&raw const long[BULK - 1], &raw const short[9]];
        world.scope(|scope| {
            scope.get(window.at(last, ..)?, &mut long)?;
            for (at, word) in short.chunks_mut(1).enumerate() {
                scope.get(window.at(last, at)?, word)?;
            }
            ends.into_iter().for_each(|end| sleep_until_word(end, 7));
            Ok(())
        })?;
        assert!(long.iter().chain(&short).all(|&word| word == 7));
    }
    world.barrier()
}

pub fn writes_leave_without_a_wait(world: &Team) -> Result<()> {
    let (window, (last, _)) = (world.allocate::<u64>(BULK + 3)?, last_rank(world)?);
    let own = window.as_ptr(world.rank()).expect("its own").cast::<u64>();
    if world.rank() == 0 {
        let (ones, other) = (vec![1; BULK], world.new_context());
        world.scope(|scope| {
            other.scope(|others| {
                others.accumulate(window.at(last, 0)?, 1, &[1])?;
                sleep_until_word(own, 1);
                scope.put_value(window.at(last, 1)?, 1)?;
                sleep_until_word(own, 2);
                scope.aggregate().put(window.at(last, 2)?, &[1])?;
                sleep_until_word(own, 3);
                scope.put(window.at(last, 3..)?, &ones)?;
                sleep_until_word(own, 4);
                Ok(())
            })
        })?;
    } else if world.rank() == last {
        for (seen, at) in (1..).zip([0, 1, 2, BULK + 2]) {
            sleep_until_word(own.wrapping_add(at), 1);
            world.put_value(window.at(0, 0)?, seen)?;
        }
    }
    world.barrier()
}

/// Runs `body` on rank 0 while the last rank's process is stopped.
pub fn while_the_last_rank_is_stopped(
    world: &Team,
    body: impl FnOnce(&dyn Fn()) -> Result<()>,
) -> Result<()> {
    let mut name = [fastrand::u64(..)];
    world.broadcast(0, &mut name)?;
    let stopped = std::env::temp_dir().join(format!("farspan-stopped-{}", name[0]));
    let has_left = |rank: usize| stopped.with_extension(rank.to_string());
    world.barrier()?;
    std::fs::write(has_left(world.rank()), "")?;
    if world.rank() == 0 {
        sleep_until(|| Path::exists(&stopped));
        body(&|| std::fs::remove_file(&stopped).expect("it is there"))?;
    } else if world.rank() == world.size() - 1 {
        // Until the others have left the barrier, this rank may still have messages to send them.
        for rank in 0..world.size() {
            sleep_until(|| std::fs::remove_file(has_left(rank)).is_ok());
        }
        // The ranks may be in different process namespaces, but they share files.
        let script = r#"kill -STOP $PPID; : >"$0"
            while [ -e "$0" ] && kill -0 $PPID; do sleep 0.01; done; kill -CONT $PPID"#;
        let status = Command::new("sh")
            .args(["-c", script])
            .arg(&stopped)
            .status();
        assert!(status?.success());
    }
    world.barrier()
}

pub fn a_stopped_target_holds_up_only_its_own_work(world: &Team) -> Result<()> {
    let (mut window, (last, is_far)) = (world.allocate::<u64>(3 * BULK)?, last_rank(world)?);
    world.with_local(&mut window, |own| own.fill(5))?;
    while_the_last_rank_is_stopped(world, |resume| {
        let (ones, mut long, mut short) = (vec![1; BULK], vec![0; BULK], [0; 500]);
        world.scope(|scope| {
            scope.put(window.at(last, ..BULK)?, &ones)?;
            let added = scope.accumulate(window.at(last, BULK..2 * BULK)?, 2, &ones)?;
            scope.get(window.at(last, 2 * BULK..)?, &mut long)?;
            for (at, word) in short.chunks_mut(1).enumerate() {
                scope.get(window.at(last, 2 * BULK + at)?, word)?;
            }

            world.scope(|_| Ok(()))?;
            drop(world.new_context());
            world.scope(|nested| {
                let mut both = nested.aggregate();
                both.put(window.at(0, 0)?, &[6])?;
                both.put(window.at(1, 0)?, &[6])?;
                both.wait()?;
                nested.put(window.at(1, BULK..2 * BULK)?, &ones).map(drop)
            })?;
            world.fence(1)?;
            assert_eq!(added.test()?, !is_far);
            resume();
            Ok(())
        })?;
        assert!(long.iter().chain(&short).all(|&word| word == 5));
        Ok(())
    })?;
    let is_last = world.rank() == last;
    world.with_local(&mut window, |own| {
        let mut parts = own.chunks(BULK).zip([1, 7, 5]);
        assert!(!is_last || parts.all(|(part, value)| part.iter().all(|&word| word == value)));
    })
}

/// After a fenced write, the next asks for its confirmation ahead of time. Only a fence waits for that.
pub fn a_wait_needs_no_confirmation(world: &Team) -> Result<()> {
    let (window, (last, _)) = (world.allocate::<u64>(4096)?, last_rank(world)?);
    // Other transports may have no room for so much while their target is stopped.
    let is_tcp = raw::link(world).0 == Link::Tcp && !is_hostile();
    let long = if is_tcp { 4096 } else { 2 };
    for (len, blocks) in [(1, true), (1, false), (long, false)] {
        let (word, remote, ones) = (window.at(last, 0)?, window.at(last, ..len)?, vec![1; len]);
        world.accumulate(word, 1, &[1])?;
        world.fence(last)?;
        while_the_last_rank_is_stopped(world, |resume| {
            world.scope(|scope| {
                match blocks {
                    true => world.accumulate(remote, 1, &ones)?,
                    false => scope.accumulate(remote, 1, &ones).map(drop)?,
                }
                scope.wait_rank(last).and(scope.wait_all())
            })?;
            resume();
            Ok(())
        })?;
    }
    assert_eq!(
        world.get_value(window.at(last, 0)?)?,
        3 * world.size() as u64 + 3
    );
    Ok(())
}

/// In one queue a small operation would never finish first, however often it tried.
pub fn small_operations_pass_bulk_transfers(world: &Team) -> Result<()> {
    let (window, (last, is_far)) = (world.allocate::<u64>(BULK + 1)?, last_rank(world)?);
    let (other, mut buffer) = (world.new_context(), vec![0; BULK]);
    let (all, word) = (window.at(last, ..BULK)?, window.at(last, BULK)?);
    for (context, is_get) in [(&**world, true), (&**world, false), (&other, true)] {
        let mut passes = || {
            world.scope(|scope| {
                let bulk = match is_get {
                    true => scope.get(all, &mut buffer)?.without_buffer(),
                    false => scope.put(all, &buffer)?.without_buffer(),
                };
                context.fetch_add(word, 1)?;
                context.get_value(word)?;
                bulk.test().map(|is_complete| !is_complete)
            })
        };
        if world.rank() == 0 {
            let tries = if is_far { 100 } else { 1 };
            assert_eq!((0..tries).any(|_| passes().unwrap()), is_far);
        }
    }
    world.barrier()
}

/// A small operation after a long blocking put must not come to wait for the bulk lane.
pub fn a_finished_bulk_put_holds_up_nothing(world: &Team) -> Result<()> {
    let (window, (last, is_far)) = (world.allocate::<u64>(BULK + 1)?, last_rank(world)?);
    let (mut buffer, ones) = (vec![0; BULK], vec![1; 40_000]);
    let mut passes = || {
        world.put(window.at(last, ..ones.len())?, &ones)?;
        world.new_context().scope(|scope| {
            let bulk = scope.get(window.at(last, ..BULK)?, &mut buffer)?;
            assert_eq!(world.fetch_add(window.at(last, ones.len() - 1)?, 0)?, 1);
            world.fence(last)?;
            bulk.test().map(|is_complete| !is_complete)
        })
    };
    if world.rank() == 0 && is_far {
        assert!((0..100).any(|_| passes().unwrap()));
    }
    world.barrier()
}

pub fn contexts_leave_no_descriptors(world: &Team) -> Result<()> {
    let (window, next) = (world.allocate::<u64>(1)?, (world.rank() + 1) % world.size());
    let count_after = |contexts: u64| {
        for _ in 0..contexts {
            world.new_context().fetch_add(window.at(next, 0)?, 1)?;
        }
        world.barrier()?;
        Result::<_>::Ok(std::fs::read_dir("/proc/self/fd")?.count())
    };
    let before = count_after(1)?;
    // Reading the directory, and MPI, may hold a few.
    assert!(count_after(200)? <= before + 8);
    assert_eq!(world.get_value(window.at(next, 0)?)?, 201);
    world.barrier()
}

/// The processor time of the library's threads, and how often they were given the processor.
fn background_activity() -> [u64; 2] {
    let mut total = [0; 2];
    for thread in std::fs::read_dir("/proc/self/task").unwrap().flatten() {
        let read = |file| std::fs::read_to_string(thread.path().join(file)).unwrap_or_default();
        let statistics = read("schedstat");
        let numbers: Vec<u64> = statistics.split_whitespace().flat_map(str::parse).collect();
        if read("comm").starts_with("farspan-") {
            total = [total[0] + numbers[0], total[1] + numbers[2]];
        }
    }
    total
}

pub fn an_idle_job_sleeps(world: &Team) -> Result<()> {
    let (window, next) = (
        world.allocate::<u64>(BULK)?,
        (world.rank() + 1) % world.size(),
    );
    let mut values = vec![0; BULK];
    world.scope(|scope| scope.get(window.at(next, ..)?, &mut values).map(drop))?;
    world.scope(|scope| scope.put_value(window.at(next, 0)?, 0).map(drop))?;
    world.barrier()?;
    // The failure detector looks four times a second.
    let most = if crate::support::is_polled() {
        [20_000_000, 100]
    } else {
        [5_000_000, 3]
    };
    let is_quiet = || {
        let before = background_activity();
        std::thread::sleep(Duration::from_millis(200));
        let after = background_activity();
        (0..2).all(|at| after[at] - before[at] <= most[at])
    };
    assert!((0..20).any(|_| is_quiet()));
    world.barrier()
}
