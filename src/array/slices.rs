//! From the arguments of `s![]`, and a view, to the pieces of a patch.

use ndarray::SliceInfoElem;

use super::grid::{Axes, Grid};
use super::invalid;
use super::pieces::{AxisSpan, Pieces};
use crate::Result;

/// The indices that `slice` selects on `axis`, with a buffer stride of 1.
#[inline]
fn span(shape: &[usize], axis: usize, slice: SliceInfoElem) -> Result<AxisSpan> {
    let len = shape[axis] as isize;
    let from_start = |index: isize| if index < 0 { index + len } else { index };
    let (start, end, step) = match slice {
        SliceInfoElem::Slice { start, end, step } => {
            (from_start(start), end.map_or(len, from_start), step)
        }
        SliceInfoElem::Index(index) => (from_start(index), from_start(index).wrapping_add(1), 1),
        SliceInfoElem::NewAxis => unreachable!("a new axis selects nothing"),
    };
    if !(0 <= start && start <= end && end <= len) || step == 0 {
        let fault = match step {
            0 => "has a step of 0",
            _ if (0..=len).contains(&start) && (0..start).contains(&end) => "ends before it starts",
            _ => "is out of bounds",
        };
        return Err(invalid(format!(
            "`{slice}` {fault} on axis {axis} of an array of shape {shape:?}"
        )));
    }
    let (start, end) = (start as usize, end as usize);
    let count = (end - start).div_ceil(step.unsigned_abs());
    let forwards = AxisSpan {
        start,
        step: step.unsigned_abs(),
        count,
        offset: 0,
        stride: 1,
    };
    if step > 0 || count == 0 {
        return Ok(forwards);
    }
    // As in ndarray, a negative step starts from the end of the range.
    Ok(AxisSpan {
        start: end - 1 - (count - 1) * forwards.step,
        offset: count as isize - 1,
        stride: -1,
        ..forwards
    })
}

/// Hands `each` every entry's axis and span, if it has them, and whether a view has an axis for it.
#[inline]
pub(super) fn for_each_entry(
    shape: &[usize],
    patch: &[SliceInfoElem],
    mut each: impl FnMut(Option<(usize, AxisSpan)>, bool),
) -> Result<()> {
    let axes = patch.iter().filter(|entry| !entry.is_new_axis()).count();
    if axes != shape.len() {
        return Err(invalid(format!(
            "the patch has {axes} axes, but the array has the shape {shape:?}"
        )));
    }
    let mut axis = 0;
    for &entry in patch {
        if entry.is_new_axis() {
            each(None, true);
        } else {
            each(Some((axis, span(shape, axis, entry)?)), entry.is_slice());
            axis += 1;
        }
    }
    Ok(())
}

/// The shape of a view that holds `patch`.
pub(super) fn shape(grid: &Grid, patch: &[SliceInfoElem]) -> Result<Axes<usize>> {
    let mut shape = Axes::new();
    for_each_entry(&grid.shape, patch, |selected, in_view| {
        shape.extend(in_view.then(|| selected.map_or(1, |(_, span)| span.count)));
    })?;
    Ok(shape)
}

impl Pieces<'_> {
    /// Selects `patch`, for a view with this shape and these strides.
    pub(super) fn add_patch(
        &mut self,
        patch: &[SliceInfoElem],
        view_shape: &[usize],
        view_strides: &[isize],
    ) -> Result<()> {
        let grid = self.grid;
        let mut view = view_shape.iter().zip(view_strides);
        let mut fits = true;
        for_each_entry(&grid.shape, patch, |selected, in_view| {
            let count = selected.map_or(1, |(_, span)| span.count);
            let stride = match in_view.then(|| view.next()) {
                None => 0,
                Some(Some((&len, &stride))) if len == count => stride,
                Some(_) => return fits = false,
            };
            if let Some((axis, mut span)) = selected {
                span.offset *= stride;
                span.stride = span.stride.wrapping_mul(stride);
                self.add(axis, span);
            }
        })?;
        if fits && view.next().is_none() {
            return Ok(());
        }
        Err(invalid(format!(
            "the patch has the shape {:?}, but the view has {view_shape:?}",
            shape(grid, patch)?
        )))
    }
}

pub(super) fn owners(grid: &Grid, patch: &[SliceInfoElem]) -> Result<Vec<usize>> {
    let shape = shape(grid, patch)?;
    let mut pieces = Pieces::new(grid);
    pieces.add_patch(patch, &shape, &Axes::from_elem(0, shape.len()))?;
    let mut ranks = std::collections::BTreeSet::new();
    pieces.for_each(&mut |piece| {
        ranks.insert(piece.rank);
        Ok(())
    })?;
    Ok(ranks.into_iter().collect())
}
