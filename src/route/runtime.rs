//! What one rank holds for the length of a job.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::Requests;
use super::direct::Registry;
use super::network::Network;
use super::order;
use super::stats::Counters;
use crate::boot::{Boot, Control, FailureDetector, Topology, say};
use crate::memory::{Arena, Heap, RankBlock, Segment, Span, lock, share_globals};
use crate::observe::Observer;
use crate::progress::Waiter;
use crate::transport::{Environment, Need, Transports};
use crate::{Error, Link, Options, Result};

/// Registering commits every page, and larger globals may be arrays that are mostly never touched.
const REGISTERED_GLOBALS_BYTES: usize = 64 << 20;

pub(crate) struct Runtime {
    /// Operations must leave the inlined path: they are counted or observed, or the job has ended.
    detour: AtomicBool,
    ended: AtomicBool,
    pub(crate) boot: Arc<dyn Boot>,
    pub(crate) topology: Arc<Topology>,
    pub(crate) arena: Arc<Arena>,
    pub(crate) heap: Mutex<Heap>,
    /// Where the ranges of `options.globals` lie.
    pub(crate) globals: Vec<Segment>,
    pub(crate) waiter: Waiter,
    pub(crate) counters: Arc<Counters>,
    pub(crate) observer: Option<Arc<Observer>>,
    pub(crate) options: Options,
    transports: Transports,
    /// `None` in a job of one node.
    pub(super) network: Option<Arc<Network>>,
    #[cfg(feature = "cuda")]
    pub(super) proxy: super::device::Proxy,
    control: Arc<Control>,
    failure_detector: Mutex<Option<FailureDetector>>,
    local_index: usize,
}

impl Runtime {
    /// Collective. Fails on every rank or on none.
    pub(crate) fn start(boot: Arc<dyn Boot>, options: Options) -> Result<Arc<Self>> {
        let topology = Arc::new(Topology::discover(&*boot, &options)?);
        let arena = Arc::new(Arena::share(&*boot, &topology)?);
        let local_index = topology.local_index(topology.rank);
        let mut heap = Heap::new(arena.clone(), local_index, topology.machine_ranks);
        // SAFETY: only `raw::start_sharing_globals` sets the ranges. It requires that the program's
        // other threads leave them alone, and ours start later.
        let globals = unsafe { share_globals(&arena, &mut heap, &options.globals, boot.size()) };
        let globals = boot.agree(globals)?;
        let control = Control::start(&boot, &topology, &options)?;
        let observer = Observer::start(&boot, &control, &topology, (&arena, &mut heap), &options)?;
        let environment = Environment {
            boot: &boot,
            topology: &topology,
            control: &control,
            arena: &arena,
            options: &options,
        };
        let transports = Transports::start(&environment)?;
        let failure_detector = FailureDetector::start(&boot, &control, &topology, &options)?;
        let counters = Arc::new(Counters::new(options.stats));
        let start = || Network::start(&environment, &transports, &topology, &counters);
        let network = (topology.nodes.len() > 1).then(start).transpose();
        let started = network.as_ref().ok().cloned().flatten();
        let network = boot
            .agree(network.map_err(Error::starting("starting the progress engine")))
            .inspect_err(|_| disconnect(started.as_deref(), &control, &transports))?;
        for (range, segment) in options.globals.iter().zip(&globals) {
            let name = Some("the global variables");
            (observer.iter()).for_each(|observer| observer.allocated(segment, name, range.start));
        }
        let observed = observer
            .as_deref()
            .is_some_and(Observer::follows_operations);
        let mut runtime = Self {
            detour: AtomicBool::new(options.stats || observed),
            ended: AtomicBool::new(false),
            heap: Mutex::new(heap),
            globals: Vec::new(),
            waiter: Waiter {
                boot: boot.clone(),
                arena: arena.clone(),
                local_index,
                crowded: topology.crowded,
                timeout: options.timeout,
                engine: network.as_ref().map(|network| network.engine.clone()),
                observer: observer.clone(),
            },
            observer,
            counters,
            transports,
            network,
            #[cfg(feature = "cuda")]
            proxy: Default::default(),
            control,
            failure_detector: Mutex::new(Some(failure_detector)),
            boot,
            topology,
            arena,
            options,
            local_index,
        };
        for mut segment in globals {
            // If that fails, they are reached through the server.
            let _ =
                (segment.bytes <= REGISTERED_GLOBALS_BYTES).then(|| runtime.expose(&mut segment));
            runtime.globals.push(segment);
        }
        Ok(Arc::new(runtime))
    }

    pub(super) fn network(&self) -> &Arc<Network> {
        self.network.as_ref().expect("the job has several nodes")
    }

    /// The registry for `segment`, if the job has the direct route and the segment has memory.
    fn registry(&self, segment: &Segment) -> Option<&Registry> {
        self.network
            .as_ref()?
            .registry
            .as_deref()
            .filter(|_| segment.bytes > 0)
    }

    /// Lets the direct route use this rank's allocation `segment` in place, as a local side.
    pub(crate) fn register(&self, segment: &Segment) {
        self.registry(segment)
            .inspect(|registry| registry.add(segment, true));
    }

