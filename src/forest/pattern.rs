//! Sequences of indices, and the regularity in them.

use std::ops::Range;

/// Lines that average fewer indices than this are slower than a plain list.
const SHORTEST_MEAN_LINE: usize = 16;

/// `count` runs of `width` consecutive indices, `stride` apart. Runs may overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct IndexLine {
    pub start: usize,
    pub width: usize,
    pub count: usize,
    pub stride: isize,
}

impl IndexLine {
    /// Where run number `run` starts.
    #[inline(always)]
    pub fn start_of(&self, run: usize) -> usize {
        let distance = self.stride.wrapping_mul(run as isize);
        self.start.wrapping_add_signed(distance)
    }

    /// Appends a run if it continues the line.
    fn absorb(&mut self, start: usize, width: usize) -> bool {
        if width != self.width {
            return false;
        }
        if self.count == 1 {
            self.stride = start.wrapping_sub(self.start) as isize;
        }
        let continues = start == self.start_of(self.count);
        self.count += usize::from(continues);
        continues
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum PatternForm {
    Lines(Box<[IndexLine]>),
    List(Box<[usize]>),
}

/// The places in a rank's slice of the values in one message, in the message's order.
#[derive(Debug)]
pub(super) struct Pattern {
    len: usize,
    /// More than any of its indices. The kernels check slices against this alone.
    extent: usize,
    form: PatternForm,
}

impl Pattern {
    /// No index is `usize::MAX`.
    pub fn new(indices: Vec<usize>) -> Self {
        let len = indices.len();
        let extent = indices.iter().max().map_or(0, |highest| highest + 1);
        let form = match find_lines(&indices) {
            Some(lines) => PatternForm::Lines(lines.into()),
            None => PatternForm::List(indices.into()),
        };
        Self { len, extent, form }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn extent(&self) -> usize {
        self.extent
    }

    pub fn form(&self) -> &PatternForm {
        &self.form
    }

    pub fn indices(&self) -> impl Iterator<Item = usize> {
        let (lines, list): (&[IndexLine], &[usize]) = match &self.form {
            PatternForm::Lines(lines) => (lines, &[]),
            PatternForm::List(list) => (&[], list),
        };
        let runs = lines.iter().flat_map(|line| {
            (0..line.count).map(|run| line.start_of(run)..line.start_of(run) + line.width)
        });
        runs.flatten().chain(list.iter().copied())
    }

    /// The whole pattern as one line, if it is one.
    pub fn line(&self) -> Option<IndexLine> {
        match &self.form {
            PatternForm::Lines(lines) if lines.len() == 1 => Some(lines[0]),
            _ => None,
        }
    }

    /// The bytes of the whole pattern, if they are contiguous and each index has `unit`.
    pub fn run(&self, unit: usize) -> Option<Range<usize>> {
        let line = self.line().filter(|line| line.count == 1)?;
        Some(line.start * unit..(line.start + line.width) * unit)
    }
}

/// `None` if the lines would be too short to pay.
fn find_lines(indices: &[usize]) -> Option<Vec<IndexLine>> {
    let most = (indices.len() / SHORTEST_MEAN_LINE).max(1);
    let mut lines: Vec<IndexLine> = Vec::new();
    for run in indices.chunk_by(|a, b| a + 1 == *b) {
        let (start, width) = (run[0], run.len());
        if !lines
            .last_mut()
            .is_some_and(|line| line.absorb(start, width))
        {
            if lines.len() == most {
                return None;
            }
            lines.push(IndexLine {
                start,
                width,
                count: 1,
                stride: 0,
            });
        }
    }
    Some(lines)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Start, width, count and stride of each line, or `None` for a list.
    fn lines(indices: impl Iterator<Item = usize>) -> Option<Vec<(usize, usize, usize, isize)>> {
        let indices: Vec<usize> = indices.collect();
        let pattern = Pattern::new(indices.clone());
        assert_eq!(pattern.indices().collect::<Vec<_>>(), indices);
        let PatternForm::Lines(lines) = pattern.form else {
            return None;
        };
        let numbers = |line: &IndexLine| (line.start, line.width, line.count, line.stride);
        Some(lines.iter().map(numbers).collect())
    }

    #[test]
    fn runs_and_strides_are_found() {
        assert_eq!(lines(0..0), Some(vec![]));
        assert_eq!(lines(5..9), Some(vec![(5, 4, 1, 0)]));
        assert_eq!(lines((3..40).step_by(10)), Some(vec![(3, 1, 4, 10)]));
        assert_eq!(lines((0..6).rev()), Some(vec![(5, 1, 6, -1)]));
        assert_eq!(lines([7; 3].into_iter()), Some(vec![(7, 1, 3, 0)]));
        let two_columns = (0..5).flat_map(|row| row * 8 + 6..row * 8 + 8);
        assert_eq!(lines(two_columns), Some(vec![(6, 2, 5, 8)]));
        let face = (0..2).flat_map(|plane| (0..16).map(move |row| plane * 1000 + row * 20));
        assert_eq!(lines(face), Some(vec![(0, 1, 16, 20), (1000, 1, 16, 20)]));
        let uneven = (0..30).chain(50..60);
        assert_eq!(lines(uneven), Some(vec![(0, 30, 1, 0), (50, 10, 1, 0)]));
        assert_eq!(lines((0..100).map(|at| at * at)), None);
    }
}
