//! What one rank holds for the length of a job.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::rdma::Adapter;
use super::server::{Directory, Server};
use super::stats::Counters;
use super::{FenceScope, Mode, Router, Transfer};
use crate::boot::{Boot, Control, FailureDetector, Topology, say};
use crate::memory::{Arena, Heap, RankBlock, Segment, Waiter, lock, share_globals};
use crate::observe::Observer;
use crate::{Error, Options, Result};

/// Registering commits every page, and larger globals may be arrays that are mostly never touched.
const REGISTERED_GLOBALS_BYTES: usize = 64 << 20;

pub(crate) struct Runtime {
    /// Operations must leave the inlined path: they are counted or observed, or the job has ended.
    detour: AtomicBool,
    ended: AtomicBool,
    pub(crate) boot: Arc<dyn Boot>,
    pub(crate) topology: Topology,
    pub(crate) arena: Arc<Arena>,
    pub(crate) heap: Mutex<Heap>,
    /// Where the ranges of `options.adopted` lie.
    pub(crate) adopted: Vec<Segment>,
    pub(crate) waiter: Waiter,
    /// On every rank if the job uses RDMA, else on none.
    pub(crate) adapter: Option<Arc<Adapter>>,
    pub(crate) counters: Counters,
    pub(crate) observer: Option<Arc<Observer>>,
    pub(crate) options: Options,
    pub(super) directory: Directory,
    pub(super) streams: Mutex<Vec<Weak<Router>>>,
    server: Mutex<Option<Server>>,
    pub(crate) control: Arc<Control>,
    failure_detector: Mutex<Option<FailureDetector>>,
    local_index: usize,
}

impl Runtime {
    /// Collective. Fails on every rank or on none.
    pub(crate) fn start(boot: Arc<dyn Boot>, options: Options) -> Result<Arc<Self>> {
        let topology = Topology::discover(&*boot, &options)?;
        let arena = Arc::new(Arena::share(&*boot, &topology)?);
        let local_index = topology.local_index(topology.rank);
        let mut heap = Heap::new(arena.clone(), local_index, topology.machine_ranks);
        // SAFETY: `raw::start_adopting`'s caller vouches for its threads, and ours start later.
        let mut adopted =
            boot.agree(unsafe { share_globals(&arena, &mut heap, &options.adopted) })?;
        let control = Control::start(&boot, &topology, &options)?;
        let observer = Observer::start(&boot, &control, &topology, &options)?;
        let waiter = |chores| {
            Waiter::new(
                boot.clone(),
                arena.clone(),
                &topology,
                options.timeout,
                chores,
                observer.clone().map(|observer| observer as _),
            )
        };
        let adapter = Adapter::start(&boot, &topology, &arena, waiter(None), &options)?;
        let (server, directory) =
            Server::start_all(&boot, &topology, &arena, adapter.as_ref(), &options)?;
        let failure_detector = FailureDetector::start(&boot, &control, &topology, &options)?;
        for segment in &mut adopted {
            let adapter = adapter
                .as_ref()
                .filter(|_| segment.bytes <= REGISTERED_GLOBALS_BYTES);
            // If that fails, they are reached through the server.
            let _ = adapter.map(|adapter| adapter.expose(segment));
        }
        for (range, segment) in options.adopted.iter().zip(&adopted) {
            let name = Some("the global variables");
            (observer.iter()).for_each(|observer| observer.allocated(segment, name, range.start));
        }
        let observed = observer
            .as_deref()
            .is_some_and(Observer::follows_operations);
        let chores = server.as_ref().map(Server::chores);
        Ok(Arc::new(Self {
            detour: AtomicBool::new(options.stats || observed),
            ended: AtomicBool::new(false),
            heap: Mutex::new(heap),
            adopted,
            waiter: waiter(chores),
            adapter,
            observer,
            counters: Counters::new(options.stats),
            streams: Mutex::default(),
            server: Mutex::new(server),
            control,
            failure_detector: Mutex::new(Some(failure_detector)),
            boot,
            topology,
            arena,
            options,
            directory,
            local_index,
        }))
    }

    #[inline(always)]
    pub(super) fn takes_detour(&self) -> bool {
        self.detour.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn check_running(&self) -> Result<()> {
        if self.ended.load(Ordering::Acquire) {
            Err(Error::Ended)
        } else {
            Ok(())
        }
    }

    /// Whether `transfer`, to another node, goes by RDMA.
    #[inline]
    pub(super) fn goes_directly(&self, transfer: &Transfer, mode: Mode) -> bool {
        (self.adapter.as_ref()).is_some_and(|adapter| adapter.takes(transfer, mode))
    }

    fn block(&self) -> &RankBlock {
        self.arena.block(self.local_index)
    }

    /// Waits for any that another thread is dropping, since those still have operations under way.
    fn live_streams(&self) -> Vec<Arc<Router>> {
        loop {
            // Not upgraded under the lock, which dropping a stream takes.
            let streams = lock(&self.streams).clone();
            match streams.iter().map(Weak::upgrade).collect() {
                Some(streams) => return streams,
                None => std::thread::sleep(std::time::Duration::from_micros(50)),
            }
        }
    }

    /// Completes everything that any context of this rank has issued.
    pub(crate) fn quiesce(&self) -> Result<()> {
        std::sync::atomic::fence(Ordering::SeqCst);
        if self.topology.nodes.len() == 1 && !self.takes_detour() {
            return Ok(());
        }
        self.live_streams()
            .iter()
            .try_for_each(|stream| stream.fence_all(FenceScope::Everything))?;
        if let Some(observer) = &self.observer {
            // The checker must hear of accesses while their allocations are still there.
            observer.check(|origin| origin.flush());
        }
        Ok(())
    }

    /// Frees this rank's allocations that every holder has let go of.
    #[inline]
    pub(crate) fn reclaim(&self) -> Result<()> {
        self.arena.unmap_unused();
        if !self.block().has_released() {
            return Ok(());
        }
        let released = lock(&self.heap).take_released();
        released.into_iter().try_for_each(|slot| self.free(slot))
    }

    /// Frees an allocation of this rank's that no rank will touch again.
    pub(crate) fn free(&self, slot: u32) -> Result<()> {
        if let Some(observer) = &self.observer {
            observer.freed(self.arena.table().key(slot));
        }
        if let Some(adapter) = &self.adapter {
            adapter.withdraw(slot)?;
        }
        lock(&self.heap).free(slot);
        Ok(())
    }

    /// Collective. Ends the job on this rank, once no rank will start another operation.
    pub(crate) fn stop(&self) -> Result<()> {
        self.quiesce()?;
        self.ended.store(true, Ordering::Release);
        self.detour.store(true, Ordering::Relaxed);
        self.live_streams()
            .iter()
            .for_each(|stream| stream.disconnect());
        if let Some(observer) = &self.observer {
            observer.finish(&*self.boot)?;
        }
        drop(lock(&self.failure_detector).take());
        // Servers stop last: another rank may still be completing its writes.
        self.boot.gather(0_u8)?;
        self.control.stop();
        drop(lock(&self.server).take());
        self.adapter.iter().for_each(|adapter| adapter.stop());
        // A window that outlives the job keeps the arena mapped, but need not keep these pages.
        self.reclaim()?;
        lock(&self.heap).trim_cache(0);
        if self.options.stats {
            say(&format!(
                "farspan stats: rank={} {}",
                self.topology.rank,
                self.counters.read()
            ));
        }
        self.boot.leave();
        Ok(())
    }
}
