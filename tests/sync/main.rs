//! Atomics, signals, waits, contexts, mutexes, teams and collectives on every route.

mod atomics;
mod collectives;
mod mutexes;
mod signals;
#[path = "../support/mod.rs"]
mod support;
mod teams;

use support::Suite;

fn main() -> std::process::ExitCode {
    let all = cases![
        atomics::sequences_match_the_model,
        atomics::races_lose_nothing,
        signals::a_signal_follows_its_payload,
        signals::a_small_signalled_write_is_one_message,
        signals::watches_match_the_model,
        signals::waits_end_when_words_change,
        signals::contexts_are_independent,
        mutexes::mutexes_exclude_ranks_and_threads,
        mutexes::waiters_are_served_in_order_without_traffic,
    ];
    let one_sided = Suite::cases("sync", &[1, 2, 3, 5, 8], all).with("FARSPAN_STATS", "1");
    let hot_counter = Suite::cases(
        "hot_counter",
        &[8],
        cases![atomics::queued_adds_are_combined],
    )
    .with("FARSPAN_RANKS_PER_NODE", "7")
    .with("FARSPAN_SERVER_DELAY", "0.002")
    .with("FARSPAN_STATS", "1");
    let suites = [one_sided, hot_counter].into_iter().chain(teams::suites());
    support::main(suites.chain(collectives::suites()))
}
