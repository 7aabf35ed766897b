//! Layouts, plans and vectors of any numbers, against the reference of the seeded tests.

#![no_main]

#[path = "../../strided/tests/model/reference.rs"]
mod reference;

use farspan_fuzz::Input;
use farspan_strided::{Layout, Level, MAX_DIMS, Places};

fn layout(input: &mut Input, shape: &[usize]) -> Option<Layout> {
    let (offset, len) = (input.number(), input.number());
    let stride = |input: &mut Input| input.number() as isize;
    let strides = match input.below(3) {
        0 => None,
        1 => Some(shape.iter().map(|_| stride(input)).collect()),
        _ => Some(input.list(MAX_DIMS + 3, stride)),
    };
    reference::check_layout(offset, shape, strides.as_deref(), len)
}

fn transfer(input: &mut Input) {
    let (element_bytes, probe) = (input.number(), input.number());
    let mut shape = input.list(MAX_DIMS + 3, Input::number);
    let src = layout(input, &shape);
    if input.below(2) == 1 {
        shape = input.list(MAX_DIMS + 3, Input::number);
    }
    if let Some((src, dst)) = src.zip(layout(input, &shape)) {
        reference::check_transfer(&src, &dst, element_bytes, probe);
    }
}

fn plan(input: &mut Input) {
    let (row_bytes, probe) = (input.number(), input.number());
    let levels = input.list(2 * MAX_DIMS, |input| Level {
        count: input.number(),
        src_stride: input.number() as isize,
        dst_stride: input.number() as isize,
    });
    reference::check_plan(row_bytes, &levels, probe);
}

fn vector(input: &mut Input) {
    let [piece_bytes, count, len, origin, unit] = std::array::from_fn(|_| input.number());
    let (align, indices) = (1 + input.below(16), &input.list(80, Input::number));
    let listed = Places::Listed {
        indices,
        origin,
        unit,
    };
    for (places, count) in [
        (listed, indices.len()),
        (listed, count),
        (Places::Packed, count),
    ] {
        reference::check_vector(piece_bytes, count, places, len, align);
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input(bytes);
    [transfer, plan, vector][input.below(3)](input);
});
