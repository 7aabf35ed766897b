//! The thread that does the off-node operations of streams. A stream stops at each, and says so in
//! pinned memory. The thread then issues it as a blocking call, fences, and lets the stream go on.
//!
//! A one-sided operation waits for no program, so one thread can serve all streams in turn.

use std::fmt::Display;
use std::sync::{Arc, Mutex};

use crate::Result;
use crate::memory::device::{Handoff, Queue};
use crate::memory::lock;
use crate::progress::{Poll, Wakeup};
use crate::route::group::Member;
use crate::route::order::Coverage;
use crate::route::request::Request;
use crate::route::select::Lane;
use crate::route::{Mode, Router, Runtime};

/// Something whose drop must not come before an operation is complete.
type Kept = Arc<dyn Send + Sync>;

struct Deferred {
    handoff: Handoff,
    router: Arc<Router>,
    target: Member,
    lane: Lane,
    requests: Vec<Request>,
    kept: Vec<Kept>,
}

/// The thread runs while there are operations. Each stays in the list until it is complete.
#[derive(Default)]
pub(in crate::route) struct Proxy(Mutex<Vec<Deferred>>);

impl Router {
    /// Has the `requests` of one operation issued when the stream of `queue` gets here.
    pub(super) fn defer(
        self: &Arc<Self>,
        queue: Queue,
        target: &Member,
        lane: Lane,
        requests: &mut [Request],
    ) -> Result<()> {
        queue.check_not_capturing("an operation on another node")?;
        let (runtime, device, mut handoff) = (&self.runtime, queue.device, None);
        runtime.wait_for_device(device, || {
            handoff = device.handoff();
            Ok(handoff.is_some())
        })?;
        let handoff = handoff.expect("the wait is over");
        handoff.enqueue(&queue)?;
        let take = |request| std::mem::replace(request, Request::fence(0));
        let mut list = lock(&runtime.proxy.0);
        list.push(Deferred {
            handoff,
            router: self.clone(),
            target: *target,
            lane,
            requests: requests.iter_mut().map(take).collect(),
            kept: Vec::new(),
        });
        if list.len() == 1 {
            // Without the thread, the streams could only hang.
            let fail = |runtime: &Runtime, cause: &dyn Display| -> ! {
                (runtime.boot).abort(&format!("an operation on a stream has failed: {cause}"))
            };
            let shared = runtime.clone();
            let run = move || {
                let serve = || shared.serve_streams();
                let outcome = (shared.boot).without_unwinding("an operation on a stream", serve);
                outcome.unwrap_or_else(|error| fail(&shared, &error));
            };
            let thread = std::thread::Builder::new().name("farspan-streams".to_owned());
            thread
                .spawn(run)
                .unwrap_or_else(|cause| fail(runtime, &cause));
        }
        Ok(())
    }
}

impl Runtime {
    /// Drops `value` once the operations that streams now have on other nodes are complete.
    pub(crate) fn drop_after_streams(&self, value: Kept) {
        let mut list = lock(&self.proxy.0);
        list.iter_mut()
            .for_each(|operation| operation.kept.push(value.clone()));
        drop(list);
    }

    /// Only this thread removes operations, so their places stay the same while it has no lock.
    fn serve_streams(&self) -> Result<()> {
        let list = || lock(&self.proxy.0);
        loop {
            let (device, mut next) = (list()[0].handoff.device, None);
            let mut poll = |_| {
                next = (list().iter()).position(|operation| operation.handoff.is_reached());
                match next {
                    Some(_) => Ok(Poll::Ready),
                    // After a failed kernel, no stream will ever get there.
                    None => device.queue()?.is_idle().map(|_| Poll::Idle),
                }
            };
            let what = || format!("a stream on GPU {}", device.ordinal());
            self.waiter.wait(Wakeup::Untimed, &what, &mut poll)?;
            let next = next.expect("the wait is over");
            let (router, target, lane, mut requests) = {
                let operation = &mut list()[next];
                let requests = std::mem::take(&mut operation.requests);
                (
                    operation.router.clone(),
                    operation.target,
                    operation.lane,
                    requests,
                )
            };
            (router.outstanding).issue(self, &target, (lane, Mode::Blocking), &mut requests)?;
            (router.outstanding).fence(self, Coverage::Node(target.node as usize))?;
            let mut rest = list();
            let (operation, is_last) = (rest.remove(next), rest.is_empty());
            drop(rest);
            // Releasing a window uses the job, which may end as soon as the streams are idle.
            drop((requests, router, operation.router, operation.kept));
            operation.handoff.resume();
            if is_last {
                return Ok(());
            }
        }
    }
}
