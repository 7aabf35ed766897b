//! Sets of bytes, and exactly where two of them overlap.

use std::fmt;
use std::ops::{ControlFlow, Range};

use farspan_strided::MAX_DIMS;

use super::hash::mix;
use crate::observe::message::{Reader, Writer};

/// Rows of equal length, at listed starts or at regular strides.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ByteSet {
    start: usize,
    end: usize,
    /// `None` if it is one row. Most are, and then it takes no further memory.
    rows: Option<Box<Rows>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Rows {
    length: usize,
    /// The count and stride of each level, by falling stride.
    levels: Vec<[usize; 2]>,
    /// Ascending, if it is a list.
    listed: Vec<usize>,
}

impl ByteSet {
    /// It is not empty.
    #[inline]
    pub(crate) fn contiguous(start: usize, bytes: usize) -> Self {
        let (end, rows) = (start + bytes, None);
        Self { start, end, rows }
    }

    fn new(span: Range<usize>, length: usize, levels: Vec<[usize; 2]>, listed: Vec<usize>) -> Self {
        let rows = Rows {
            length,
            levels,
            listed,
        };
        let (Range { start, end }, rows) =
            (span.clone(), (length < span.len()).then(|| Box::new(rows)));
        Self { start, end, rows }
    }

    /// The length of a row.
    fn row(&self) -> usize {
        (self.rows.as_ref()).map_or(self.end - self.start, |rows| rows.length)
    }

    fn levels(&self) -> &[[usize; 2]] {
        self.rows.as_ref().map_or(&[], |rows| &rows.levels)
    }

    fn starts(&self) -> &[usize] {
        self.rows.as_ref().map_or(&[], |rows| &rows.listed)
    }

    /// The row at `first`, repeated by each count and stride. It is not empty.
    pub(crate) fn strided(
        first: usize,
        row: usize,
        repeats: impl IntoIterator<Item = (usize, isize)>,
    ) -> Self {
        let (mut start, mut end, mut levels) = (first, first + row, Vec::new());
        for (count, stride) in repeats {
            let reach = (count - 1) * stride.unsigned_abs();
            if stride < 0 {
                start -= reach;
            } else {
                end += reach;
            }
            if reach != 0 {
                levels.push([count, stride.unsigned_abs()]);
            }
        }
        levels.sort_by_key(|&[_, stride]| std::cmp::Reverse(stride));
        let mut row = row;
        while let Some([count, stride]) = levels.pop_if(|&mut [_, stride]| stride <= row) {
            row += (count - 1) * stride;
        }
        Self::new(start..end, row, levels, Vec::new())
    }

    /// A row at each of `starts`. It is not empty.
    pub(crate) fn listed(mut starts: Vec<usize>, row: usize) -> Self {
        starts.sort_unstable();
        starts.dedup();
        Self::new(
            starts[0]..starts[starts.len() - 1] + row,
            row,
            Vec::new(),
            starts,
        )
    }

    /// From its first byte to its last.
    pub(super) fn span(&self) -> Range<usize> {
        self.start..self.end
    }

    /// The memory that it takes, besides its own size.
    #[inline]
    pub(super) fn weight(&self) -> usize {
        let weight = |rows: &Rows| {
            size_of::<Rows>() + size_of_val(&*rows.levels) + size_of_val(&*rows.listed)
        };
        self.rows.as_deref().map_or(0, weight)
    }

    /// Adds all that defines it to `hash`.
    #[inline(always)]
    pub(super) fn mixed_into(&self, hash: u64) -> u64 {
        let add = |hash, &word: &usize| mix(hash, word as u64);
        let hash = [self.start, self.row()].iter().fold(hash, add);
        (self.levels().as_flattened().iter().chain(self.starts())).fold(hash, add)
    }

    fn rows(&self) -> usize {
        let rows = |rows: usize, &[count, _]: &[usize; 2]| rows.saturating_mul(count);
        self.levels().iter().fold(self.starts().len().max(1), rows)
    }

    /// Visits the rows that overlap `within`.
    pub(super) fn visit<T>(
        &self,
        within: &Range<usize>,
        each: &mut dyn FnMut(Range<usize>) -> ControlFlow<T>,
    ) -> ControlFlow<T> {
        if self.end <= within.start || within.end <= self.start {
            return ControlFlow::Continue(());
        }
        if self.starts().is_empty() {
            return self.visit_block(self.span(), self.levels(), within, each);
        }
        let before = self
            .starts()
            .partition_point(|start| start + self.row() <= within.start);
        (self.starts()[before..].iter())
            .take_while(|&&start| start < within.end)
            .try_for_each(|&start| each(start..start + self.row()))
    }

    /// `block`, the span of `levels`, overlaps `within`.
    fn visit_block<T>(
        &self,
        block: Range<usize>,
        levels: &[[usize; 2]],
        within: &Range<usize>,
        each: &mut dyn FnMut(Range<usize>) -> ControlFlow<T>,
    ) -> ControlFlow<T> {
        let Some((&[count, stride], inner)) = levels.split_first() else {
            return each(block);
        };
        let length = block.len() - (count - 1) * stride;
        let first = (within.start + 1)
            .saturating_sub(block.start + length)
            .div_ceil(stride);
        let last = count.min((within.end - block.start).div_ceil(stride));
        (first..last).try_for_each(|index| {
            let start = block.start + index * stride;
            self.visit_block(start..start + length, inner, within, each)
        })
    }

