//! The server's event loop, which its thread runs unless a waiting thread has taken it over.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use smallvec::SmallVec;

use super::connection::{Connection, Host};
use super::link::{Alarm, Listener, Want};
use crate::boot::{Boot, GRACE};
use crate::memory::{Chores, lock};

/// How long a new connection has to show the secret.
const ADMISSION_TIME: Duration = Duration::from_secs(3);
/// The most connections that have not shown it yet. The oldest makes way; a rank would try again.
const MAX_STRANGERS: usize = 128;
/// The longest sleep when a link has to be polled.
const LONGEST_POLL_GAP: Duration = Duration::from_millis(1);
/// How many of this rank's own requests go by before the last work is forgotten.
const DEMAND_MEMORY: u32 = 8;
const LISTENER: u64 = 0;

struct Client {
    connection: Connection,
    /// How the event set watches it.
    watched: Option<Alarm>,
}

/// The listener and the connections. Whoever holds this is the server.
struct Desk {
    listener: Box<dyn Listener>,
    clients: HashMap<u64, Client>,
    last_id: u64,
    /// Clients whose next turn no event will announce.
    unannounced: Vec<u64>,
    /// Oldest first, with their deadlines.
    strangers: VecDeque<(u64, Instant)>,
    /// When to end the job, and why, once a rank's requests may have been lost.
    doom: Option<(Instant, String)>,
}

pub(super) struct Service {
    /// `None` once stopped.
    desk: Mutex<Option<Desk>>,
    host: Host,
    /// Of the rank whose process this is.
    local_index: usize,
    boot: Arc<dyn Boot>,
    /// The listener and the connections.
    events: OwnedFd,
    /// What wakes the thread: `nudge`, and `events` unless a waiting thread has taken over.
    wakers: OwnedFd,
    nudge: OwnedFd,
    helpers: Mutex<usize>,
    /// There is work that no event announces.
    needs_polling: AtomicBool,
    /// The thread sleeps with no time limit, or is about to.
    sleeps_soundly: AtomicBool,
    stopping: AtomicBool,
    /// Counts down from the last work. It is only a hint, so updates may race.
    demand: AtomicU32,
}

impl Service {
    pub(super) fn new(
        listener: Box<dyn Listener>,
        host: Host,
        local_index: usize,
        boot: Arc<dyn Boot>,
    ) -> io::Result<Self> {
        let events = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let wakers = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let nudge = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        epoll::add(&wakers, &events, EventData::new_u64(0), EventFlags::IN)?;
        epoll::add(
            &wakers,
            &nudge,
            EventData::new_u64(0),
            EventFlags::IN | EventFlags::ET,
        )?;
        if let Some(descriptor) = listener.descriptor() {
            epoll::add(
                &events,
                descriptor,
                EventData::new_u64(LISTENER),
                EventFlags::IN,
            )?;
        }
        let (clients, unannounced, strangers) = Default::default();
        let desk = Mutex::new(Some(Desk {
            listener,
            clients,
            last_id: LISTENER,
            unannounced,
            strangers,
            doom: None,
        }));
        let (helpers, needs_polling, sleeps_soundly, stopping) = Default::default();
        Ok(Self {
            desk,
            host,
            local_index,
            boot,
            events,
            wakers,
            nudge,
            helpers,
            needs_polling,
            sleeps_soundly,
            stopping,
            demand: AtomicU32::new(0),
        })
    }

