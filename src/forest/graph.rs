//! Set-up: checking the edges, and telling each root's owner who names it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Edge;
use super::pattern::Pattern;
use crate::{Error, Result, Team};

/// Set-up takes several collectives, which only threads that share a team can pair wrongly.
pub(super) const OUT_OF_STEP: &str =
    "threads made forests or channels on one team at the same time";

/// One of the three slices that operations read and write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Roots,
    Leaves,
    /// One place for each leaf of each local root.
    Slots,
}

/// The edges between this rank and one member, which may be itself. Both ends list an edge at the
/// same position: in the order of the leaves.
pub(super) struct Link {
    pub rank: usize,
    /// The local leaves whose roots are there.
    pub leaves: Pattern,
    /// The local roots that the leaves there name.
    pub roots: Pattern,
}

/// The incoming edges, ordered by root, then by the leaf's rank and index.
pub(super) struct Slots {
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
    pub links: Vec<Link>,
    slot_order: OnceLock<Slots>,
}

impl Graph {
    pub fn new(team: &Team, roots: usize, mut edges: Vec<Edge>) -> Result<Self> {
        static FORESTS: AtomicUsize = AtomicUsize::new(0);
        let mut members = vec![[0; 2]; team.size()];
        let serial = FORESTS.fetch_add(1, Ordering::Relaxed);
        team.fcollect(&[roots, serial], members.as_flattened_mut())?;
        let root_counts: Vec<usize> = members.iter().map(|[roots, _]| *roots).collect();

        edges.sort_unstable_by_key(|edge| edge.leaf);
        agree(team, find_fault(&edges, &root_counts))?;
        let leaves = edges.last().map_or(0, |edge| edge.leaf + 1);
        edges.sort_by_key(|edge| edge.rank);
        let links = find_links(team, roots, &edges)?;
        Ok(Self {
            team: team.clone(),
            identity: members[0][1],
            roots,
            leaves,
            slots: links.iter().map(|link| link.roots.len).sum(),
            links,
            slot_order: OnceLock::new(),
        })
    }

    /// More than any index of a pattern on `side`.
    pub fn extent(&self, side: Side) -> usize {
        match side {
            Side::Roots => self.roots,
            Side::Leaves => self.leaves,
            Side::Slots => self.slots,
        }
    }

    pub fn pattern(&self, link: usize, side: Side) -> &Pattern {
        match side {
            Side::Roots => &self.links[link].roots,
            Side::Leaves => &self.links[link].leaves,
            Side::Slots => &self.slot_order().by_link[link],
        }
    }

    /// Made on first use, as broadcast and reduce have no need of it.
    pub fn slot_order(&self) -> &Slots {
        self.slot_order.get_or_init(|| {
            let roots = self.links.iter().flat_map(|link| link.roots.indices());
            let mut sorted: Vec<(usize, usize)> = roots.zip(0..).collect();
            sorted.sort_unstable();
            let mut slot_of_edge = vec![0; sorted.len()];
            for (slot, &(_, edge)) in sorted.iter().enumerate() {
                slot_of_edge[edge] = slot;
            }
            let mut slots = slot_of_edge.into_iter();
            let pattern = |link: &Link| Pattern::new(slots.by_ref().take(link.roots.len).collect());
            Slots {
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

/// Collective. Fails on every member with the first member's fault, if any has one.
fn agree(team: &Team, fault: Option<String>) -> Result<()> {
    let line = fault.map(|fault| format!("bad forest on rank {}: {fault}\n", team.rank()));
    let all = team.collect(line.unwrap_or_default().as_bytes())?;
    match String::from_utf8_lossy(&all).lines().next() {
        Some(first) => Err(Error::Invalid(first.to_owned())),
        None => Ok(()),
    }
}

/// Collective. `edges` are in the order of their ranks, and then of their leaves.
fn find_links(team: &Team, own_roots: usize, edges: &[Edge]) -> Result<Vec<Link>> {
    // For each member, the start and the end of the edges that lead to it, and of those from it.
    let mut outgoing = vec![[0; 2]; team.size()];
    let mut start = 0;
    for group in edges.chunk_by(|a, b| a.rank == b.rank) {
        outgoing[group[0].rank] = [start, start + group.len()];
        start += group.len();
    }
    let mut incoming = vec![[0; 2]; team.size()];
    team.all_to_all(outgoing.as_flattened(), incoming.as_flattened_mut())?;

    let mut published = team.allocate::<usize>(edges.len())?;
    team.with_local(&mut published, |roots| {
        for (root, edge) in roots.iter_mut().zip(edges) {
            *root = edge.root;
        }
    })?;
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
    team.free(published)?;
    // The kernels trust these indices, so do not rely on the other members' checks alone.
    let in_range = named.iter().flatten().all(|&root| root < own_roots);
    assert!(in_range, "{OUT_OF_STEP}");

    let link = |(rank, roots): (usize, Vec<usize>)| {
        let [start, end] = outgoing[rank];
        (start < end || !roots.is_empty()).then(|| Link {
            rank,
            leaves: Pattern::new(edges[start..end].iter().map(|edge| edge.leaf).collect()),
            roots: Pattern::new(roots),
        })
    };
    Ok(named.into_iter().enumerate().filter_map(link).collect())
}
