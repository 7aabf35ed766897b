//! Star forests on every route and both protocols.

mod behaviour;
mod model;
#[path = "../support/mod.rs"]
mod support;

use support::Suite;

fn main() -> std::process::ExitCode {
    support::main([Suite::cases(
        "forest",
        &[1, 2, 3, 5, 8],
        cases![
            model::random_forests_agree_with_the_model,
            model::long_messages_agree_with_the_model,
            behaviour::bad_edges_fail_on_every_rank,
            behaviour::bad_channels_fail_on_every_rank,
            behaviour::refused_calls_change_nothing,
            behaviour::only_neighbours_wait,
            behaviour::a_fast_sender_never_overwrites,
            behaviour::ghosts_share_a_slice_with_their_roots,
            behaviour::lost_handles_are_harmless,
            behaviour::disagreements_fail_rather_than_hang,
        ],
    )])
}
