//! `FARSPAN_TIMEOUT` for calls that block outside the library's own wait loop, such as MPI's.

use std::cell::Cell;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use super::{process, say};

/// A short time-out is meant for a running job. Ranks start further apart than that, and their
/// start and end include work such as connecting, or writing the timeline.
const LEAST_TIME_TO_START_OR_END: Duration = Duration::from_secs(10);

thread_local!(static IS_TIMED: Cell<bool> = const { Cell::new(false) });

/// Runs `call`, and ends the job from another thread if it takes longer than `limit`. Where uses
/// nest, the outermost one decides. `what` completes the sentence "waiting for ...".
pub(super) fn run<R>(
    limit: Option<Duration>,
    rank: Option<usize>,
    what: &(dyn Fn() -> String + Sync),
    abort_job: &(dyn Fn() + Sync),
    call: impl FnOnce() -> R,
) -> R {
    let is_nested = IS_TIMED.replace(true);
    let result = match limit.filter(|_| !is_nested) {
        None => call(),
        Some(limit) => thread::scope(|scope| {
            let (sender, receiver) = mpsc::sync_channel(0);
            let watch = move || {
                let _ = receiver.recv();
                if receiver.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                    let rank = rank.map_or(String::new(), |rank| format!("rank {rank}: "));
                    say(&format!(
                        "farspan: {rank}timed out after {limit:?} (FARSPAN_TIMEOUT) waiting for {}",
                        what()
                    ));
                    process::exit(1, abort_job);
                }
            };
            let thread = thread::Builder::new().name("farspan-timeout".to_owned());
            // If no thread can be made, the call is still worth making.
            let _ = thread.spawn_scoped(scope, watch);
            // A thread that is still starting writes globals, which `call` may be about to move.
            let _ = sender.send(());
            call()
        }),
    };
    IS_TIMED.set(is_nested);
    result
}

/// As [`run`], for a step in a job's start or end. `step` completes "waiting for all ranks to ...".
pub(super) fn start_or_end<R>(
    limit: Option<Duration>,
    rank: Option<usize>,
    step: &str,
    abort_job: &(dyn Fn() + Sync),
    call: impl FnOnce() -> R,
) -> R {
    let limit = limit.map(|limit| limit.max(LEAST_TIME_TO_START_OR_END));
    let what = || format!("all ranks to {step}");
    run(limit, rank, &what, abort_job, call)
}
