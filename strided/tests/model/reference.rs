//! What the validators should say, in integers too wide to overflow. The checks take any numbers,
//! so the `layout` target in `fuzz/` uses them too.

use farspan_strided::{Block, Layout, LayoutError, Level, MAX_DIMS, Places, Plan, Reach, Vector};

const MOST: i128 = isize::MAX as i128;

/// One side of a transfer: the count and stride of each dimension, innermost first. A row is a
/// dimension of stride 1.
struct Side(Vec<(i128, i128)>);

impl Side {
    fn of_layout(shape: &[usize], strides: &[isize], element_bytes: usize) -> Self {
        let unit = element_bytes as i128;
        let dims = shape.iter().zip(strides).rev();
        let dims = dims.map(|(&count, &stride)| (count as i128, stride as i128 * unit));
        Self([(unit, 1)].into_iter().chain(dims).collect())
    }

    fn of_levels(row_bytes: usize, levels: &[Level], stride: fn(&Level) -> isize) -> Self {
        let dims = levels.iter();
        let dims = dims.map(|level| (level.count as i128, stride(level) as i128));
        Self([(row_bytes as i128, 1)].into_iter().chain(dims).collect())
    }

    fn len(&self) -> i128 {
        self.0.iter().fold(1, |len, dim| len.saturating_mul(dim.0))
    }

    fn packed(&self) -> Self {
        Self(vec![(self.len(), 1)])
    }

    /// The distances from the first position down to the lowest, and up to just past the highest.
    fn reach(&self) -> (i128, i128) {
        if self.len() == 0 {
            return (0, 0);
        }
        let distance = |sign: i128| {
            let dims = self.0.iter();
            dims.map(|(count, stride)| (count - 1).saturating_mul((sign * stride).max(0)))
                .fold(0, i128::saturating_add)
        };
        (distance(-1), distance(1).saturating_add(1))
    }

    fn fits(&self) -> bool {
        let (below, above) = self.reach();
        self.len() <= MOST && below.saturating_add(above) <= MOST
    }

    /// Where the byte at `position` of the packed stream lies.
    fn offset(&self, mut position: i128) -> i128 {
        let mut offset = 0;
        for (count, stride) in &self.0 {
            offset += position % count * stride;
            position /= count;
        }
        offset
    }
}

/// Checks that `plan` has the size and reach of the two sides, and that it pairs the right bytes
/// at its start, its end and near `probe`.
fn assert_joins(plan: &Plan, src: &Side, dst: &Side, probe: usize) {
    let wide = |Reach { below, above }| (below as i128, above as i128);
    let bytes = plan.bytes();
    assert_eq!((bytes as i128, bytes as i128), (src.len(), dst.len()));
    assert_eq!(plan.rows() * plan.row_bytes(), bytes);
    assert_eq!(wide(plan.src_reach()), src.reach());
    assert_eq!(wide(plan.dst_reach()), dst.reach());
    assert!(plan.dst_is_disjoint() || bytes > 1);
    assert!(!plan.dst_is_disjoint() || dst.reach().0 + dst.reach().1 >= dst.len());

    for mut position in [0, probe % (bytes + 1), bytes.saturating_sub(1)] {
        let mut blocks = plan.walk(position..bytes);
        for block in blocks.by_ref().take(4) {
            let Block {
                rows, row_bytes, ..
            } = block;
            for (row, byte) in [(0, 0), (rows - 1, row_bytes - 1)] {
                let at =
                    |start, stride| start as i128 + row as i128 * stride as i128 + byte as i128;
                let packed = (position + row * row_bytes + byte) as i128;
                assert_eq!(at(block.src_offset, block.src_stride), src.offset(packed));
                assert_eq!(at(block.dst_offset, block.dst_stride), dst.offset(packed));
            }
            position += rows * row_bytes;
        }
        assert_eq!(blocks.next().is_none(), position == bytes);
    }
}

/// Checks [`Plan::new`], and the plans that follow from its result.
pub fn check_plan(row_bytes: usize, levels: &[Level], probe: usize) {
    let src = Side::of_levels(row_bytes, levels, |level| level.src_stride);
    let dst = Side::of_levels(row_bytes, levels, |level| level.dst_stride);
    let fits = src.fits() && dst.fits();
    match Plan::new(row_bytes, levels.iter().copied()) {
        Ok(plan) => {
            assert!(fits, "{row_bytes} {levels:?}");
            assert_joins(&plan, &src, &dst, probe);
            assert_joins(&plan.packing(), &src, &src.packed(), probe);
            assert_joins(&plan.unpacking(), &dst.packed(), &dst, probe);
            let again = Plan::new(plan.row_bytes(), plan.levels().iter().copied());
            assert_eq!(again, Ok(plan));
        }
        Err(LayoutError::TooManyDims { dims }) => {
            let repeating = levels.iter().filter(|level| level.count > 1).count();
            assert!(src.len() > 0 && (MAX_DIMS + 1..=repeating).contains(&dims));
        }
        Err(error) => assert!(!fits, "{row_bytes} {levels:?}: {error}"),
    }
}

