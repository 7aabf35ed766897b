//! Collective allocation, and the collective calls on what it returns.

use std::collections::BTreeMap;

use bytemuck::{Pod, Zeroable};
use farspan_accumulate::{Element, ElementType};

use super::Team;
use crate::access::Allocation;
use crate::boot::say;
use crate::memory::{Contents, Segment, Shortage, lock};
use crate::{Context, Error, Mutexes, Rdma, Result, Window};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Request {
    len: usize,
    element: usize,
    /// What the node can still commit, as this member sees it.
    available: usize,
}

impl Request {
    fn element(&self) -> ElementType {
        ElementType::from_code(self.element as u8).expect("members send valid codes")
    }

    fn bytes(&self) -> u128 {
        self.len as u128 * self.element().bytes() as u128
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Outcome {
    segment: Segment,
    /// 0, or a `Shortage`.
    shortage: u32,
    /// 0, or the `errno` for which it is not registered for RDMA.
    unregistered: i32,
}

impl Outcome {
    /// Allocates this rank's part for the team of `context`.
    pub(super) fn allocate(context: &Context, bytes: usize, contents: Contents) -> Self {
        let runtime = context.runtime();
        let allocated = lock(&runtime.heap).allocate(bytes, contents, Allocation::holders(context));
        match allocated {
            Ok(mut segment) => {
                // Registering would commit the pages.
                let adapter = runtime
                    .adapter
                    .as_ref()
                    .filter(|_| contents != Contents::LazyZero);
                let refusal = adapter.and_then(|adapter| adapter.expose(&mut segment).err());
                Self {
                    segment,
                    shortage: 0,
                    unregistered: refusal
                        .map_or(0, |cause| cause.raw_os_error().unwrap_or(libc::EIO)),
                }
            }
            Err(shortage) => Self {
                segment: Segment::new(0, bytes, Zeroable::zeroed()),
                shortage: shortage as u32,
                unregistered: 0,
            },
        }
    }

    /// Fails, freeing the caller's own part, if any of `all` failed.
    pub(super) fn check(&self, all: &[Self], parent: &Context) -> Result<()> {
        let Some(rank) = all.iter().position(|outcome| outcome.shortage != 0) else {
            return self.check_registered(all, parent);
        };
        if self.shortage == 0 && self.segment.key != Zeroable::zeroed() {
            parent.runtime().free(self.segment.key.slot)?;
        }
        let cause = match all[rank].shortage as usize {
            code if code == Shortage::Slots as usize => {
                "its node has too many live allocations".to_owned()
            }
            code if code == Shortage::Pages as usize => {
                "its machine's free memory and cgroup limit do not allow it".to_owned()
            }
            _ => format!(
                "its node's shared address space ({} bytes on this node) is full; see `ulimit -v` and `ulimit -f`",
                lock(&parent.runtime().heap).arena_bytes()
            ),
        };
        let (rank, bytes) = (parent.world_rank(rank)?, all[rank].segment.bytes);
        Err(Error::OutOfMemory(format!(
            "rank {rank} cannot allocate {bytes} bytes: {cause}"
        )))
    }

    /// A part that is not registered is reached through its node's server, unless RDMA is required.
    fn check_registered(&self, all: &[Self], parent: &Context) -> Result<()> {
        static WARNING: std::sync::Once = std::sync::Once::new();
        let Some(rank) = all.iter().position(|outcome| outcome.unregistered != 0) else {
            return Ok(());
        };
        let cause = format!(
            "{} bytes of rank {} cannot be registered for RDMA: {}; raise the locked-memory limit \
             of the ranks: `ulimit -l unlimited`",
            all[rank].segment.bytes,
            parent.world_rank(rank)?,
            std::io::Error::from_raw_os_error(all[rank].unregistered),
        );
        if parent.runtime().options.rdma == Rdma::Require {
            parent.runtime().free(self.segment.key.slot)?;
            return Err(Error::OutOfMemory(format!(
                "FARSPAN_RDMA=require, but {cause}"
            )));
        }
        if parent.rank() == 0 {
            WARNING.call_once(|| {
                say(&format!(
                    "farspan: warning: some windows go without RDMA, because {cause}"
                ))
            });
        }
        Ok(())
    }

    pub(super) fn join(context: &Context, outcomes: impl IntoIterator<Item = Self>) -> Allocation {
        Allocation::new(
            context,
            outcomes
                .into_iter()
                .map(|outcome| outcome.segment)
                .collect(),
        )
    }
}

impl Team {
    /// Collective. A window of `len` zeroed elements on this rank. Lengths may differ or be zero.
    ///
    /// If a node cannot hold its members' requests, every member gets [`Error::OutOfMemory`].
    pub fn allocate<T: Element>(&self, len: usize) -> Result<Window<T>> {
        self.allocate_untyped("allocate", len, T::TYPE, Contents::Zero)
            .map(Window::new)
    }

    /// Collective. Mutexes, of which this rank owns `count`. Counts may differ or be zero.
    pub fn mutexes(&self, count: usize) -> Result<Mutexes> {
        self.allocate_untyped(
            "mutexes",
            Mutexes::bytes(count),
            ElementType::U8,
            Contents::LazyZero,
        )
        .map(Mutexes::new)
    }

    pub(crate) fn allocate_untyped(
        &self,
        call: &'static str,
        len: usize,
        element: ElementType,
        contents: Contents,
    ) -> Result<Allocation> {
        let runtime = self.runtime();
        let bytes = len.saturating_mul(element.bytes());
        // Everyone measures before anyone commits, so all come to the same verdict.
        let propose = |wanted| {
            let available = lock(&runtime.heap).available(wanted);
            self.exchange(
                call,
                Request {
                    len,
                    element: element.code().into(),
                    available,
                },
            )
        };
        let requests = propose(bytes)?;
        self.check_types(call, &requests);
        // All members are here, so all windows that they dropped before have been released.
        runtime.reclaim()?;
        if self.check_room(&requests).is_err() {
            lock(&runtime.heap).trim_cache(0);
            self.meet(call)?;
            self.check_room(&propose(usize::MAX)?)?;
        }
        let mine = Outcome::allocate(self, bytes, contents);
        if let Some(observer) = runtime.observer.as_ref().filter(|_| mine.shortage == 0) {
            let name = (contents == Contents::LazyZero).then_some("the library's memory");
            observer.allocated(
                &mine.segment,
                name,
                runtime.arena.base().addr() + mine.segment.offset,
            );
        }
        let all = self.exchange(call, mine)?;
        mine.check(&all, self)?;
        Ok(Outcome::join(self, all))
    }

    fn check_types(&self, call: &str, requests: &[Request]) {
        if let Some(rank) = requests
            .iter()
            .position(|request| request.element != requests[0].element)
        {
            let name = |rank: usize| {
                format!(
                    "rank {} called {call} of {}",
                    self.group.members[rank].world_rank,
                    requests[rank].element()
                )
            };
            self.abort(&format!(
                "collective mismatch: {}, but {}",
                name(0),
                name(rank)
            ));
        }
    }

    fn check_room(&self, requests: &[Request]) -> Result<()> {
        let mut nodes = BTreeMap::new();
        for (member, request) in self.group.members.iter().zip(requests) {
            let (wanted, available) = nodes.entry(member.node).or_insert((0, usize::MAX));
            *wanted += request.bytes();
            *available = request.available.min(*available);
        }
        let Some((node, (wanted, available))) = nodes
            .into_iter()
            .find(|(_, (wanted, available))| *wanted > *available as u128)
        else {
            return Ok(());
        };
        let on_node = self
            .group
            .members
            .iter()
            .zip(requests)
            .filter(|(member, _)| member.node == node);
        let (member, largest) = on_node
            .max_by_key(|(_, request)| request.bytes())
            .expect("a node has members");
        Err(Error::OutOfMemory(format!(
            "{} was asked for {wanted} bytes, {} of them by rank {}, but its free memory, cgroup limit and `ulimit -v` allow {available}",
            self.runtime().topology.name_node(node as usize),
            largest.bytes(),
            member.world_rank,
        )))
    }

    /// Meets the other members once none of them has an operation under way, on any context.
    fn meet_over(&self, call: &'static str, allocation: &Allocation) -> Result<()> {
        if !allocation.belongs_to(self) {
            return Err(Error::invalid(format!(
                "{call}: the window was allocated by another team"
            )));
        }
        self.runtime().quiesce()?;
        let all = self.exchange(call, allocation.identity())?;
        if let Some(rank) = all
            .iter()
            .position(|&identity| identity != allocation.identity())
        {
            let other = self.world_rank(rank)?;
            self.abort(&format!(
                "collective mismatch: this rank and rank {other} called {call} on different windows"
            ));
        }
        Ok(())
    }

    /// Collective. A [`barrier`](Self::barrier) that completes the operations of every context.
    /// Members that name different windows of this team end the job, so afterwards each knows that
    /// all are at the same point in their use of `window`.
    pub fn barrier_on<T: Element>(&self, window: &Window<T>) -> Result<()> {
        self.meet_over("barrier_on", &window.allocation)
    }

    /// Collective. Frees a window of this team now, after completing all operations on it.
    pub fn free<T: Element>(&self, window: Window<T>) -> Result<()> {
        self.free_untyped(window.allocation)
    }

    pub(crate) fn free_untyped(&self, allocation: Allocation) -> Result<()> {
        self.meet_over("free", &allocation)?;
        allocation.free_own()?;
        // Under `ulimit -v`, the program may need the addresses of its neighbours' parts at once.
        if self.runtime().arena.is_limited() {
            self.meet("end of free")?;
            self.runtime().arena.unmap_unused();
        }
        Ok(())
    }

    /// Collective. Lends `body` this rank's own elements of a window of this team.
    ///
    /// It sees all earlier operations of all members, and their later ones see what it wrote.
    pub fn with_local<T: Element, R>(
        &self,
        window: &mut Window<T>,
        body: impl FnOnce(&mut [T]) -> R,
    ) -> Result<R> {
        self.meet_over("with_local", &window.allocation)?;
        // SAFETY: every member has borrowed its window mutably and has nothing under way, and none
        // gets it back before all have met again.
        let elements = unsafe {
            std::slice::from_raw_parts_mut(window.allocation.as_ptr().cast(), window.local_len())
        };
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| body(elements)));
        // Going on without the second meeting would let this rank write what others still borrow.
        let result = outcome.unwrap_or_else(|_| self.abort("panicked inside with_local"));
        self.meet_over("end of with_local", &window.allocation)
            .unwrap_or_else(|error| self.abort(&error.to_string()));
        Ok(result)
    }
}