    /// Some bytes that both have: the lowest, unless one of them overlaps itself.
    pub(super) fn overlap(&self, other: &Self) -> Option<Range<usize>> {
        if self.interleaves(other) {
            return None;
        }
        let (few, many) = if self.rows() <= other.rows() {
            (self, other)
        } else {
            (other, self)
        };
        let mut common = |row: Range<usize>| {
            many.visit(&row, &mut |other| {
                ControlFlow::Break(row.start.max(other.start)..row.end.min(other.end))
            })
        };
        few.visit(&many.span(), &mut common).break_value()
    }

    /// A quick proof for columns and tiles of one matrix: their rows differ modulo all strides.
    fn interleaves(&self, other: &Self) -> bool {
        let strides = self
            .levels()
            .iter()
            .chain(other.levels())
            .map(|level| level[1]);
        let period = strides.fold(0, greatest_common_divisor);
        if period == 0 || !self.starts().is_empty() || !other.starts().is_empty() {
            return false;
        }
        let ahead = (other.start % period + period - self.start % period) % period;
        self.row() <= ahead && ahead + other.row() <= period
    }

    #[inline(always)]
    pub(super) fn write(&self, to: &mut Writer) {
        to.put([self.start, self.end, self.row()]);
        if let Some(rows) = &self.rows {
            to.list(&rows.levels).list(&rows.listed);
        }
    }

    /// `None` unless the rows fill the span exactly, which the other methods rely on.
    #[inline(always)]
    pub(super) fn read(from: &mut Reader) -> Option<Self> {
        let [start, end, row]: [usize; 3] = from.take()?;
        if row == 0 || end > isize::MAX as usize {
            return None;
        }
        let rows = match end.checked_sub(start)? == row {
            true => None,
            false => Some(Self::read_rows(start..end, row, from)?),
        };
        Some(Self { start, end, rows })
    }

    fn read_rows(
        Range { start, end }: Range<usize>,
        row: usize,
        from: &mut Reader,
    ) -> Option<Box<Rows>> {
        let (levels, listed) = (from.list::<[usize; 2]>()?, from.list::<usize>()?);
        let repeat = |last: usize, &[count, stride]: &[usize; 2]| {
            let reach = count.checked_sub(1)?.checked_mul(stride)?;
            last.checked_add(reach).filter(|_| reach > 0)
        };
        let last = match listed[..] {
            [] if levels.len() <= MAX_DIMS => levels.iter().try_fold(start, repeat)?,
            [first, ..] if first == start && levels.is_empty() && listed.is_sorted() => {
                *listed.last()?
            }
            _ => return None,
        };
        (last.checked_add(row)? == end).then(|| Self::new(start..end, row, levels, listed).rows)?
    }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 {
        a
    } else {
        greatest_common_divisor(b, a % b)
    }
}

impl fmt::Display for ByteSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "bytes {:?}", self.span())?;
        if self.rows() > 1 {
            write!(f, " in {} rows of {}", self.rows(), self.row())?;
        }
        (self.levels().iter().rev()).try_for_each(|[_, stride]| write!(f, ", stride {stride}"))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn random(rng: &mut fastrand::Rng) -> (ByteSet, BTreeSet<usize>) {
        let (row, mut starts) = (rng.usize(1..6), vec![rng.usize(400..440)]);
        let region = if rng.usize(..4) == 0 {
            starts.extend((0..rng.usize(..9)).map(|_| rng.usize(380..480)));
            ByteSet::listed(starts.clone(), row)
        } else {
            let (first, unit) = (starts[0], [1, 8][rng.usize(..2)]);
            let level = |_| (rng.usize(1..5), rng.isize(-40..=40) / unit * unit);
            let levels: Vec<_> = (0..first % 4).map(level).collect();
            for &(count, stride) in &levels {
                let repeat = |start: usize| {
                    (0..count).map(move |at| start.wrapping_add_signed(at as isize * stride))
                };
                starts = starts.into_iter().flat_map(repeat).collect();
            }
            ByteSet::strided(first, row, levels)
        };
        (
            region,
            starts
                .into_iter()
                .flat_map(|start| start..start + row)
                .collect(),
        )
    }

    #[test]
    fn overlaps_agree_with_sets_of_bytes() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut interleaved = 0;
        for _ in 0..10_000 {
            let ((a, in_a), (b, in_b)) = (random(&mut rng), random(&mut rng));
            interleaved += usize::from(a.interleaves(&b));
            match a.overlap(&b) {
                None => assert!(in_a.is_disjoint(&in_b), "{a:?} {b:?}"),
                Some(mut bytes) => {
                    assert!(!bytes.is_empty(), "{a:?} {b:?}");
                    assert!(
                        bytes.all(|at| in_a.contains(&at) && in_b.contains(&at)),
                        "{a:?} {b:?}"
                    );
                }
            }
        }
        assert!(interleaved > 100);
    }
}
