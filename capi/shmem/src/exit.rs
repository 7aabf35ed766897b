//! `shmem_global_exit`, which lets the PEs that are waiting in the library flush their C streams.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::mpsc;
use std::time::Duration;

use farspan::{Atomic, Result, Team, Window, raw};

/// The word that another PE sets to ask for a flush, and the one that this PE sets after it.
const ASKED: usize = 0;
const FLUSHED: usize = 1;

/// How long the caller waits for the next PE's answer. One that is computing never gives one.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct GlobalExit {
    world: Team,
    words: Window<u64>,
}

impl GlobalExit {
    /// Collective.
    pub fn new(world: &Team) -> Result<Self> {
        Ok(Self {
            world: world.clone(),
            words: raw::allocate_sparse(world, 2)?,
        })
    }

    /// Waiting threads call this at the start, and then now and then.
    #[inline]
    pub fn flush_if_asked(&self) {
        let asked = raw::own_word(&self.words, ASKED);
        if asked.load(Relaxed) != 0 && asked.swap(0, SeqCst) != 0 {
            self.flush();
        }
    }

    fn flush(&self) {
        raw::flush_c_streams();
        raw::own_word(&self.words, FLUSHED).store(1, SeqCst);
    }

    /// Ends every PE with `status`.
    pub fn exit(&'static self, status: i32) -> ! {
        // Another thread asks, since an operation on a PE that is stuck would never return.
        let (progress, steps) = mpsc::channel();
        let _ =
            std::thread::Builder::new().spawn(move || self.flush_all(&|| _ = progress.send(())));
        while steps.recv_timeout(PATIENCE).is_ok() {}
        raw::exit(&self.world, status)
    }

    fn flush_all(&self, step_done: &dyn Fn()) -> Result<()> {
        // The default context may have operations that must go first, and that never end.
        let (context, pes) = (self.world.new_context(), 0..self.world.size());
        for pe in pes.clone() {
            context.atomic(self.words.at(pe, ASKED)?, Atomic::Set(1))?;
            step_done();
        }
        self.flush();
        for pe in pes {
            while context.fetch_atomic(self.words.at(pe, FLUSHED)?, Atomic::Fetch)? == 0 {
                std::thread::sleep(Duration::from_millis(1));
            }
            step_done();
        }
        Ok(())
    }
}
