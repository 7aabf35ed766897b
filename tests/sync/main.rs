//! Atomics, signals, waits, contexts and mutexes on every route.

mod atomics;
mod mutexes;
mod signals;
#[path = "../support/mod.rs"]
mod support;

use support::Suite;

fn main() -> std::process::ExitCode {
    let all = cases![
        atomics::sequences_match_the_model,
        atomics::races_lose_nothing,
        signals::a_signal_follows_its_payload,
        signals::a_small_signalled_put_is_one_message,
        signals::watches_match_the_model,
        signals::waits_end_when_words_change,
        signals::contexts_are_independent,
        mutexes::mutexes_exclude_ranks_and_threads,
        mutexes::waiters_are_served_in_order_without_traffic,
    ];
    support::main([Suite::cases("sync", &[1, 2, 3, 5, 8], all).with("FARSPAN_STATS", "1")])
}