/// Checks [`Layout::new`], or without `strides` [`Layout::packed`], and the bounds check of its
/// result against a buffer of `len` elements.
pub fn check_layout(
    offset: usize,
    shape: &[usize],
    strides: Option<&[isize]>,
    len: usize,
) -> Option<Layout> {
    let (layout, side) = match strides {
        Some(strides) => (
            Layout::new(offset, shape, strides),
            Side::of_layout(shape, strides, 1),
        ),
        None => (
            Layout::packed(offset, shape),
            Side::of_layout(shape, &vec![0; shape.len()], 1).packed(),
        ),
    };
    let (below, above) = side.reach();
    let span = offset as i128 - below..above.saturating_add(offset as i128);
    let is_valid = shape.len() <= MAX_DIMS
        && strides.is_none_or(|strides| strides.len() == shape.len())
        && side.fits()
        && span.start >= 0
        && span.end <= MOST;
    assert_eq!(layout.is_ok(), is_valid, "{offset} {shape:?} {strides:?}");
    layout.ok().inspect(|layout| {
        assert_eq!(layout.len() as i128, side.len());
        assert_eq!(layout.span().start as i128..layout.span().end as i128, span);
        assert_eq!(layout.check_within(len).is_ok(), span.end <= len as i128);
    })
}

/// Checks the plans from `src` to `dst`, and between each and a packed buffer.
pub fn check_transfer(src: &Layout, dst: &Layout, element_bytes: usize, probe: usize) {
    let side = |layout: &Layout, unit| Side::of_layout(layout.shape(), layout.strides(), unit);
    let fits = |layout: &Layout| {
        layout.span().end.max(layout.len()) as i128 * element_bytes as i128 <= MOST
    };
    let check = |plan: Result<Plan, _>, is_valid: bool, from: &Side, to: &Side| {
        assert_eq!(plan.is_ok(), is_valid, "{src:?} {dst:?} {element_bytes}");
        if let Ok(plan) = plan {
            assert_joins(&plan, from, to, probe);
        }
    };
    let (from, to) = (side(src, element_bytes), side(dst, element_bytes));
    let gathering = Plan::gathering(src, element_bytes);
    check(gathering, fits(src), &from, &from.packed());
    let scattering = Plan::scattering(dst, element_bytes);
    check(scattering, fits(dst), &to.packed(), &to);

    let repeating = |layout| side(layout, 1).0.into_iter().filter(|dim| dim.0 != 1);
    let is_contiguous = |layout| {
        let follows = |inner, (count, stride)| (stride == inner).then(|| inner * count);
        repeating(layout).try_fold(1, follows).is_some()
    };
    let counts = |layout| repeating(layout).map(|dim| dim.0);
    let shapes_agree = src.len() == dst.len()
        && (src.is_empty()
            || is_contiguous(src)
            || is_contiguous(dst)
            || counts(src).eq(counts(dst)));
    let between = Plan::between(src, dst, element_bytes);
    check(between, shapes_agree && fits(src) && fits(dst), &from, &to);
}

/// Checks a vector that has `places` on either side, against a buffer of `len` bytes.
pub fn check_vector(piece_bytes: usize, count: usize, places: Places, len: usize, align: usize) {
    let bytes = count as u128 * piece_bytes as u128;
    let (is_whole, starts): (_, Vec<u128>) = match places {
        // The first two pieces and the last decide the span and the alignment.
        Places::Packed => {
            let pieces = (0..count.min(2)).chain(count.checked_sub(1));
            let start = |piece| piece as u128 * piece_bytes as u128;
            (true, pieces.map(start).collect())
        }
        Places::Listed {
            indices,
            origin,
            unit,
        } => {
            let start = |index: &usize| index.wrapping_sub(origin) as u128 * unit as u128;
            (indices.len() == count, indices.iter().map(start).collect())
        }
    };
    let vector = Vector::new(piece_bytes, count, places, places);
    assert_eq!(vector.is_ok(), is_whole && bytes <= MOST as u128);
    let Ok(vector) = vector else { return };

    let starts = if bytes == 0 { &[][..] } else { &starts };
    let ends = starts.iter().map(|start| start + piece_bytes as u128);
    let span = starts.iter().copied().min().unwrap_or(0)..ends.max().unwrap_or(0);
    for found in [vector.check_src(len), vector.check_dst(len)] {
        let found = found.ok().map(|it| it.start as u128..it.end as u128);
        assert_eq!(found, (span.end <= len as u128).then(|| span.clone()));
    }
    if span.end <= len as u128 {
        let is_aligned = starts.iter().all(|at| at.is_multiple_of(align as u128));
        assert_eq!(vector.dst_is_aligned(align), is_aligned);
    }
}