    /// The thread's body.
    pub(super) fn run(&self) {
        // Without its server the job could only hang.
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.serve())).is_err() {
            self.boot.abort("the data server panicked");
        }
    }

    fn serve(&self) {
        let mut last_work = Instant::now();
        while !self.stopping.load(Ordering::Acquire) {
            let helped = *lock(&self.helpers) > 0;
            if !helped && self.round(&mut lock(&self.desk)) {
                // If the rank is asleep in a wait, its core is free to poll for what comes next.
                self.host.arena.block(self.local_index).doorbell.ring();
                last_work = Instant::now();
                continue;
            }
            self.sleeps_soundly.store(true, Ordering::SeqCst);
            let nap = (self.needs_polling.load(Ordering::SeqCst)).then(|| {
                self.sleeps_soundly.store(false, Ordering::SeqCst);
                if helped {
                    LONGEST_POLL_GAP
                } else {
                    (last_work.elapsed() / 8).min(LONGEST_POLL_GAP)
                }
            });
            // `poll` has finer time limits than `epoll_wait`.
            let mut wakers = [rustix::event::PollFd::new(
                &self.wakers,
                rustix::event::PollFlags::IN,
            )];
            let mut woken = [MaybeUninit::uninit(); 2];
            let nap = nap.and_then(|nap| Timespec::try_from(nap).ok());
            let _ = nap.map(|nap| rustix::event::poll(&mut wakers, Some(&nap)));
            let _ = epoll::wait(
                &self.wakers,
                &mut woken,
                nap.map(|_| Timespec::default()).as_ref(),
            );
            self.sleeps_soundly.store(false, Ordering::SeqCst);
        }
        *lock(&self.desk) = None;
    }

    pub(super) fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
        self.wake_thread();
    }

    fn wake_thread(&self) {
        let _ = rustix::io::write(&self.nudge, &1_u64.to_ne_bytes());
    }

    /// Gives a turn to all who have work, and returns whether any had.
    fn round(&self, desk: &mut Option<Desk>) -> bool {
        let Some(desk) = desk else { return false };
        let mut events = [MaybeUninit::uninit(); 32];
        let mut due: SmallVec<[u64; 32]> = desk.unannounced.drain(..).collect();
        if let Ok((events, _)) = epoll::wait(&self.events, &mut events, Some(&Timespec::default()))
        {
            due.extend(events.iter().map(|event| event.data.u64()));
        }
        let polled_listener = desk.listener.descriptor().is_none();
        due.extend(polled_listener.then_some(LISTENER));
        due.sort_unstable();
        due.dedup();

        let mut worked = false;
        for id in due {
            worked |= if id == LISTENER {
                self.accept(desk)
            } else {
                self.turn(desk, id)
            };
        }
        self.dismiss_strangers(desk);
        if let Some((deadline, cause)) = &desk.doom
            && Instant::now() > *deadline
        {
            self.boot.abort(cause);
        }
        let needs_polling = polled_listener
            || !desk.unannounced.is_empty()
            || !desk.strangers.is_empty()
            || desk.doom.is_some();
        self.needs_polling.store(needs_polling, Ordering::SeqCst);
        if worked {
            self.demand.store(DEMAND_MEMORY, Ordering::Relaxed);
        }
        worked
    }

    fn accept(&self, desk: &mut Desk) -> bool {
        let accepted = desk
            .listener
            .accept()
            .and_then(|pipe| pipe.map(Connection::new).transpose());
        let connection = match accepted {
            Ok(Some(connection)) => connection,
            Ok(None) => return false,
            Err(cause) => {
                // Descriptors have run out, most likely. Strangers must not be the reason.
                let Some((stranger, _)) = desk.strangers.pop_front() else {
                    self.boot.abort(&format!(
                        "the data server cannot accept a connection: {cause} (see `ulimit -n`)"
                    ));
                };
                self.dismiss(desk, stranger);
                return true;
            }
        };
        desk.last_id += 1;
        desk.clients.insert(
            desk.last_id,
            Client {
                connection,
                watched: None,
            },
        );
        if desk.listener.is_open_to_strangers() {
            desk.strangers
                .push_back((desk.last_id, Instant::now() + ADMISSION_TIME));
        }
        self.turn(desk, desk.last_id);
        true
    }

    fn turn(&self, desk: &mut Desk, id: u64) -> bool {
        let Some(client) = desk.clients.get_mut(&id) else {
            return false;
        };
        let served = client.connection.turn(&self.host);
        match served.and_then(|worked| Ok((worked, self.watch(id, client)?))) {
            Ok((worked, announced)) => {
                desk.unannounced.extend((!announced).then_some(id));
                worked
            }
            Err(cause) => {
                // The origin's calls may have returned, and it may now wait for their effect.
                if let Some(rank) = client.connection.origin()
                    && cause.kind() != io::ErrorKind::UnexpectedEof
                {
                    let message = format!("the connection from rank {rank} failed: {cause}");
                    desk.doom.get_or_insert((Instant::now() + GRACE, message));
                }
                self.dismiss(desk, id);
                true
            }
        }
    }

    fn dismiss(&self, desk: &mut Desk, id: u64) {
        // Closing would leave it in the event set if a forked child held a copy.
        if let Some(client) = desk.clients.remove(&id)
            && let Some(Alarm::On(descriptor, _)) = client.watched
        {
            // SAFETY: the client's pipe owns the descriptor.
            let _ = epoll::delete(&self.events, unsafe { BorrowedFd::borrow_raw(descriptor) });
        }
    }

    fn dismiss_strangers(&self, desk: &mut Desk) {
        let is_stranger = |client: &Client| client.connection.is_stranger();
        desk.strangers
            .retain(|(id, _)| desk.clients.get(id).is_some_and(is_stranger));
        while let Some(&(id, deadline)) = desk.strangers.front() {
            if desk.strangers.len() <= MAX_STRANGERS && Instant::now() < deadline {
                break;
            }
            desk.strangers.pop_front();
            self.dismiss(desk, id);
        }
    }

    /// Arranges for an event at the client's next turn, if there can be one.
    fn watch(&self, id: u64, client: &mut Client) -> io::Result<bool> {
        let alarm = client.connection.alarm()?;
        let Alarm::On(descriptor, want) = alarm else {
            return Ok(false);
        };
        if client.watched != Some(alarm) {
            let flag = |wanted, flag| if wanted { flag } else { EventFlags::empty() };
            let flags = flag(want != Want::Write, EventFlags::IN)
                | flag(want != Want::Read, EventFlags::OUT);
            // SAFETY: the client's pipe owns the descriptor.
            let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
            let change = if client.watched.is_some() {
                epoll::modify
            } else {
                epoll::add
            };
            change(&self.events, descriptor, EventData::new_u64(id), flags)?;
            client.watched = Some(alarm);
        }
        Ok(true)
    }

    fn let_events_wake_thread(&self, flags: EventFlags) {
        epoll::modify(&self.wakers, &self.events, EventData::new_u64(0), flags)
            .expect("the event set is watched");
    }
}

impl Chores for Service {
    fn take_over(&self) {
        let mut helpers = lock(&self.helpers);
        *helpers += 1;
        if *helpers == 1 {
            self.let_events_wake_thread(EventFlags::empty());
        }
    }

    fn work(&self) -> bool {
        let Ok(mut desk) = self.desk.try_lock() else {
            // Whoever is serving may need this core.
            std::thread::yield_now();
            return false;
        };
        self.round(&mut desk)
    }

    fn is_in_demand(&self) -> bool {
        let demand = self.demand.load(Ordering::Relaxed);
        self.demand
            .store(demand.saturating_sub(1), Ordering::Relaxed);
        // A non-blocking call must not sleep through a delayed server's requests.
        demand > 0 && self.host.delay.is_none()
    }

    fn hand_back(&self) {
        let mut helpers = lock(&self.helpers);
        *helpers -= 1;
        if *helpers == 0 {
            self.let_events_wake_thread(EventFlags::IN);
            if self.needs_polling.load(Ordering::SeqCst)
                && self.sleeps_soundly.load(Ordering::SeqCst)
            {
                self.wake_thread();
            }
        }
    }
}
