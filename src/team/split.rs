//! Making teams from a team. Every way comes down to a split by colour and key.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable, bytes_of};

use super::new_window::{Meeting, Words, maxima};
use super::{Call, Collective, Team};
use crate::route::Group;
use crate::{Context, Error, Result};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ColourAndKey {
    joins: u64,
    colour: u64,
    key: i64,
}

impl Context {
    /// Fails unless `ranks` are distinct ranks of this context's team.
    pub(super) fn check_members(&self, ranks: &[usize]) -> Result<()> {
        let mut listed = vec![false; self.size()];
        for &rank in ranks {
            self.group.member(rank)?;
            if std::mem::replace(&mut listed[rank], true) {
                return Err(Error::invalid(format!(
                    "rank {rank} is listed twice for a new team"
                )));
            }
        }
        Ok(())
    }

    /// The default context of a new team of `world_ranks`.
    pub(super) fn for_members(&self, world_ranks: impl IntoIterator<Item = usize>) -> Self {
        let group = Arc::new(Group::new(&self.runtime().topology, world_ranks));
        Self::shared(self.router.clone(), group)
    }
}

impl Collective<'_> {
    fn split(&mut self, colour: Option<usize>, key: i64) -> Result<Option<Team>> {
        let parent = self.team;
        let mine = ColourAndKey {
            joins: colour.is_some().into(),
            colour: colour.unwrap_or(0) as u64,
            key,
        };
        let choices = self.all_gather(mine)?;
        parent.runtime().reclaim()?;
        let joins_mine = |&rank: &usize| {
            colour.is_some() && (choices[rank].joins, choices[rank].colour) == (1, mine.colour)
        };
        let mut members: Vec<usize> = (0..parent.size()).filter(joins_mine).collect();
        members.sort_by_key(|&rank| choices[rank].key);

        let context = colour.map(|_| {
            let world_ranks = members
                .iter()
                .map(|&rank| parent.group.members[rank].world_rank as usize);
            parent.for_members(world_ranks)
        });
        let workspace = self.in_meeting(|meeting| meeting.workspace(context.as_ref()))?;
        Ok(workspace.map(Team::new))
    }
}

impl Team {
    /// Collective. The team of the members that gave the same `colour`, ordered by `key` and then
    /// by their rank here. A member that gives no colour joins none.
    pub fn split(&self, colour: Option<usize>, key: i64) -> Result<Option<Team>> {
        self.begin_in_turn(Call::named("split"))?.split(colour, key)
    }

    /// See [`crate::raw::assemble`].
    pub(crate) fn assemble(
        parent: &Context,
        world_ranks: &[usize],
        mut all_gather: impl FnMut(&[u8], &mut [u8]) -> Result<()>,
    ) -> Result<Team> {
        // Another member may need a held-back write before it can join.
        parent.router.flush()?;
        parent.runtime().reclaim()?;
        let context = parent.for_members(world_ranks.iter().copied());
        Team::meeting_through(&context, |mine| {
            let mut all = vec![Words::default(); context.size()];
            all_gather(bytes_of(&mine), bytemuck::cast_slice_mut(&mut all))?;
            Ok(maxima(all))
        })
    }

    /// The team of `context`, whose members learn the maxima of their words from `maxima`.
    pub(super) fn meeting_through(
        context: &Context,
        mut maxima: impl FnMut(Words) -> Result<Words>,
    ) -> Result<Team> {
        let (parent, maxima) = (context, &mut maxima);
        let workspace = Meeting { parent, maxima }.workspace(Some(context))?;
        Ok(Team::new(workspace.expect("this rank is a member")))
    }

    fn split_all(&self, call: Call, colour: usize) -> Result<Team> {
        Ok(self
            .begin_in_turn(call)?
            .split(Some(colour), 0)?
            .expect("a member with a colour joins a team"))
    }

    /// Collective. The members that share this rank's memory.
    pub fn node_team(&self) -> Result<Team> {
        self.split_all(Call::named("node_team"), self.node_of(self.rank())?)
    }

    /// Collective. The members that have the same place on their nodes as this rank has on its own.
    pub fn across_nodes(&self) -> Result<Team> {
        let earlier = &self.group.members[..self.rank()];
        let neighbours = earlier.iter().filter(|member| member.is_local());
        self.split_all(Call::named("across_nodes"), neighbours.count())
    }

    /// Collective. The team of `ranks`, in that order; `None` for the other members.
    ///
    /// Members may give different lists, to make disjoint teams at once.
    pub fn include(&self, ranks: &[usize]) -> Result<Option<Team>> {
        self.check_members(ranks)?;
        let place = ranks.iter().position(|&rank| rank == self.rank());
        let mut collective = self.begin_in_turn(Call::named("include"))?;
        let team = collective.split(place.map(|_| ranks[0]), place.unwrap_or(0) as i64)?;
        let world_ranks = |team: &Team| {
            team.group
                .members
                .iter()
                .map(|member| member.world_rank)
                .collect::<Vec<_>>()
        };
        let wanted: Vec<u32> = ranks
            .iter()
            .map(|&rank| self.group.members[rank].world_rank)
            .collect();
        let got = team.as_ref().map(world_ranks).filter(|got| *got != wanted);
        let rank = self.world_rank(self.rank())?;
        let complaint = got.map(|got| {
            format!("rank {rank} listed ranks {wanted:?} for a team, but {got:?} joined")
        });
        match collective.first_text(complaint.as_deref())? {
            Some(complaint) => Err(Error::Mismatch(complaint)),
            None => Ok(team),
        }
    }

    /// Collective. The team of the `size` ranks `start`, `start + stride` and so on; `None` for
    /// the other members. The stride may be negative.
    pub fn strided(&self, start: usize, stride: isize, size: usize) -> Result<Option<Team>> {
        let rank = |index: usize| {
            start
                .checked_add_signed(stride.checked_mul(index as isize)?)
                .filter(|&rank| rank < self.size())
        };
        let fits = (1..=self.size()).contains(&size) && (stride != 0 || size == 1);
        let ranks: Option<Vec<usize>> = fits.then(|| (0..size).map(rank).collect()).flatten();
        self.include(&ranks.ok_or_else(|| {
            Error::invalid(format!(
                "start {start}, stride {stride} and size {size} do not select distinct ranks of a team of {}",
                self.size()
            ))
        })?)
    }

    /// Collective. Lays the members out in rows of `width`, of which the last may be short, and
    /// returns this rank's row and column. All members give the same width.
    pub fn split_2d(&self, width: usize) -> Result<(Team, Team)> {
        if width == 0 {
            return Err(Error::invalid(
                "a 2-D split needs a width of at least 1, not 0",
            ));
        }
        let call = Call::named("split_2d").with_width(width);
        Ok((
            self.split_all(call, self.rank() / width)?,
            self.split_all(call, self.rank() % width)?,
        ))
    }

    /// What `rank` of this team is called in `other`, if it is a member there. Local.
    pub fn translate(&self, rank: usize, other: &Team) -> Result<Option<usize>> {
        if !Arc::ptr_eq(self.runtime(), other.runtime()) {
            return Err(Error::invalid("the two teams belong to different jobs"));
        }
        let world_rank = self.group.member(rank)?.world_rank;
        Ok(other
            .group
            .members
            .iter()
            .position(|member| member.world_rank == world_rank))
    }
}
