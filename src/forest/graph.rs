//! Set-up: checking the edges, and telling each root's owner who names it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Edge;
use super::pattern::Pattern;
use crate::team::{Call, Collective};
use crate::{Error, Result, Team};

/// One of the three slices that operations read and write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Indexing {
    Roots,
    Leaves,
    /// One place for each leaf of each local root.
    Slots,
}

/// The edges between this rank and one member, which may be itself. Both ends list an edge at the
/// same position: in the order of the leaves.
pub(super) struct ForestLink {
    pub rank: usize,
    /// The local leaves whose roots are there.
    pub leaves: Pattern,
    /// The local roots that the leaves there name.
    pub roots: Pattern,
}

/// The incoming edges, ordered by root, then by the leaf's rank and index.
pub(super) struct SlotOrder {
    /// The root of each slot.
    pub owners: Vec<usize>,
    by_link: Vec<Pattern>,
}

pub(super) struct Graph {
    pub team: Team,
    /// The same on every member, and different for any two forests of a team.
    pub identity: usize,
    pub roots: usize,
    pub leaves: usize,
    pub slots: usize,
    /// In rank order.
    pub links: Vec<ForestLink>,
    slot_order: OnceLock<SlotOrder>,
}

impl Graph {
    pub fn new(team: &Team, roots: usize, mut edges: Vec<Edge>) -> Result<Self> {
        static FORESTS: AtomicUsize = AtomicUsize::new(0);
        let mut collective = team.begin(Call::named("Forest::new"))?;
        let members = collective.all_gather([roots, FORESTS.fetch_add(1, Ordering::Relaxed)])?;
        let root_counts: Vec<usize> = members.iter().map(|[roots, _]| *roots).collect();

        edges.sort_unstable_by_key(|edge| edge.leaf);
        let fault = find_fault(&edges, &root_counts);
        let fault = fault.map(|fault| format!("bad forest on rank {}: {fault}", team.rank()));
        if let Some(first) = collective.first_text(fault.as_deref())? {
            return Err(Error::Invalid(first));
        }
        let leaves = edges.last().map_or(0, |edge| edge.leaf + 1);
        edges.sort_by_key(|edge| edge.rank);
        let links = find_links(&mut collective, &edges)?;
        Ok(Self {
            team: team.clone(),
            identity: members[0][1],
            roots,
            leaves,
            slots: links.iter().map(|link| link.roots.len()).sum(),
            links,
            slot_order: OnceLock::new(),
        })
    }

    /// Checks that `len` elements hold a block for every index of `side`.
    #[inline]
    pub fn check_len(
        &self,
        operation: &str,
        side: Indexing,
        len: usize,
        block: usize,
    ) -> Result<()> {
        let (extent, name) = match side {
            Indexing::Roots => (self.roots, "roots"),
            Indexing::Leaves => (self.leaves, "leaves"),
            Indexing::Slots => (self.slots, "slots"),
        };
        if len >= extent.saturating_mul(block) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{operation}: the slice of {len} elements is too short for {extent} {name} in blocks of {block}"
        )))
    }

    pub fn pattern(&self, link: usize, side: Indexing) -> &Pattern {
        match side {
            Indexing::Roots => &self.links[link].roots,
            Indexing::Leaves => &self.links[link].leaves,
            Indexing::Slots => &self.slot_order().by_link[link],
        }
    }

    /// Made on first use, as broadcast and reduce have no need of it.
    pub fn slot_order(&self) -> &SlotOrder {
        self.slot_order.get_or_init(|| {
            let roots = self.links.iter().flat_map(|link| link.roots.indices());
            let mut sorted: Vec<(usize, usize)> = roots.zip(0..).collect();
            sorted.sort_unstable();
            let mut slot_of_edge = vec![0; sorted.len()];
            for (slot, &(_, edge)) in sorted.iter().enumerate() {
                slot_of_edge[edge] = slot;
            }
            let mut slots = slot_of_edge.into_iter();
            let pattern =
                |link: &ForestLink| Pattern::new(slots.by_ref().take(link.roots.len()).collect());
            SlotOrder {
                owners: sorted.iter().map(|&(root, _)| root).collect(),
                by_link: self.links.iter().map(pattern).collect(),
            }
        })
    }
}

/// `edges` are in the order of their leaves.
fn find_fault(edges: &[Edge], root_counts: &[usize]) -> Option<String> {
    let twice = edges.windows(2).find(|pair| pair[0].leaf == pair[1].leaf);
    if let Some(pair) = twice {
        return Some(format!(
            "leaf {} is listed twice, but a leaf has only one root",
            pair[0].leaf
        ));
    }
    edges
        .iter()
        .find_map(|&Edge { leaf, rank, root }| match root_counts.get(rank) {
            None => Some(format!(
                "leaf {leaf} names rank {rank}, but the team has {} ranks",
                root_counts.len()
            )),
            Some(&count) if root >= count => Some(format!(
                "leaf {leaf} names root {root} of rank {rank}, which has {count} roots"
            )),
            _ if leaf >= isize::MAX as usize => {
                Some(format!("leaf {leaf} lies beyond the end of any slice"))
            }
            _ => None,
        })
}

/// `edges` are in the order of their ranks, and then of their leaves.
fn find_links(collective: &mut Collective, edges: &[Edge]) -> Result<Vec<ForestLink>> {
    let team = collective.team;
    // For each member, the start and the end of the edges that lead to it, and of those from it.
    let mut outgoing = vec![[0; 2]; team.size()];
    let mut start = 0;
    for group in edges.chunk_by(|a, b| a.rank == b.rank) {
        outgoing[group[0].rank] = [start, start + group.len()];
        start += group.len();
    }
    let published = collective.allocate::<usize>(edges.len())?;
    let roots: Vec<usize> = edges.iter().map(|edge| edge.root).collect();
    (published.own_bytes()).copy_from(bytemuck::cast_slice::<_, u8>(&roots));
    // A member that hears of its edges can thus read them.
    let incoming = collective.all_to_all(&outgoing)?;
    let mut named: Vec<Vec<usize>> = incoming
        .iter()
        .map(|[start, end]| vec![0; end - start])
        .collect();
    team.scope(|scope| {
        for (rank, roots) in named.iter_mut().enumerate() {
            let [start, end] = incoming[rank];
            if start < end {
                scope.get(published.at(rank, start..end)?, roots)?;
            }
        }
        Ok(())
    })?;
    collective.free(published.allocation)?;

    let link = |(rank, roots): (usize, Vec<usize>)| {
        let [start, end] = outgoing[rank];
        (start < end || !roots.is_empty()).then(|| ForestLink {
            rank,
            leaves: Pattern::new(edges[start..end].iter().map(|edge| edge.leaf).collect()),
            roots: Pattern::new(roots),
        })
    };
    Ok(named.into_iter().enumerate().filter_map(link).collect())
}
