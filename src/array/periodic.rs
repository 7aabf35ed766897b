//! Patches that wrap round at the ends of the axes.

use std::ops::Range;

use ndarray::{ArrayView, Dimension};

use super::grid::Axes;
use super::pieces::{AxisSpan, Pieces};
use super::transfer::{Selected, zeros};
use super::{GlobalArray, invalid};
use crate::{Element, Result};

/// The shape of the patch.
fn lengths(shape: &[usize], ranges: &[Range<isize>]) -> Result<Axes<usize>> {
    let is_bad = |(range, &len): (&Range<isize>, &usize)| {
        range.end < range.start || (len == 0 && !range.is_empty())
    };
    if ranges.len() != shape.len() || ranges.iter().zip(shape).any(is_bad) {
        return Err(invalid(format!(
            "{ranges:?} is not one ascending range for each axis of an array of shape {shape:?}"
        )));
    }
    Ok((ranges.iter().map(|range| range.end.abs_diff(range.start))).collect())
}

impl Pieces<'_> {
    /// Selects `ranges`, for a view with this shape and these strides.
    pub(super) fn add_periodic(
        &mut self,
        ranges: &[Range<isize>],
        view_shape: &[usize],
        view_strides: &[isize],
    ) -> Result<()> {
        let shape = lengths(&self.grid.shape, ranges)?;
        if shape[..] != *view_shape {
            return Err(invalid(format!(
                "the patch has the shape {shape:?}, but the view has {view_shape:?}"
            )));
        }
        for (axis, range) in ranges.iter().enumerate().filter(|_| !shape.contains(&0)) {
            let (len, stride, mut done) = (self.grid.shape[axis], view_strides[axis], 0);
            while done < shape[axis] {
                let start = (range.start + done as isize).rem_euclid(len as isize) as usize;
                let span = AxisSpan {
                    start,
                    step: 1,
                    count: (len - start).min(shape[axis] - done),
                    offset: done as isize * stride,
                    stride,
                };
                self.add(axis, span);
                done += span.count;
            }
        }
        Ok(())
    }
}

/// # Periodic patches
///
/// These take a range for each axis, such as `[-1..3, 5..12]`, whose indices count modulo the
/// axis' length, whatever the distribution. None is collective.
impl<T: Element, D: Dimension> GlobalArray<T, D> {
    /// A copy of the patch, which may go round an axis more than once.
    pub fn get_periodic(&self, ranges: impl AsRef<[Range<isize>]>) -> Result<ndarray::Array<T, D>> {
        let ranges = ranges.as_ref();
        let mut copy = zeros(&lengths(self.shape(), ranges)?)?;
        let selected = Selected::Periodic(ranges);
        self.storage.read(None, selected, copy.view_mut())?;
        Ok(copy)
    }

    /// As [`put`](Self::put). A range that is longer than its axis is an error.
    pub fn put_periodic<'a>(
        &self,
        ranges: impl AsRef<[Range<isize>]>,
        from: impl Into<ArrayView<'a, T, D>>,
    ) -> Result<()> {
        let (ranges, shape) = (ranges.as_ref(), self.shape());
        let lengths = lengths(shape, ranges)?;
        if let Some(axis) = (0..shape.len()).find(|&axis| lengths[axis] > shape[axis]) {
            return Err(invalid(format!(
                "a put of {:?} would write elements twice, since axis {axis} has length {}",
                ranges[axis], shape[axis]
            )));
        }
        let selected = Selected::Periodic(ranges);
        self.storage
            .write(None, None, selected, from.into())
            .map(drop)
    }

    /// As [`accumulate`](Self::accumulate). An element gets a term for each time that the patch
    /// passes it.
    pub fn accumulate_periodic<'a>(
        &self,
        ranges: impl AsRef<[Range<isize>]>,
        scale: T,
        from: impl Into<ArrayView<'a, T, D>>,
    ) -> Result<()> {
        let (selected, from) = (Selected::Periodic(ranges.as_ref()), from.into());
        self.storage
            .write(None, Some(scale), selected, from)
            .map(drop)
    }
}
