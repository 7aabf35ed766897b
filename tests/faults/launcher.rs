//! The built-in launcher: deaths that it cannot see in a job, and its own.

use std::os::fd::OwnedFd;
use std::time::Duration;

use farspan::{Compare, Team};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, Signal, kill_process, kill_process_group, pidfd_send_signal};

use crate::check::{self, Check, DEADLINE, announce, announced, finish_within};
use crate::deaths::{self, VICTIM, job_ends, last_words};
use crate::support::Job;

pub fn checks() -> Vec<Check> {
    let check = |name, program| Check::new(name, 3, &["mixed"], program);
    vec![
        check("launcher::rank_exits_before_the_job", before_the_job).judged_by(job_ends),
        check("launcher::rank_fails_after_the_job", after_the_job).judged_by(job_ends),
        Check::new("launcher::misses_a_death", 3, &["shm"], unseen_death).judged_by(job_ends),
        check("launcher::descriptors_closed", closes_descriptors),
        check("launcher::killed", wait_for_ever).judged_by(kill_launcher),
        check("launcher::interrupted", wait_for_ever).judged_by(interrupt),
        check("launcher::of_scripts_killed", behind_scripts).judged_by(kill_launcher),
        check(
            "launcher::of_closing_scripts_killed",
            behind_closing_scripts,
        )
        .judged_by(kill_launcher),
    ]
}

fn is_victim() -> bool {
    check::place().is_some_and(|place| place[0] == VICTIM)
}

fn before_the_job() {
    if is_victim() {
        last_words();
        std::process::exit(0);
    }
    check::run(Team::barrier);
}

fn after_the_job() {
    check::run(Team::barrier);
    if is_victim() {
        last_words();
        deaths::kill();
    }
    std::thread::sleep(Duration::from_secs(60));
}

/// As under `srun`, the ranks have to notice for themselves, though none waits in the library.
fn unseen_death() {
    check::launch_through(r#""$0"; exec sleep 60"#);
    deaths::while_accumulating();
}

fn closes_descriptors() {
    // Only the first generation does, so that a failure cannot breed processes without end.
    if let Some(place) = check::place()
        && std::env::var_os("FARSPAN_TEST_CLOSED").is_none()
    {
        // SAFETY: nothing here owns the launcher's socket yet, and there is no other thread.
        unsafe {
            libc::close(place[2] as i32);
            std::env::set_var("FARSPAN_TEST_CLOSED", "1");
        }
    }
    check::run(Team::barrier);
}

fn wait_for_ever() {
    check::run(|world| {
        let window = world.allocate::<u64>(1 << 20)?;
        world.get_value(window.at((world.rank() + 2) % 3, 0)?)?;
        // Memory without a name goes with its last process.
        let maps = std::fs::read_to_string("/proc/self/maps")?;
        let shared: Vec<&str> = maps.lines().filter(|map| map.contains(" rw-s ")).collect();
        assert!(!shared.is_empty() && shared.iter().all(|map| map.contains("/memfd:")));
        announce(world)?;
        world.wait_until(&window, 0, Compare::Eq, 1).map(drop)
    });
}

/// The ranks are not the launcher's own children.
fn behind_scripts() {
    check::launch_through(r#""$0"; true"#);
    wait_for_ever();
}

/// The ranks have had to reconnect, too.
fn behind_closing_scripts() {
    check::launch_through(
        r#"bash -c 'IFS=, read -ra at <<<"$FARSPAN_LAUNCHED"; eval "\"\$0\" ${at[3]}>&- ${at[5]}>&-"; true' "$0""#,
    );
    wait_for_ever();
}

fn leaves_nothing(job: Job, end: fn(Pid) -> rustix::io::Result<()>) {
    let mut job = job.start();
    let ranks = announced(&mut job);
    end(Pid::from_child(&job.process)).expect("a live job");
    finish_within(&mut job, DEADLINE).assert_failed(&[]);
    let survives = |rank: &&OwnedFd| {
        let limit = DEADLINE.try_into().ok();
        poll(&mut [PollFd::new(rank, PollFlags::IN)], limit.as_ref()) != Ok(1)
    };
    let survivors = ranks.iter().filter(survives);
    let killed = survivors.map(|rank| pidfd_send_signal(rank, Signal::KILL));
    assert_eq!(
        killed.collect::<Vec<_>>(),
        [],
        "ranks outlived their launcher"
    );
}

fn kill_launcher(job: Job) {
    leaves_nothing(job, |launcher| kill_process(launcher, Signal::KILL));
}

fn interrupt(mut job: Job) {
    // A shell starts its background jobs with the signal ignored.
    let heed = || {
        // SAFETY: restoring a signal's default is allowed between fork and exec.
        unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
        Ok(())
    };
    // SAFETY: `heed` calls only `signal`, which is async-signal-safe.
    unsafe { std::os::unix::process::CommandExt::pre_exec(&mut job.command, heed) };
    leaves_nothing(job, |launcher| kill_process_group(launcher, Signal::INT));
}
