//! Making a team among just its members, while the other ranks go about their own business.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};
use farspan_accumulate::ElementType;

use super::allocate::Outcome;
use super::{Team, workspace_bytes};
use crate::access::Allocation;
use crate::memory::{Contents, Wakeup, lock};
use crate::route::{Group, Mode, SignalOp, Transfer};
use crate::{Context, Error, Result, Signal};

/// What each member of a new team tells each other.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Letter {
    /// A hash of the members, as the sender knows them.
    members: u64,
    workspace: Outcome,
}

/// A word that is 1 while the slot is full, and a letter.
const SLOT_BYTES: usize = 8 + size_of::<Letter>();

/// Where some ranks of a team can meet without the others. Each has a slot for each sender.
pub struct MeetingPlace {
    slots: Allocation,
    one_at_a_time: Mutex<()>,
}

impl MeetingPlace {
    /// Collective over `parent`.
    pub fn new(parent: &Team) -> Result<Self> {
        let bytes = parent.size() * SLOT_BYTES;
        Ok(Self {
            slots: parent.allocate_untyped(
                "meeting place",
                bytes,
                ElementType::U8,
                Contents::LazyZero,
            )?,
            one_at_a_time: Mutex::default(),
        })
    }

    /// The team of `ranks`: distinct ranks of the parent, the caller among them. Collective over
    /// just those, and any two ranks make the teams that they share in the same order.
    pub fn team(&self, ranks: &[usize]) -> Result<Team> {
        let _alone = lock(&self.one_at_a_time);
        let parent = &self.slots.context;
        if !ranks.contains(&parent.rank()) {
            return Err(Error::invalid(format!(
                "rank {} is not among the ranks {ranks:?}",
                parent.rank()
            )));
        }
        let world_ranks = ranks.iter().map(|&rank| parent.world_rank(rank));
        let world_ranks = world_ranks.collect::<Result<Vec<_>>>()?;
        let context = Context::shared(
            parent.router.clone(),
            Arc::new(Group::new(parent.runtime(), world_ranks)),
        );
        let mut members = DefaultHasher::new();
        ranks.hash(&mut members);
        let mine = Letter {
            members: members.finish(),
            workspace: Outcome::allocate(&context, workspace_bytes(&context), Contents::LazyZero),
        };
        ranks.iter().try_for_each(|&rank| self.send(rank, &mine))?;
        let mut workspaces = Vec::new();
        for &rank in ranks {
            let theirs = self.receive(rank)?;
            if theirs.members != mine.members {
                parent.abort(&format!(
                    "collective mismatch: this rank named the set {ranks:?}, but rank {rank} another"
                ));
            }
            workspaces.push(theirs.workspace);
        }
        // A rank that went on after a failure could overwrite a letter that is still unread.
        if let Err(error) = mine.workspace.check(&workspaces, &context) {
            parent.abort(&error.to_string());
        }
        let team = Team::new(Outcome::join(&context, workspaces));
        team.meet("a new team")?;
        Ok(team)
    }

    fn send(&self, rank: usize, letter: &Letter) -> Result<()> {
        let parent = &self.slots.context;
        let (target, slot) = (self.slots.target(rank)?, parent.rank() * SLOT_BYTES);
        let signal = SignalOp {
            word: target.at(slot),
            op: Signal::Set(1).into(),
        };
        let transfer = Transfer::put(
            target.at(slot + 8),
            bytemuck::bytes_of(letter),
            Some(signal),
        )?;
        parent.router.run(transfer, Mode::Internal)
    }

    fn receive(&self, rank: usize) -> Result<Letter> {
        let slot = self.slots.as_ptr().wrapping_add(rank * SLOT_BYTES);
        // SAFETY: an aligned word of this rank's, which only atomics touch.
        let full = unsafe { AtomicU64::from_ptr(slot.cast()) };
        let what = || format!("rank {rank} to join a collective of some of the ranks");
        let arrived = || full.load(Ordering::Acquire) != 0;
        (self.slots.context).wait_local(Wakeup::Announced, &what, arrived)?;
        full.store(0, Ordering::Relaxed);
        // SAFETY: the letter has arrived, and its sender writes no other before the team has met.
        Ok(unsafe { slot.add(8).cast::<Letter>().read() })
    }
}
