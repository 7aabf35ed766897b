//! How users say who owns what, and checking it against a shape and a team.

use super::grid::{Axes, Cut, Grid, MAX_AXES};
use super::invalid;
use crate::Result;
use crate::team::Collective;

/// How an array's elements are dealt to the ranks.
///
/// Each axis is cut into parts, and the ranks take the combinations of parts in row-major order.
/// Ranks that are left over, and those with an empty part, own nothing. Each list has one entry
/// for each axis, which is checked when an array is made.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Distribution {
    kind: Partition,
    parts: Option<Vec<usize>>,
    ghosts: Option<Vec<usize>>,
    periodic: Option<Vec<bool>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
enum Partition {
    #[default]
    Regular,
    Irregular(Vec<Vec<usize>>),
    Cyclic(Vec<usize>),
}

impl Distribution {
    /// One block for each rank, as near to equal cubes as the number of ranks allows.
    pub fn blocks() -> Self {
        Self::default()
    }

    /// Blocks with the given lengths along each axis, which must add up to the axis.
    pub fn irregular(lengths: impl IntoIterator<Item = impl AsRef<[usize]>>) -> Self {
        let lengths = lengths.into_iter().map(|axis| axis.as_ref().to_vec());
        Self {
            kind: Partition::Irregular(lengths.collect()),
            ..Self::default()
        }
    }

    /// Blocks of the shape `block`, dealt to the parts of each axis in turn, as in ScaLAPACK.
    pub fn cyclic(block: impl AsRef<[usize]>) -> Self {
        Self {
            kind: Partition::Cyclic(block.as_ref().to_vec()),
            ..Self::default()
        }
    }

    /// Cuts each axis into this many parts, rather than letting the library choose.
    #[must_use]
    pub fn parts(mut self, parts: impl AsRef<[usize]>) -> Self {
        self.parts = Some(parts.as_ref().to_vec());
        self
    }

    /// Surrounds each block with ghost cells, this many on both sides of each axis. Cyclic
    /// distributions cannot have any.
    #[must_use]
    pub fn ghosts(mut self, widths: impl AsRef<[usize]>) -> Self {
        self.ghosts = Some(widths.as_ref().to_vec());
        self
    }

    /// Says on which axes the ghost cells past one end mirror the other end. By default none do.
    #[must_use]
    pub fn periodic(mut self, periodic: impl AsRef<[bool]>) -> Self {
        self.periodic = Some(periodic.as_ref().to_vec());
        self
    }

    /// Collective. After it, all members come to the same verdict on their arguments.
    pub(super) fn check_agreed(&self, collective: &mut Collective, shape: &[usize]) -> Result<()> {
        let (mine, rank) = (format!("{shape:?} and {self:?}"), collective.team.rank());
        let first = collective.first_text(Some(&mine))?;
        let complaint = first.filter(|first| *first != mine).map(|first| {
            format!(
                "the ranks differ on an array's shape or distribution: rank 0 has {first}, but \
                 rank {rank} has {mine}"
            )
        });
        let complaint = collective.first_text(complaint.as_deref())?;
        complaint.map_or(Ok(()), |complaint| Err(invalid(complaint)))
    }

    pub(super) fn grid(&self, shape: &[usize], ranks: usize, element_bytes: usize) -> Result<Grid> {
        if !(1..=MAX_AXES).contains(&shape.len()) {
            return Err(invalid(format!(
                "an array has 1 to {MAX_AXES} dimensions, but the shape {shape:?} has {}",
                shape.len()
            )));
        }
        let ghosts = or_default("ghost widths", &self.ghosts, shape)?;
        let periodic = or_default("periodic flags", &self.periodic, shape)?;
        let padded = |axis: usize| shape[axis].saturating_add(ghosts[axis].saturating_mul(2));
        let bytes = (0..shape.len()).fold(element_bytes, |bytes, axis| {
            bytes.saturating_mul(padded(axis).max(1))
        });
        if bytes > isize::MAX as usize / 4 {
            return Err(invalid(format!(
                "an array of shape {shape:?} with ghost widths {ghosts:?} is too large to address"
            )));
        }
        if let Some(axis) = (0..shape.len()).find(|&at| periodic[at] && ghosts[at] > shape[at]) {
            return Err(invalid(format!(
                "{} ghost cells are more than the length {} of the periodic axis {axis}",
                ghosts[axis], shape[axis]
            )));
        }
        let grid = Grid {
            cuts: self.cuts(shape, ranks)?,
            shape: shape.into(),
            ghosts,
            periodic,
        };
        if grid.has_ghosts() && matches!(self.kind, Partition::Cyclic(_)) {
            return Err(invalid(
                "ghost cells need regular or irregular blocks, not a cyclic distribution".into(),
            ));
        }
        Ok(grid)
    }

