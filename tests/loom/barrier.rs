//! Loom runs the barrier protocol of a node in every order, and with every reordering of memory.
//!
//! It fails on a buffer that is read before it is posted or rewritten while being read, and on a
//! member that sleeps for ever: unlike a real one, a sleeper here wakes only when woken.

#[path = "../../src/team/collective/barrier.rs"]
mod protocol;

mod node {
    pub use loom::sync::atomic;
}

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};
use loom::thread::{self, Thread};
use protocol::{LEADER, NodeFlags};
use std::cell::{Cell, OnceCell};
use std::convert::Infallible;
use std::ops::Range;
use std::rc::Rc;

#[derive(Default)]
struct Workspace {
    flags: [AtomicU64; 2],
    buffers: [UnsafeCell<u64>; 2],
    sleeping: AtomicBool,
    thread: OnceCell<Thread>,
}

struct Member {
    me: usize,
    workspaces: Rc<Vec<Workspace>>,
    inspected: Cell<usize>,
}

#[derive(Clone, Copy)]
enum Meeting {
    All,
    ThroughLeader,
}

impl Member {
    fn read(&self, member: usize, step: u64) -> u64 {
        // SAFETY: loom checks that nobody is writing.
        self.workspaces[member].buffers[step as usize % 2].with(|value| unsafe { *value })
    }

    fn write(&self, member: usize, step: u64, value: u64) {
        // SAFETY: loom checks that nobody else is reading or writing.
        self.workspaces[member].buffers[step as usize % 2].with_mut(|to| unsafe { *to = value });
    }

    fn sum(&self, step: u64) -> u64 {
        (0..self.members())
            .map(|member| self.read(member, step))
            .sum()
    }

    /// A sum over the node in each meeting, with the buffers used as the collectives use them.
    fn run(&self, meetings: &[Meeting]) {
        self.workspaces[self.me]
            .thread
            .set(thread::current())
            .unwrap();
        let others = self.members() - 1;
        for (step, meeting) in (1..).zip(meetings) {
            self.write(self.me, step, step);
            let (sum, inspections) = match meeting {
                Meeting::All => {
                    let Ok(()) = protocol::meet(self, step);
                    (self.sum(step), others)
                }
                Meeting::ThroughLeader => {
                    let Ok(()) = protocol::meet_through_leader(self, step, || {
                        self.write(LEADER, step, self.sum(step));
                        Ok(())
                    });
                    (
                        self.read(LEADER, step),
                        if self.me == LEADER { others } else { 1 },
                    )
                }
            };
            assert_eq!(sum, step * self.members() as u64);
            assert_eq!(self.inspected.take(), inspections);
        }
    }
}

impl NodeFlags for Member {
    type Error = Infallible;

    fn members(&self) -> usize {
        self.workspaces.len()
    }

    fn me(&self) -> usize {
        self.me
    }

    fn flag(&self, member: usize, step: u64) -> &AtomicU64 {
        &self.workspaces[member].flags[step as usize % 2]
    }

    fn inspect(&self, member: usize, step: u64) -> bool {
        assert!(self.read(member, step) >= step);
        self.inspected.set(self.inspected.get() + 1);
        true
    }

    fn wake(&self, member: usize) {
        fence(Ordering::SeqCst);
        if self.workspaces[member].sleeping.load(Ordering::Relaxed) {
            self.workspaces[member].thread.get().unwrap().unpark();
        }
    }

    fn wait(
        &self,
        _: u64,
        _: Range<usize>,
        mut ready: impl FnMut() -> bool,
    ) -> Result<(), Infallible> {
        let own = &self.workspaces[self.me];
        own.sleeping.store(true, Ordering::Relaxed);
        loop {
            fence(Ordering::SeqCst);
            if ready() {
                own.sleeping.store(false, Ordering::Relaxed);
                return Ok(());
            }
            thread::park();
        }
    }
}

fn check(members: usize, preemptions: usize, meetings: &'static [Meeting]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let workspaces = Rc::new(
            (0..members)
                .map(|_| Workspace::default())
                .collect::<Vec<_>>(),
        );
        let member = |me| Member {
            me,
            workspaces: workspaces.clone(),
            inspected: Cell::new(0),
        };
        // Loom waits for the threads. A join would mistake a late unpark for their end.
        for other in (1..members).map(member) {
            thread::spawn(move || other.run(meetings));
        }
        member(LEADER).run(meetings);
    });
}

#[test]
fn two_members_reuse_their_buffers() {
    check(2, 3, &[Meeting::All; 3]);
}

#[test]
fn two_members_reuse_their_buffers_through_the_leader() {
    check(2, 3, &[Meeting::ThroughLeader; 3]);
}

#[test]
fn two_members_change_between_the_meetings() {
    check(
        2,
        2,
        &[
            Meeting::All,
            Meeting::ThroughLeader,
            Meeting::ThroughLeader,
            Meeting::All,
        ],
    );
}

#[test]
fn the_last_of_three_wakes_the_others() {
    check(3, 2, &[Meeting::All]);
}

#[test]
fn the_leader_passes_on_what_it_saw() {
    check(3, 1, &[Meeting::ThroughLeader; 3]);
}
