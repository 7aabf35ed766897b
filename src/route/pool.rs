//! The bound on the connections that this process opens on one transport, and which to retire.
//!
//! The pool never touches a connection: it sets a flag and wakes the lane's handler. So it needs
//! no peer's lock, and can be called under any.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::boot::{Control, Lease};
use crate::memory::lock;

/// A connection that takes longer to retire is not counted on. Its target may have been stopped.
const RETIRING_TIME: Duration = Duration::from_millis(20);

/// The flags publish nothing but themselves, and a wake-up follows each that is set.
struct Holder {
    waker: Waker,
    is_granted: AtomicBool,
    must_retire: AtomicBool,
    has_long_lease: AtomicBool,
    /// How often the pool has looked at it since its last use. Only a hint, so updates may race.
    age: AtomicU32,
}

impl Holder {
    fn set(&self, flag: &AtomicBool) {
        flag.store(true, Relaxed);
        self.waker.wake_by_ref();
    }
}

#[derive(Default)]
struct State {
    /// Those that may stay, in the order in which they are looked at.
    open: VecDeque<Arc<Holder>>,
    /// The others that have a slot, with the time at which they were asked for it.
    retiring: Vec<(Instant, Arc<Holder>)>,
    waiting: VecDeque<Arc<Holder>>,
    is_sweeping: bool,
}

impl State {
    /// Asks one connection to retire for each that waits, sparing those in recent use.
    fn evict(&mut self) {
        let (now, mut spared) = (Instant::now(), 0);
        let overdue = (self.retiring).partition_point(|(asked, _)| now - *asked > RETIRING_TIME);
        while self.retiring.len() - overdue < self.waiting.len()
            && let Some(holder) = self.open.pop_front()
        {
            if spared <= self.open.len() && holder.age.fetch_max(1, Relaxed) == 0 {
                spared += 1;
                self.open.push_back(holder);
            } else {
                holder.set(&holder.must_retire);
                self.retiring.push((now, holder));
            }
        }
    }

    /// Ends the long leases that are idle, and returns whether there is anything left to watch.
    fn sweep(&mut self) -> bool {
        let longest = Lease::LONG_IDLE.div_duration_f32(Control::REPEAT_INTERVAL) as u32;
        let is_long = |holder: &Arc<Holder>| holder.has_long_lease.load(Relaxed);
        self.open.retain(|holder| {
            let expires = is_long(holder) && holder.age.fetch_add(1, Relaxed) >= longest;
            if expires {
                holder.set(&holder.must_retire);
                self.retiring.push((Instant::now(), holder.clone()));
            }
            !expires
        });
        self.evict();
        self.is_sweeping = !self.waiting.is_empty() || self.open.iter().any(is_long);
        self.is_sweeping
    }
}

pub(super) struct Pool {
    most: usize,
    state: Mutex<State>,
    control: Arc<Control>,
}

impl Pool {
    pub(super) fn new(most: usize, control: &Arc<Control>) -> Arc<Self> {
        Arc::new(Self {
            most,
            state: Mutex::default(),
            control: control.clone(),
        })
    }

    /// Asks for a slot, in turn. `waker` is called if it is granted later, and when it is wanted back.
    pub(super) fn request(self: &Arc<Self>, waker: Waker) -> PoolSlot {
        let mut state = lock(&self.state);
        let has_room = state.open.len() + state.retiring.len() < self.most;
        let holder = Arc::new(Holder {
            waker,
            is_granted: has_room.into(),
            must_retire: false.into(),
            has_long_lease: false.into(),
            age: 0.into(),
        });
        if has_room {
            state.open.push_back(holder.clone());
        } else {
            state.waiting.push_back(holder.clone());
            state.evict();
            self.start_sweeping(&mut state);
        }
        let pool = self.clone();
        PoolSlot { pool, holder }
    }

    fn start_sweeping(self: &Arc<Self>, state: &mut State) {
        if !std::mem::replace(&mut state.is_sweeping, true) {
            let pool = Arc::downgrade(self);
            let sweep = move || pool.upgrade().is_some_and(|it| lock(&it.state).sweep());
            self.control.repeat(sweep);
        }
    }
}

/// The right to have one connection, or a place in the queue for it. It is dropped after the connection.
pub(super) struct PoolSlot {
    pool: Arc<Pool>,
    holder: Arc<Holder>,
}

impl PoolSlot {
    pub(super) fn is_granted(&self) -> bool {
        self.holder.is_granted.load(Relaxed)
    }

    pub(super) fn must_retire(&self) -> bool {
        self.holder.must_retire.load(Relaxed)
    }

    pub(super) fn note_use(&self) {
        self.holder.age.store(0, Relaxed);
    }

    /// Has the slot asked back once it has been idle for [`Lease::LONG_IDLE`].
    pub(super) fn note_long_lease(&self) {
        self.holder.has_long_lease.store(true, Relaxed);
        self.pool.start_sweeping(&mut lock(&self.pool.state));
    }
}

impl Drop for PoolSlot {
    fn drop(&mut self) {
        let state = &mut *lock(&self.pool.state);
        let is_other = |other: &Arc<Holder>| !Arc::ptr_eq(other, &self.holder);
        if !self.is_granted() {
            return state.waiting.retain(is_other);
        } else if self.must_retire() {
            state.retiring.retain(|(_, other)| is_other(other));
        } else {
            state.open.retain(is_other);
        }
        if let Some(next) = state.waiting.pop_front() {
            next.set(&next.is_granted);
            state.open.push_back(next);
            state.evict();
        }
    }
}
