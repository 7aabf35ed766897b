//! Random layouts, and the elements that they select.

use farspan::Layout;
use fastrand::Rng;

/// The elements that a random layout lies within.
pub const LEN: usize = 6000;

/// The elements of a layout, in order.
pub fn elements(layout: &Layout) -> Vec<usize> {
    layout.shape().iter().zip(layout.strides()).fold(
        vec![layout.offset()],
        |starts, (&count, &stride)| {
            let row = move |start: usize| {
                (0..count).map(move |at| start.wrapping_add_signed(at as isize * stride))
            };
            starts.into_iter().flat_map(row).collect()
        },
    )
}

/// Strides that are packed, padded, reversed, zero or overlapping.
pub fn random_layout(rng: &mut Rng, shape: &[usize]) -> Layout {
    loop {
        let mut packed = 1;
        let mut strides = vec![0; shape.len()];
        for (stride, &count) in strides.iter_mut().zip(shape).rev() {
            *stride = match rng.u8(..8) {
                0 => -packed,
                1 => rng.isize(-9..10),
                2 | 3 => packed + rng.isize(1..4),
                _ => packed,
            };
            packed = stride.abs().max(1) * count.max(1) as isize;
        }
        let layout = Layout::new(rng.usize(..LEN), shape, strides);
        if let Some(layout) = layout
            .ok()
            .filter(|layout| layout.check_within(LEN).is_ok())
        {
            return layout;
        }
    }
}

/// Axes that are nested in any order, some of them reversed or repeated.
pub fn permuted_layout(rng: &mut Rng, shape: &[usize]) -> Layout {
    let (mut order, mut strides) = (Vec::from_iter(0..shape.len()), vec![0; shape.len()]);
    rng.shuffle(&mut order);
    let (mut packed, mut offset) = (1, 0);
    for axis in order {
        strides[axis] = rng.choice([0, -1, -1, 1, 1, 1, 1, 1, 1, 1]).unwrap() * packed as isize;
        offset += (shape[axis] - 1) * (-strides[axis]).max(0) as usize;
        packed *= shape[axis];
    }
    Layout::new(offset, shape, strides).unwrap()
}