    /// The registry, if the direct route copies local memory that is not registered.
    fn local_registry(&self) -> Option<&Registry> {
        let registry = self.network.as_ref()?.registry.as_deref();
        registry.filter(|registry| registry.capabilities.registers_local)
    }

    pub(crate) fn stages_unregistered(&self) -> bool {
        self.local_registry().is_some()
    }

    /// Lets the direct route use `memory`, which is outside the arena, in place until `remove_local`.
    pub(crate) fn add_local(&self, memory: Span<'static>) {
        self.local_registry()
            .inspect(|it| it.insert(memory, Need::Surplus));
    }

    pub(crate) fn remove_local(&self, start: usize) {
        self.local_registry().inspect(|it| it.forget(start));
    }

    /// Lets other nodes reach this rank's allocation `segment` directly, if the job has that route.
    pub(crate) fn expose(&self, segment: &mut Segment) -> std::io::Result<()> {
        if let Some(registry) = self.registry(segment) {
            registry.expose(&self.waiter, segment)?;
            segment.set_exposed();
        }
        Ok(())
    }

    /// The device, port and address index that the transports have chosen, if any.
    pub(crate) fn device(&self) -> Option<(String, u8, u8)> {
        self.transports
            .iter()
            .find_map(|transport| transport.device())
    }

    /// What carries requests to the servers, and the libfabric provider that the job uses, if any.
    pub(crate) fn link(&self) -> (Link, Option<String>) {
        let provider = self.transports.iter().find_map(|it| it.provider());
        (self.transports.messages.capabilities().link, provider)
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

    fn block(&self) -> &RankBlock {
        self.arena.block(self.local_index)
    }

    /// Completes everything that any context of this rank has issued.
    pub(crate) fn quiesce(&self) -> Result<()> {
        self.quiesce_only(Requests::All)
    }

    /// As `quiesce`, for some of the `requests`.
    pub(crate) fn quiesce_only(&self, requests: Requests) -> Result<()> {
        std::sync::atomic::fence(Ordering::SeqCst);
        if let Some(network) = &self.network {
            order::quiesce(self, network, requests)?;
        }
        self.observer
            .iter()
            .for_each(|observer| observer.quiesced());
        Ok(())
    }

    /// Frees this rank's allocations that every holder has let go of.
    #[inline]
    pub(crate) fn reclaim(&self) -> Result<()> {
        self.arena.unmap_unused();
        #[cfg(feature = "cuda")]
        if self.arena.device_parts.should_collect() {
            self.collect_device_parts()?;
        }
        if !self.block().has_released() {
            return Ok(());
        }
        let released = lock(&self.heap).take_released();
        released.into_iter().try_for_each(|slot| self.free(slot))
    }

    /// Frees an allocation of this rank's that no rank will touch again.
    pub(crate) fn free(&self, slot: u32) -> Result<()> {
        let key = self.arena.table().key(slot);
        #[cfg(feature = "cuda")]
        if self.arena.device_parts.release(&self.arena, key) {
            return Ok(());
        }
        self.observer
            .iter()
            .for_each(|observer| observer.freed(key));
        if self.transports.direct.is_some()
            && let Some((segment, _)) = self.arena.table().find(key)
            && let Some(registry) = self.registry(&segment)
        {
            registry.remove(&self.waiter, &segment)?;
        }
        lock(&self.heap).free(slot);
        Ok(())
    }

    /// Collective. Ends the job on this rank, once no rank will start another operation.
    pub(crate) fn stop(&self) -> Result<()> {
        self.quiesce()?;
        if self.ended.swap(true, Ordering::AcqRel) {
            return Err(Error::Ended);
        }
        self.detour.store(true, Ordering::Relaxed);
        if let Some(observer) = &self.observer {
            observer.finish(&*self.boot)?;
        }
        // After a mismatch there is no last barrier, so another rank may still compute, and die.
        self.boot.gather(0_u8)?;
        // Until here, this rank's server may have had to pass on what another rank waits for.
        (self.network.iter()).for_each(|it| it.is_ending.store(true, Ordering::Release));
        // CUDA wants every mapping closed before its memory is freed.
        #[cfg(feature = "cuda")]
        (self.arena.device_parts).clear(&self.arena, &self.heap, false)?;
        drop(lock(&self.failure_detector).take());
        // Servers stop last, and a detector would take that for a death.
        self.boot.gather(0_u8)?;
        disconnect(self.network.as_deref(), &self.control, &self.transports);
        // A window that outlives the job keeps the arena mapped, but need not keep these pages.
        self.reclaim()?;
        #[cfg(feature = "cuda")]
        (self.arena.device_parts).clear(&self.arena, &self.heap, true)?;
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

/// Stops the threads, and lets go of connections and registrations.
fn disconnect(network: Option<&Network>, control: &Control, transports: &Transports) {
    network.iter().for_each(|network| network.stop());
    control.stop();
    transports.iter().for_each(|transport| transport.stop());
}

impl Drop for Runtime {
    fn drop(&mut self) {
        disconnect(self.network.as_deref(), &self.control, &self.transports);
    }
}
