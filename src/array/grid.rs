//! Who owns what, and where in its storage.

use std::ops::Range;

use smallvec::SmallVec;

use super::invalid;
use super::tiles::Indices;
use crate::Result;

pub(super) const MAX_AXES: usize = 7;

/// One value for each axis.
pub(super) type Axes<T> = SmallVec<[T; MAX_AXES]>;

/// How one axis is cut into parts.
pub(super) enum Cut {
    /// The start of each part, and the end of the last.
    Blocks(Vec<usize>),
    /// Blocks that need no list: the first `longer` have one more index than `block`, and none
    /// reaches past `len`.
    Regular {
        len: usize,
        block: usize,
        longer: usize,
        parts: usize,
    },
    Cyclic {
        len: usize,
        block: usize,
        parts: usize,
    },
}

/// Where an index of an axis lies.
pub(super) struct AxisPlace {
    pub(super) part: usize,
    /// Its position among the part's indices.
    pub(super) local: usize,
    /// The indices from it to the end of its block.
    pub(super) following: usize,
}

impl Cut {
    pub(super) fn even(len: usize, parts: usize) -> Self {
        Self::Regular {
            len,
            block: len / parts,
            longer: len % parts,
            parts,
        }
    }

    pub(super) fn cyclic(len: usize, block: usize, parts: usize) -> Self {
        match block.saturating_mul(parts) {
            _ if parts == 1 => Self::even(len, 1),
            cycle if cycle < len => Self::Cyclic { len, block, parts },
            _ => Self::Regular {
                len,
                block: block.min(len),
                longer: 0,
                parts,
            },
        }
    }

    pub(super) fn parts(&self) -> usize {
        match self {
            Self::Blocks(bounds) => bounds.len() - 1,
            Self::Regular { parts, .. } | Self::Cyclic { parts, .. } => *parts,
        }
    }

    #[inline]
    pub(super) fn indices(&self, part: usize) -> Indices {
        match *self {
            Self::Blocks(ref bounds) => Indices::range(bounds[part]..bounds[part + 1]),
            Self::Regular {
                len, block, longer, ..
            } => {
                let start = |part: usize| (part.saturating_mul(block) + part.min(longer)).min(len);
                Indices::range(start(part)..start(part + 1))
            }
            Self::Cyclic { len, block, parts } => {
                let (first, cycle) = (part * block, parts * block);
                Indices {
                    first,
                    block,
                    cycle,
                    skip: 0,
                    len: len / cycle * block + (len % cycle).saturating_sub(first).min(block),
                }
            }
        }
    }

    #[inline]
    pub(super) fn place(&self, index: usize) -> AxisPlace {
        match *self {
            Self::Blocks(ref bounds) => {
                let part = bounds.partition_point(|&start| start <= index) - 1;
                AxisPlace {
                    part,
                    local: index - bounds[part],
                    following: bounds[part + 1] - index,
                }
            }
            Self::Regular {
                len, block, longer, ..
            } => {
                let (shifted, block) = match index < longer * (block + 1) {
                    true => (index, block + 1),
                    false => (index - longer, block),
                };
                AxisPlace {
                    part: shifted / block,
                    local: shifted % block,
                    following: (block - shifted % block).min(len - index),
                }
            }
            Self::Cyclic { block, parts, .. } => AxisPlace {
                part: index / block % parts,
                local: index / block / parts * block + index % block,
                following: block - index % block,
            },
        }
    }
}

/// A distribution, applied to a shape.
pub(super) struct Grid {
    pub(super) shape: Axes<usize>,
    pub(super) cuts: Vec<Cut>,
    pub(super) ghosts: Axes<usize>,
    pub(super) periodic: Axes<bool>,
}

impl Grid {
    pub(super) fn has_ghosts(&self) -> bool {
        self.ghosts.iter().any(|&width| width > 0)
    }

    /// The length of the storage of `part` along `axis`.
    #[inline]
    pub(super) fn padded(&self, axis: usize, part: usize) -> usize {
        self.cuts[axis].indices(part).len + 2 * self.ghosts[axis]
    }

    /// The part of each axis that `rank` takes, unless it is left over.
    pub(super) fn parts_of(&self, rank: usize) -> Option<Axes<usize>> {
        let parts: Axes<usize> = self.cuts.iter().map(Cut::parts).collect();
        (rank < parts.iter().product()).then(|| nth_index(&parts, rank))
    }

