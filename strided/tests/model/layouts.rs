use farspan_strided::{Layout, LayoutError, Plan};
use fastrand::Rng;

use crate::reference::{check_layout, check_transfer};
use crate::{bytes_of, extreme, for_seeds, repeated};

fn random_layout(rng: &mut Rng, shape: &[usize]) -> Layout {
    let mut shape = shape.to_vec();
    for _ in 0..rng.u8(..3) {
        shape.insert(rng.usize(..=shape.len()), 1);
    }
    if rng.u8(..4) == 0 {
        return Layout::packed(1000, shape).unwrap();
    }
    let stride = |&count| {
        if count == 1 {
            extreme(rng) as isize
        } else {
            rng.isize(-20..20)
        }
    };
    Layout::new(1000, &shape, shape.iter().map(stride).collect::<Vec<_>>()).unwrap()
}

/// The offset of each byte from the first element.
fn offsets(layout: &Layout, element_bytes: usize) -> Vec<isize> {
    let strides = layout
        .strides()
        .iter()
        .map(|stride| stride.wrapping_mul(element_bytes as isize));
    let dims = layout.shape().iter().copied().zip(strides).rev();
    repeated((0..element_bytes as isize).collect(), dims)
}

#[test]
fn plans_pair_elements_in_row_major_order() {
    for_seeds(2000, |rng| {
        let shape: Vec<_> = (0..rng.u8(..5)).map(|_| rng.usize(..5)).collect();
        let (src, dst) = (random_layout(rng, &shape), random_layout(rng, &shape));
        let flat = Layout::packed(3, [shape.iter().product()]).unwrap();
        let size = rng.choice([0, 1, 3, 8]).unwrap();
        for (src, dst) in [(&src, &dst), (&src, &flat), (&flat, &dst)] {
            let plan = Plan::between(src, dst, size).unwrap();
            let expected = (offsets(src, size), offsets(dst, size));
            assert_eq!(bytes_of(plan.walk(0..plan.bytes())), expected);
        }
        assert_eq!(
            Plan::gathering(&src, size),
            Plan::between(&src, &flat, size)
        );
        assert_eq!(
            Plan::scattering(&dst, size),
            Plan::between(&flat, &dst, size)
        );

        let indices: Vec<_> = offsets(&src, 1)
            .iter()
            .map(|at| (1000 + at) as usize)
            .collect();
        let start = indices.iter().min().map_or(1000, |&lowest| lowest);
        let end = indices.iter().max().map_or(1000, |highest| highest + 1);
        assert_eq!((src.len(), src.span()), (indices.len(), start..end));
        assert!(src.check_within(end).is_ok() && src.check_within(end - 1).is_err());
    });
}

#[test]
fn extreme_layouts_give_an_error_or_the_true_extent() {
    for_seeds(50_000, |rng| {
        let shape: Vec<_> = (0..rng.u8(..4)).map(|_| extreme(rng)).collect();
        let strides: Vec<_> = shape.iter().map(|_| extreme(rng) as isize).collect();
        let (offset, size) = (extreme(rng), extreme(rng));
        for strides in [Some(&strides[..]), None] {
            if let Some(layout) = check_layout(offset, &shape, strides, extreme(rng)) {
                check_transfer(&layout, &layout, size, rng.usize(..));
            }
        }
    });
}

#[test]
fn errors_name_the_values() {
    fn message<T: std::fmt::Debug>(result: Result<T, LayoutError>) -> String {
        result.unwrap_err().to_string()
    }
    let wide = Layout::new(0, [2, 3], [10, 1]).unwrap();
    let tall = Layout::new(0, [3, 2], [10, 1]).unwrap();
    let four = Layout::packed(0, [4]).unwrap();
    for (message, part) in [
        (
            message(Layout::packed(0, [1; 13])),
            "13 dimensions, but at most 12",
        ),
        (
            message(Layout::new(0, [2, 2], [1])),
            "2 dimensions, but there are 1 strides",
        ),
        (
            message(Layout::new(3, [3], [-2])),
            "reach 4 back from offset 3",
        ),
        (
            message(Layout::new(0, [3], [isize::MAX])),
            "count of 3 with stride 9223372036854775807",
        ),
        (
            message(Layout::packed(0, [1 << 32, 1 << 32])),
            "4294967296 times 4294967296",
        ),
        (
            message(Layout::packed(usize::MAX, [2])),
            "18446744073709551615 plus an extent of 2",
        ),
        (
            message(wide.check_within(12)),
            "extent of 13 from offset 0 exceeds the length 12",
        ),
        (
            message(Plan::between(&wide, &four, 8)),
            "6 elements, but the destination has 4",
        ),
        (
            message(Plan::between(&wide, &tall, 8)),
            "1 has count 3, where the destination has 2",
        ),
    ] {
        assert!(message.contains(part), "{message}");
    }
}
