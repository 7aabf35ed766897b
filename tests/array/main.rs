//! Distributed arrays against serial `ndarray`, on every distribution and route.

mod files;
mod ghosts;
mod patches;
mod random;
mod refusals;
#[path = "../support/mod.rs"]
mod support;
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
                refusals::a_program_cannot_imitate_an_array,
            ],
        ),
        Suite::cases("checked", &[3], cases![files::numpy_forms_load])
            .with("FARSPAN_CHECK", "races"),
        Suite::cases("mismatched", &[2], cases![refusals::writing_meets_reading])
            .judged_by(|job| job.run().assert_failed(&["collective mismatch"])),
    ])
}
