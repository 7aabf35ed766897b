//! The direct route and the verbs link, on a real device. Without one, every trial fails.
//!
//! `FARSPAN_TEST_ROUTES=rdma scripts/softroce-run PROGRAM` provides one. The suites in `faults`
//! need root, and all ranks on one machine. Those in `adapters` exist only under `with`.

mod adapters;
mod direct;
mod faults;
mod library;
mod memory;
#[path = "../support/mod.rs"]
mod support;
mod switching;

use support::Suite;

const QUIRKS: &str = "FARSPAN_TEST_VERBS";

fn main() -> std::process::ExitCode {
    let has_shim = std::env::var_os(QUIRKS).is_some();
    let on_adapters = |name, program, quirks| {
        let routes: &[&str] = if has_shim { &["rdma-mixed"] } else { &[] };
        Suite::program(name, &[3], program)
            .with(QUIRKS, quirks)
            .only_on(routes)
    };
    support::main([
        on_adapters(
            "ports",
            adapters::ranks_take_the_nearest_fast_port,
            "adapter,ports",
        ),
        on_adapters(
            "subnets",
            adapters::separate_subnets_leave_one_port,
            "infiniband,ports,subnets",
        )
        .judged_by(adapters::judge_one_port),
        Suite::cases(
            "direct",
            &[3],
            cases![
                direct::the_shape_picks_the_route,
                direct::rows_arrive_from_any_memory,
                direct::a_returned_put_is_done_with_its_buffer,
                direct::one_route_adds_no_message,
                direct::a_signal_follows_a_long_put,
                memory::registrations_end_with_their_memory,
                memory::a_child_process_disturbs_nothing,
            ],
        )
        .with("FARSPAN_STATS", "1"),
        Suite::cases(
            "switching",
            &[3],
            cases![
                switching::direct_operations_wait_for_the_server,
                switching::the_server_waits_for_direct_puts,
                switching::a_third_rank_sees_fenced_puts,
            ],
        )
        .with("FARSPAN_STATS", "1")
        .with("FARSPAN_SERVER_DELAY", "0.02"),
        Suite::program("settings", &[3], faults::settings_choose),
        Suite::cases(
            "stopped",
            &[3],
            cases![
                faults::the_target_may_be_stopped,
                faults::a_server_may_be_stopped
            ],
        ),
        Suite::program("lacking", &[3], faults::lack_memory_then_a_device)
            .judged_by(faults::judge_warnings),
        Suite::program("no-library", &[3], library::no_library_is_no_device)
            .judged_by(library::judge_unloadable),
        Suite::program(
            "old-library",
            &[3],
            library::an_old_library_finds_a_routable_gid,
        )
        .judged_by(library::judge_old),
        Suite::cases(
            "cut-messages",
            &[3],
            cases![faults::lose_a_message_connection],
        )
        .with("FARSPAN_PEER_TIMEOUT", "4")
        .judged_by(faults::judge_completion_error),
        Suite::cases("cut-direct", &[3], cases![faults::lose_a_direct_connection])
            .with("FARSPAN_PEER_TIMEOUT", "4")
            .judged_by(faults::judge_completion_error),
    ])
}
