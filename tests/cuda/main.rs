//! Device windows, on a real GPU or on the stand-in in `driver/`. `scripts/gpu-check` and the tier
//! `cuda` start it.

mod collectives;
mod failures;
mod forests;
mod lifetimes;
mod model;
mod streams;
#[path = "../support/mod.rs"]
mod support;
mod transfers;

use bytemuck::Pod;
use farspan::Result;
use farspan::cuda::{DeviceBuffer, DeviceSlice, Gpu};
use support::Suite;

fn filled<T: Pod>(gpu: &Gpu, values: &[T]) -> Result<DeviceBuffer<T>> {
    let buffer = gpu.buffer(values.len())?;
    gpu.upload(buffer.as_slice(), values).map(|()| buffer)
}

fn contents<T: Pod>(gpu: &Gpu, slice: DeviceSlice<T>) -> Result<Vec<T>> {
    let mut values = vec![T::zeroed(); slice.len()];
    gpu.download(slice, &mut values).map(|()| values)
}

/// The same bits, apart from those of a NaN.
#[track_caller]
#[allow(clippy::eq_op)]
fn assert_same<T: farspan::Element>(got: &[T], wanted: &[T], what: impl std::fmt::Display) {
    assert_eq!(got.len(), wanted.len(), "{what}");
    for (index, (got, wanted)) in got.iter().zip(wanted).enumerate() {
        let is_same =
            bytemuck::bytes_of(got) == bytemuck::bytes_of(wanted) || got != got && wanted != wanted;
        assert!(
            is_same,
            "{what}: {} {index} is {got:?}, not {wanted:?}",
            T::TYPE
        );
    }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T>, phrase: &str) {
    let message = outcome.expect_err(phrase).to_string();
    assert!(message.contains(phrase), "no {phrase:?} in: {message}");
}

/// Any bits, so floats include subnormals, infinities and NaNs.
fn random_bits<T: Pod>(rng: &mut fastrand::Rng, len: usize) -> Vec<T> {
    let mut values = vec![T::zeroed(); len];
    rng.fill(bytemuck::cast_slice_mut(&mut values));
    values
}

/// Calls a generic function for every element type.
#[macro_export]
macro_rules! for_each_type {
    ($function:ident $arguments:tt) => {
        for_each_type!($function $arguments: i8, i16, i32, i64, u8, u16, u32, u64, farspan::f16, farspan::bf16, f32, f64, farspan::Complex32, farspan::Complex64)
    };
    ($function:ident $arguments:tt: $($type:ty),*) => {{
        $($function::<$type> $arguments?;)*
    }};
}

fn main() -> std::process::ExitCode {
    let mut suites = vec![
        Suite::cases(
            "transfers",
            &[2, 3, 4],
            cases![
                model::random_shapes_match_the_model,
                transfers::long_transfers_arrive,
                transfers::accumulates_give_the_bits_of_the_host,
                transfers::contended_accumulates_total_exactly,
                transfers::atomics_and_signals_work_on_device_words,
                transfers::an_awaited_handle_is_woken,
                transfers::a_signal_follows_an_empty_put_to_an_empty_part,
                transfers::threads_share_the_pinned_buffers,
                transfers::bad_arguments_write_nothing,
            ],
        ),
        Suite::cases(
            "streams",
            &[2, 3, 4],
            cases![
                streams::a_halo_exchange_needs_no_host_synchronization,
                streams::a_waiting_stream_holds_up_nothing_else,
                streams::barriers_order_the_streams,
                streams::the_programs_own_streams_and_memory_work,
                streams::what_a_stream_cannot_do_is_refused,
                streams::more_work_than_a_queue_holds_completes,
                lifetimes::memory_outlasts_the_work_on_streams,
                lifetimes::freed_and_dropped_windows_return_their_memory,
                lifetimes::a_server_reaches_the_windows_of_other_teams,
                lifetimes::an_impossible_request_fails_everywhere,
                // It comes last, since after a graph has had a wait, no drop frees memory at once.
                streams::a_graph_replays_what_was_captured,
            ],
        ),
        Suite::cases(
            "collectives",
            &[1, 2, 3, 4],
            cases![
                collectives::data_moves_as_on_the_host,
                collectives::reductions_fold_in_team_order,
                collectives::misuse_is_an_error_everywhere,
                forests::channels_give_the_bits_of_the_host,
                forests::misuse_is_an_error,
            ],
        ),
        Suite::cases(
            "checked",
            &[3],
            cases![
                transfers::atomics_and_signals_work_on_device_words,
                forests::channels_give_the_bits_of_the_host
            ],
        )
        .with("FARSPAN_CHECK", "races")
        .with("FARSPAN_STATS", "1"),
        Suite::program(
            "after_the_end",
            &[2],
            lifetimes::nothing_is_mapped_after_the_end,
        ),
    ];
    suites.extend(failures::suites());
    support::main(suites)
}