    fn cuts(&self, shape: &[usize], ranks: usize) -> Result<Vec<Cut>> {
        let parts_or = |chosen: Axes<usize>| {
            let parts = self.parts.as_deref().map_or(chosen, Axes::from);
            check_axes("numbers of parts", parts.len(), shape)?;
            match parts.iter().fold(1, |all: usize, n| all.saturating_mul(*n)) {
                needed if (1..=ranks).contains(&needed) => Ok(parts),
                needed => Err(invalid(format!(
                    "{parts:?} parts make {needed} blocks, but a team of {ranks} holds 1 to {ranks}"
                ))),
            }
        };
        let axes = 0..shape.len();
        match &self.kind {
            Partition::Regular => {
                let parts = parts_or(choose_parts(shape, ranks))?;
                Ok(axes.map(|at| Cut::even(shape[at], parts[at])).collect())
            }
            Partition::Cyclic(block) => {
                check_axes("block lengths", block.len(), shape)?;
                if block.contains(&0) {
                    return Err(invalid(format!("the cyclic block {block:?} is empty")));
                }
                let blocks = axes.clone().map(|at| shape[at].div_ceil(block[at]));
                let parts = parts_or(choose_parts(&blocks.collect::<Axes<_>>(), ranks))?;
                let cut = |at: usize| Cut::cyclic(shape[at], block[at], parts[at]);
                Ok(axes.map(cut).collect())
            }
            Partition::Irregular(lengths) => {
                check_axes("lists of block lengths", lengths.len(), shape)?;
                let listed: Axes<usize> = lengths.iter().map(Vec::len).collect();
                let parts = parts_or(listed.clone())?;
                if parts != listed {
                    return Err(invalid(format!(
                        "the block lengths make {listed:?} parts, not {parts:?}"
                    )));
                }
                axes.map(|at| irregular(at, shape[at], &lengths[at]))
                    .collect()
            }
        }
    }
}

fn irregular(axis: usize, len: usize, lengths: &[usize]) -> Result<Cut> {
    let mut bounds = vec![0usize];
    for (part, length) in lengths.iter().enumerate() {
        bounds.push(bounds[part].saturating_add(*length));
    }
    match bounds[lengths.len()] {
        sum if sum == len => Ok(Cut::Blocks(bounds)),
        sum => Err(invalid(format!(
            "the block lengths {lengths:?} add up to {sum}, but axis {axis} has length {len}"
        ))),
    }
}

fn check_axes(what: &str, given: usize, shape: &[usize]) -> Result<()> {
    if given == shape.len() {
        return Ok(());
    }
    Err(invalid(format!(
        "the distribution has {given} {what}, but the shape {shape:?} has {} axes",
        shape.len()
    )))
}

fn or_default<V: Copy + Default>(
    what: &str,
    list: &Option<Vec<V>>,
    shape: &[usize],
) -> Result<Axes<V>> {
    let Some(list) = list else {
        return Ok(Axes::from_elem(V::default(), shape.len()));
    };
    check_axes(what, list.len(), shape).map(|()| list[..].into())
}

/// Gives each prime factor of `ranks`, largest first, to the axis whose parts are then longest.
/// Ties go to the earlier axis, which keeps rows whole.
pub(super) fn choose_parts(lengths: &[usize], ranks: usize) -> Axes<usize> {
    let (mut factors, mut rest) = (Vec::new(), ranks);
    for factor in 2..=ranks {
        while rest.is_multiple_of(factor) {
            factors.push(factor);
            rest /= factor;
        }
    }
    let mut parts = Axes::from_elem(1, lengths.len());
    for factor in factors.into_iter().rev() {
        let longest = (0..lengths.len())
            .rev()
            .max_by_key(|&axis| lengths[axis].div_ceil(parts[axis]));
        parts[longest.expect("an array has axes")] *= factor;
    }
    parts
}
