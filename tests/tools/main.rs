//! The race checker, the hang report and the timeline.

mod hangs;
mod races;
mod random;
#[path = "../support/mod.rs"]
mod support;
mod timeline;

fn main() -> std::process::ExitCode {
    support::main(
        [
            races::suites(),
            random::suites(),
            hangs::suites(),
            timeline::suites(),
        ]
        .into_iter()
        .flatten(),
    )
}
