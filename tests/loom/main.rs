//! Every interleaving of the protocols between threads and ranks, on their real source files.

use std::convert::Infallible;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::AtomicU64;
use loom::thread;

mod allocations;
mod barrier;
#[path = "../../src/memory/combining.rs"]
mod combining;
mod counter;
#[path = "../../src/memory/doorbell.rs"]
mod doorbell;
mod engine;
#[allow(dead_code, reason = "the models leave out what only spares work")]
#[path = "../../src/progress/handover.rs"]
mod handover;
mod litmus;
#[path = "../../src/memory/ordering.rs"]
mod ordering;
#[path = "../../src/access/mutex/queue.rs"]
mod queue;
#[path = "../../src/memory/seq_lock.rs"]
mod seq_lock;
#[path = "../../src/memory/spin_lock.rs"]
mod spin_lock;

/// The futex here has no time limit, so a lost wake-up is a deadlock, which loom reports.
mod primitives {
    use std::sync::atomic::Ordering;

    pub use loom::sync::Mutex;
    pub use loom::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, fence};
    use loom::sync::{Condvar, MutexGuard};

    /// Loom reorders what the language allows, which is more than x86 does.
    pub const HAS_TOTAL_STORE_ORDER: bool = false;

    loom::lazy_static! {
        static ref KERNEL: (Mutex<()>, Condvar) = Default::default();
    }

    pub fn futex_wait(word: &AtomicU32, expected: u32, _: std::time::Duration) {
        let queue = KERNEL.0.lock().unwrap();
        if word.load(Ordering::Relaxed) == expected {
            drop(KERNEL.1.wait(queue));
        }
    }

    pub fn futex_wake_all(_: &AtomicU32) {
        let _queue = KERNEL.0.lock().unwrap();
        KERNEL.1.notify_all();
    }

    pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }

    pub fn relax(_: u32) {
        loom::thread::yield_now();
    }
}

/// Runs `body` on `threads` threads in every order with at most two preemptions.
fn explore<S: Default + 'static>(threads: u64, body: fn(&S, u64), check: fn(&S)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(move || {
        let shared = Arc::new(S::default());
        let spawn = |number| {
            let shared = shared.clone();
            thread::spawn(move || body(&shared, number))
        };
        let others: Vec<_> = (1..threads).map(spawn).collect();
        body(&shared, 0);
        others.into_iter().for_each(|other| other.join().unwrap());
        check(&shared);
    });
}

/// Loom reports any two accesses to it that the lock does not order.
#[derive(Default)]
struct Guarded(UnsafeCell<u64>);

impl Guarded {
    fn add(&self, amount: u64) -> u64 {
        // SAFETY: loom checks that the access is exclusive.
        self.0.with_mut(|count| unsafe {
            *count += amount;
            *count
        })
    }
}

#[test]
fn the_stripe_lock_excludes() {
    let body = |(lock, count): &(spin_lock::SpinLock, Guarded), _| {
        lock.lock();
        count.add(1);
        lock.unlock();
    };
    explore(2, body, |(_, count)| assert_eq!(count.add(0), 2));
}

#[test]
fn a_reader_under_the_sequence_lock_sees_a_whole_change_or_none() {
    let body = |(lock, words): &(seq_lock::SeqLock, [AtomicU64; 2]), number| {
        if number == 0 {
            lock.change(|| words.iter().for_each(|word| word.store(1, Relaxed)));
        } else {
            let version = lock.version();
            let [first, second] = words.each_ref().map(|word| word.load(Relaxed));
            assert!(first == second || !lock.is_unchanged_since(version));
        }
    };
    explore(2, body, |(lock, _)| assert!(lock.is_unchanged_since(2)));
}

#[test]
fn the_doorbell_loses_no_wake_up() {
    let body = |(bell, word): &(doorbell::Doorbell, AtomicU64), number| {
        if number == 0 {
            let before = bell.rings();
            if !bell.sleep_unless(|| word.load(Acquire) == 2, Duration::MAX) {
                assert_ne!(
                    bell.rings(),
                    before,
                    "the sleeper can tell that it was rung"
                );
            }
            while !bell.sleep_unless(|| word.load(Acquire) == 2, Duration::MAX) {}
        } else {
            word.fetch_add(1, Release);
            bell.ring();
        }
    };
    explore(3, body, |(_, word)| assert_eq!(word.load(Relaxed), 2));
}

#[derive(Default)]
struct Words {
    /// The tail, and two for each seat.
    words: [AtomicU64; 7],
    bells: [doorbell::Doorbell; 4],
    count: Guarded,
}

impl Words {
    fn word(&self, cell: queue::QueueWord) -> (&AtomicU64, &doorbell::Doorbell) {
        let index = match cell {
            queue::QueueWord::Tail => 0,
            queue::QueueWord::Next(seat) => 2 * seat as usize - 1,
            queue::QueueWord::Granted(seat) => 2 * seat as usize,
        };
        (&self.words[index], &self.bells[index.div_ceil(2)])
    }
}

impl queue::QueueWords for Words {
    type Error = Infallible;

    fn swap(&self, cell: queue::QueueWord, new: u64) -> Result<u64, Infallible> {
        Ok(self.word(cell).0.swap(new, SeqCst))
    }

    fn compare_swap(
        &self,
        cell: queue::QueueWord,
        expected: u64,
        new: u64,
    ) -> Result<u64, Infallible> {
        Ok(self
            .word(cell)
            .0
            .compare_exchange(expected, new, SeqCst, SeqCst)
            .unwrap_or_else(|old| old))
    }

    fn set(&self, cell: queue::QueueWord, new: u64) -> Result<(), Infallible> {
        self.swap(cell, new)?;
        self.word(cell).1.ring();
        Ok(())
    }

    fn take(&self, cell: queue::QueueWord) -> Result<u64, Infallible> {
        while !self
            .word(cell)
            .1
            .sleep_unless(|| self.is_set(cell), Duration::MAX)
        {}
        self.swap(cell, 0)
    }

    fn is_set(&self, cell: queue::QueueWord) -> bool {
        self.word(cell).0.load(Acquire) != 0
    }
}

#[test]
fn the_mutex_excludes_and_leaves_its_seats_clear() {
    let body = |words: &Words, number| {
        let seat = number + 1;
        if number != 2 || queue::try_lock(words, seat) == Ok(false) {
            let Ok(()) = queue::lock(words, seat);
        }
        words.count.add(1);
        let Ok(()) = queue::unlock(words, seat);
    };
    explore(3, body, |words| {
        assert_eq!(words.count.add(0), 3);
        assert!(words.words.iter().all(|word| word.load(Relaxed) == 0));
    });
}
