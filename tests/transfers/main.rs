//! Put, get and accumulate on every route.

mod completion;
mod connections;
mod float_modes;
mod handles;
mod layouts;
mod owned;
mod progress;
mod refusals;
mod requests;
#[path = "../support/mod.rs"]
mod support;
mod totals;
mod windows;

use support::Suite;

fn main() -> std::process::ExitCode {
    support::main([
        Suite::cases(
            "transfers",
            &[1, 2, 3, 5],
            cases![
                layouts::random_layouts_match_the_model,
                layouts::permuted_axes_match_the_model,
                layouts::random_lists_match_the_model,
                layouts::transfers_longer_than_any_buffer_arrive,
                layouts::explanations_give_route_and_shape,
                totals::overlapping_accumulates_total_exactly,
                totals::wide_accumulates_total_exactly,
                totals::threads_share_a_context,
                totals::every_route_rounds_alike,
                float_modes::the_programs_mode_changes_no_bit,
                handles::handles_complete_in_every_way,
                handles::a_scope_drains_however_it_ends,
                handles::outstanding_operations_have_no_limit,
                owned::handles_outlive_their_call,
                owned::one_handle_fills_many_parts,
                owned::writes_hand_their_buffers_back,
                owned::a_buffer_is_dropped_only_after_its_transfers,
                owned::a_handle_is_a_future,
                owned::a_waker_may_drop_a_window,
                refusals::bad_arguments_write_nothing,
                windows::structs_move_like_numbers,
                windows::inclusive_ranges_select_as_in_a_slice,
                windows::sizes_may_differ_or_be_zero,
                windows::an_impossible_request_fails_everywhere,
                windows::dropped_windows_return_their_memory,
            ],
        ),
        Suite::cases(
            "background",
            &[3],
            cases![
                progress::a_stopped_target_holds_up_only_its_own_work,
                progress::a_wait_needs_no_confirmation,
                progress::gets_finish_while_the_program_sleeps,
                progress::writes_leave_without_a_wait,
                progress::small_operations_pass_bulk_transfers,
                progress::a_finished_bulk_put_holds_up_nothing,
                progress::contexts_leave_no_descriptors,
                progress::an_idle_job_sleeps,
                requests::requests_own_their_buffers,
                requests::an_interrupted_wait_can_be_repeated,
            ],
        ),
        Suite::cases(
            "progress",
            &[3],
            cases![
                completion::aggregates_and_clean_fences_save_messages,
                completion::the_target_may_compute,
                completion::a_returned_put_arrives_by_itself,
                completion::small_words_never_tear,
                completion::a_get_never_overtakes_a_put,
                completion::packed_replies_keep_their_bytes,
            ],
        )
        .with("FARSPAN_STATS", "1"),
        Suite::cases(
            "slow_server",
            &[3],
            cases![
                completion::a_third_rank_sees_fenced_writes,
                completion::fence_on_numbers_ranks_as_the_window_does,
                completion::a_finished_write_is_done_with_its_buffer,
                completion::operations_keep_their_order
            ],
        )
        .with("FARSPAN_SERVER_DELAY", "0.003"),
        Suite::program(
            "without_splicing",
            &[3],
            completion::long_transfers_need_no_splicing,
        )
        .only_on(&["tcp", "mixed"]),
        connections::suite(),
    ])
}
