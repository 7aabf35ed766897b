//! Litmus tests of the fences around operations on a node's memory, for a weakly ordered CPU.
//!
//! A relaxed access stands for the plain copy of a put or a get.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::Duration;

use loom::sync::atomic::AtomicU64;

use crate::doorbell::Doorbell;
use crate::{Guarded, explore, ordering};

/// Two words of a window, and its owner's doorbell.
#[derive(Default)]
struct Window {
    words: [AtomicU64; 2],
    doorbell: Doorbell,
    /// What each thread has read.
    seen: [AtomicU64; 2],
}

/// An operation that sets the word with this index to 1.
type Write = fn(&Window, usize);
/// An operation that returns the word with this index.
type Read = fn(&Window, usize) -> u64;

const DATA: usize = 0;
const FLAG: usize = 1;

impl Window {
    fn put(&self, word: usize) {
        self.words[word].store(1, Relaxed);
        ordering::after_operation();
    }

    /// The program writes its own part directly.
    fn store(&self, word: usize) {
        self.words[word].store(1, Relaxed);
    }

    fn add(&self, word: usize) {
        self.words[word].fetch_add(1, SeqCst);
        ordering::after_update(&self.doorbell);
    }

    fn get(&self, word: usize) -> u64 {
        ordering::before_read();
        let value = self.words[word].load(Relaxed);
        ordering::after_operation();
        value
    }

    /// Loom lets a failed compare-and-swap read only the newest value. To the language it is a load.
    fn failing_compare_swap(&self, word: usize) -> u64 {
        let value = self.words[word].load(SeqCst);
        ordering::after_update(&self.doorbell);
        value
    }

    fn watch(&self, word: usize) -> u64 {
        self.words[word].load(Acquire)
    }
}

/// Whoever sees the flag, which was put after the data was written, sees the data.
fn message_passing(window: &Window, number: u64, write: Write, read_flag: Read) {
    if number == 0 {
        write(window, DATA);
        window.put(FLAG);
    } else if read_flag(window, FLAG) == 1 {
        assert_eq!(window.words[DATA].load(Relaxed), 1, "the data is stale");
    }
}

/// Each thread writes its own word and reads the other's.
fn store_buffering(window: &Window, number: u64, write: Write, read: Read) {
    let me = number as usize;
    write(window, me);
    window.seen[me].store(read(window, 1 - me), Relaxed);
}

fn one_saw_the_other(window: &Window) {
    let seen = window.seen.each_ref().map(|seen| seen.load(Relaxed));
    assert_ne!(seen, [0, 0], "both reads overtook the writes");
}

#[test]
fn a_put_follows_a_put() {
    let body = |window: &_, number| message_passing(window, number, Window::put, Window::watch);
    explore(2, body, |_| {});
}

#[test]
fn a_put_follows_an_atomic() {
    let body = |window: &_, number| message_passing(window, number, Window::add, Window::watch);
    explore(2, body, |_| {});
}

#[test]
fn a_load_follows_a_get() {
    let body = |window: &_, number| message_passing(window, number, Window::put, Window::get);
    explore(2, body, |_| {});
}

#[test]
fn a_get_follows_a_store() {
    let body = |window: &_, number| store_buffering(window, number, Window::store, Window::get);
    explore(2, body, one_saw_the_other);
}

#[test]
fn a_failing_compare_swap_follows_a_put() {
    let body = |window: &_, number| {
        store_buffering(window, number, Window::put, Window::failing_compare_swap);
    };
    explore(2, body, one_saw_the_other);
}

#[test]
fn a_signal_wakes_its_target_and_shows_the_payload() {
    let body = |(window, payload): &(Window, Guarded), number| {
        if number == 0 {
            payload.add(1);
            ordering::after_operation();
            window.add(FLAG);
        } else {
            let has_arrived = || window.watch(FLAG) == 1;
            while !window.doorbell.sleep_unless(has_arrived, Duration::MAX) {}
            assert_eq!(payload.add(0), 1);
        }
    };
    explore(2, body, |_| {});
}
