//! The engine with its real thread and descriptors. `tests/loom` checks the hand-over's protocol.

use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use super::{Engine, Handler, Poll, Source, Waiter, Wakeup, Watched};
use crate::memory::{Arena, lock};
use crate::transport::{Endpoint, Interest, Readiness};

const TIME_OUT: Duration = Duration::from_secs(60);

/// In a job of one rank, which has an engine all the same.
fn waiter() -> (Waiter, Arc<Engine>) {
    let options = crate::Options::default().ranks(1);
    let boot = crate::boot::join(&options).unwrap();
    let topology = crate::boot::Topology::discover(&*boot, &options).unwrap();
    let engine = Engine::start(boot.clone(), None, || ()).unwrap();
    let waiter = Waiter {
        arena: Arc::new(Arena::share(&*boot, &topology).unwrap()),
        boot,
        local_index: 0,
        crowded: true,
        timeout: None,
        engine: Some(engine.clone()),
        observer: None,
    };
    (waiter, engine)
}

struct Calling<F>(F);

impl<F: Fn() -> bool + Send + Sync> Handler for Calling<F> {
    fn poll(&self) -> bool {
        self.0()
    }
}

fn source(engine: &Arc<Engine>, poll: impl Fn() -> bool + Send + Sync + 'static) -> Source {
    let source = Source::new(engine);
    source.set_handler(Arc::new(Calling(poll)));
    source
}

#[test]
fn a_wait_that_sleeps_at_once_hands_back_for_its_caller() {
    let ((waiter, engine), was_polled) = (waiter(), Arc::new(AtomicBool::new(false)));
    let polled = was_polled.clone();
    let source = source(&engine, move || !polled.swap(true, SeqCst));
    let (_driver, started) = (waiter.drive(), Instant::now());
    let mut poll = |_| {
        // As if the thread had lost its core.
        std::thread::sleep(Duration::from_millis(1));
        source.waker().wake();
        assert!(started.elapsed() < TIME_OUT, "nobody drives the engine");
        Ok(match was_polled.load(SeqCst) {
            true => Poll::Ready,
            false => Poll::Idle,
        })
    };
    (waiter.wait(Wakeup::Doorbell, &String::new, &mut poll)).unwrap();
    engine.stop();
}

/// A waker that drops a context waits for its fence, and may go to sleep in that wait.
#[test]
fn a_driver_whose_last_round_hands_back_does_not_do_so_again() {
    let ((_, engine), (sender, polls)) = (waiter(), mpsc::channel());
    let sleeping = engine.clone();
    let source = source(&engine, move || {
        sleeping.hand_back();
        sender.send(std::thread::current().id()).is_ok()
    });
    let is_polled_here = || polls.recv_timeout(TIME_OUT).unwrap() == std::thread::current().id();
    let leaves_with_a_round = || {
        let driver = engine.drive();
        source.waker().wake();
        std::thread::sleep(Duration::from_millis(1));
        drop(driver);
        is_polled_here()
    };
    assert!((0..100).any(|_| leaves_with_a_round()));
    drop(engine.drive());
    source.waker().wake();
    polls.recv_timeout(TIME_OUT).unwrap();
    engine.stop();
}

impl Endpoint for UnixStream {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.as_fd())
    }

    fn arm(&mut self, interest: Interest) -> std::io::Result<Readiness> {
        Ok(Readiness::Event(interest))
    }
}

#[test]
fn a_busy_connection_is_served_in_rounds_and_after_its_driver_has_left() {
    let ((_, engine), (sender, bytes)) = (waiter(), mpsc::channel());
    let (mut other_end, socket) = UnixStream::pair().unwrap();
    socket.set_nonblocking(true).unwrap();
    let link = Watched::new(Box::new(socket), Source::new(&engine));
    let link = Arc::new(Mutex::new(link));
    let served = link.clone();
    let serve = move || {
        let (mut link, mut byte) = (lock(&served), [0]);
        let has_read = link.endpoint.read(&mut byte).is_ok();
        if has_read {
            link.note_traffic();
            sender.send(byte[0]).unwrap();
        }
        has_read
    };
    lock(&link).source.set_handler(Arc::new(Calling(serve)));
    lock(&link).arm(Interest::Read).unwrap();

    let started = Instant::now();
    for sleeps in [true, false, true] {
        let mut driver = engine.drive();
        for byte in 0..100 {
            other_end.write_all(&[byte]).unwrap();
            while bytes.try_recv() != Ok(byte) {
                // With a connection of its own, a driver finds this one only in its rounds.
                driver.poll(true);
                assert!(started.elapsed() < TIME_OUT, "no round polls it");
            }
        }
        if sleeps {
            engine.hand_back();
        }
        drop(driver);
        other_end.write_all(&[200]).unwrap();
        assert_eq!(bytes.recv_timeout(TIME_OUT), Ok(200));
    }
    engine.stop();
}