    pub(super) fn share(&self, rank: usize) -> Share {
        let mut axes = Axes::from_elem(Indices::range(0..0), self.cuts.len());
        for (axis, &part) in self.parts_of(rank).iter().flatten().enumerate() {
            axes[axis] = self.cuts[axis].indices(part);
        }
        Share {
            shape: axes.iter().map(|indices| indices.len).collect(),
            ghosts: self.ghosts.clone(),
            axes,
        }
    }

    /// The owner of an element, and its position in the owner's storage.
    pub(super) fn locate(&self, index: &[usize]) -> Result<(usize, usize)> {
        let shape = &self.shape;
        if index.len() != shape.len() || index.iter().zip(shape).any(|(at, len)| at >= len) {
            return Err(invalid(format!(
                "there is no index {index:?} in an array of shape {shape:?}"
            )));
        }
        let (mut rank, mut position) = (0, 0);
        for (axis, cut) in self.cuts.iter().enumerate() {
            let AxisPlace { part, local, .. } = cut.place(index[axis]);
            rank = rank * cut.parts() + part;
            position = position * self.padded(axis, part) + local + self.ghosts[axis];
        }
        Ok((rank, position))
    }
}

/// The elements that one rank owns: all combinations of some indices of each axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Share {
    pub(super) axes: Axes<Indices>,
    pub(super) ghosts: Axes<usize>,
    shape: Axes<usize>,
}

impl Share {
    /// How many indices of each axis it has. This is the shape of the rank's local view.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The array's index for the index `local` of the local view, along `axis`.
    ///
    /// # Panics
    /// If either is outside the [`shape`](Self::shape).
    pub fn index(&self, axis: usize, local: usize) -> usize {
        let len = self.shape[axis];
        assert!(local < len, "a share has {len} indices, so not {local}");
        self.axes[axis].at(local)
    }

    /// Its indices along `axis`, ascending. Only a cyclic distribution has more than one range.
    ///
    /// # Panics
    /// If the array has no such axis.
    pub fn ranges(&self, axis: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        self.axes[axis].runs()
    }

    /// The shape of its storage.
    pub(super) fn padded(&self) -> Axes<usize> {
        let axes = self.shape.iter().zip(&self.ghosts);
        axes.map(|(len, ghosts)| len + 2 * ghosts).collect()
    }

    pub(super) fn strides(&self) -> Axes<isize> {
        row_major(&self.padded())
    }
}

pub(super) fn row_major(shape: &[usize]) -> Axes<isize> {
    let mut strides = Axes::from_elem(1, shape.len());
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis] as isize;
    }
    strides
}

/// The index of `shape` that has this `number` in row-major order.
pub(super) fn nth_index(shape: &[usize], mut number: usize) -> Axes<usize> {
    let mut index = Axes::from(shape);
    for at in index.iter_mut().rev() {
        (*at, number) = (number % *at, number / *at);
    }
    index
}

/// Visits every index of `shape` in row-major order.
#[inline]
pub(super) fn for_each_index(
    shape: &[usize],
    mut each: impl FnMut(&[usize]) -> Result<()>,
) -> Result<()> {
    if shape.contains(&0) {
        return Ok(());
    }
    let mut index = [0; MAX_AXES];
    let index = &mut index[..shape.len()];
    loop {
        each(index)?;
        let Some(axis) = (0..shape.len()).rfind(|&axis| index[axis] + 1 < shape[axis]) else {
            return Ok(());
        };
        index[axis] += 1;
        index[axis + 1..].fill(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn regular_blocks_agree_with_a_list_of_their_bounds() {
        for (len, parts) in (0..20).flat_map(|len| (1..8).map(move |parts| (len, parts))) {
            let even = (0..=parts).map(|part| part * (len / parts) + part.min(len % parts));
            let block = len / parts + 1;
            let dealt = (0..=parts).map(|part| len.min(part * block));
            for (cut, list) in [
                (Cut::even(len, parts), Cut::Blocks(even.collect())),
                (Cut::cyclic(len, block, parts), Cut::Blocks(dealt.collect())),
            ] {
                let all = |cut: &Cut| {
                    let indices = (0..parts).map(|part| cut.indices(part));
                    let places = (0..len).map(|index| cut.place(index));
                    (
                        Vec::from_iter(indices.map(|it| [it.first, it.len])),
                        Vec::from_iter(places.map(|it| [it.part, it.local, it.following])),
                    )
                };
                assert_eq!(all(&cut), all(&list), "{len} in {parts}");
            }
        }
    }
}
