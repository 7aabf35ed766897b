//! Distributed arrays against serial `ndarray`, on every distribution and route.

mod access;
mod embedded;
mod files;
mod ghosts;
mod operands;
mod patches;
mod random;
mod refusals;
mod solvers;
#[path = "../support/mod.rs"]
mod support;
mod tensors;
mod whole;

use support::Suite;

fn main() -> std::process::ExitCode {
    support::main([
        Suite::cases(
            "array",
            &[1, 3, 4],
            cases![
                patches::every_element_has_one_owner,
                patches::patches_agree_with_ndarray,
                patches::index_lists_agree_with_ndarray,
                patches::counters_give_each_number_once,
                patches::views_are_local_sides_of_windows,
                ghosts::ghosts_mirror_their_elements,
                ghosts::only_neighbours_wait,
                ghosts::a_missed_update_fails_rather_than_hangs,
                whole::whole_arrays_agree_with_ndarray,
                whole::large_arrays_span_several_tiles,
                whole::products_agree_with_ndarray,
                files::files_agree_with_ndarray,
                files::numpy_forms_load,
                files::bad_files_name_their_fault,
                files::a_failed_save_leaves_the_old_file,
                refusals::bad_distributions_fail_on_every_rank,
                refusals::refused_calls_change_nothing,
            ],
        ),
        Suite::cases(
            "operands",
            &[3, 4],
            cases![
                access::periodic_patches_wrap_round,
                access::index_lists_need_not_block,
                access::shared_views_exclude_writes,
                operands::elementwise_operations_agree_with_ndarray,
                operands::broadcasts_agree_with_ndarray,
                operands::reductions_agree_with_ndarray,
                operands::reductions_keep_extreme_values,
                operands::matrix_operations_agree_with_ndarray,
                operands::parts_of_one_array_are_operands_of_each_other,
                operands::bad_operands_change_nothing,
                operands::an_argument_is_read_once,
                tensors::contractions_agree_with_a_loop,
                tensors::every_sharing_of_work_agrees_with_a_loop,
                tensors::matrices_multiply_vectors,
                tensors::permutations_agree_with_ndarray,
                tensors::bad_patterns_name_their_index,
                files::patches_of_files_agree_with_ndarray,
                files::files_may_be_larger_than_memory,
            ],
        ),
        Suite::cases(
            "solvers",
            &[3, 4],
            cases![
                solvers::solutions_satisfy_their_equations,
                solvers::bad_matrices_fail_alike_on_every_rank,
                solvers::badly_scaled_matrices_are_solved,
            ],
        ),
        Suite::cases(
            "counted",
            &[3],
            cases![patches::a_patch_takes_one_transfer_for_each_owner],
        )
        .with("FARSPAN_STATS", "1"),
        Suite::cases(
            "misuse",
            &[2, 3],
            cases![
                refusals::ranks_must_make_the_same_call,
                operands::ranks_must_name_the_same_patch,
                refusals::a_program_cannot_imitate_an_array,
            ],
        ),
        Suite::cases(
            "checked",
            &[3],
            cases![
                files::numpy_forms_load,
                access::index_lists_need_not_block,
                tensors::matrices_multiply_vectors
            ],
        )
        .with("FARSPAN_CHECK", "races"),
        Suite::cases("mismatched", &[2], cases![refusals::writing_meets_reading])
            .judged_by(|job| job.run().assert_failed(&["collective mismatch"])),
    ])
}
