//! Hands any bytes to each reader of the observers' messages, for the `control` target in `fuzz/`.

use std::time::{Duration, Instant};

use super::hang;
use super::message::Writer;
use super::peers::ObservedState;
use super::race::Mailbox;
use super::trace::{self, Timeline};

/// A rank refuses `query` or answers it, and the answer is in proportion to what it has been told.
pub fn check_query(query: &[u8]) {
    let timeline = Timeline::new(0, 0, Instant::now(), Duration::ZERO, 0);
    let state = ObservedState::new(Some(Mailbox::private()), Some(timeline), false);
    state.with_target(|target| target.allocated(0, "the allocation".to_owned(), 1 << 40));
    let answer = state.answer(query).unwrap_or_default();
    // Each item of a batch may ask for the clocks of all the items before it.
    assert!(answer.len() <= 1000 + query.len().pow(2));
    state.with_target(|target| target.freed(0));
}

/// The hang report names every rank, whatever each has answered.
pub fn check_hang_report(answers: &[&[u8]]) {
    let ranks = answers.len() as u32;
    let answers = (0..).zip(answers.iter().map(|answer| Ok(answer.to_vec())));
    let report = hang::describe(ranks, answers.collect());
    for rank in 0..ranks {
        let names_it = |line: &str| {
            let names = line.split_once(':').unwrap_or_default().0;
            names.split([' ', ',']).any(|run| {
                let (first, last) = run.split_once('-').unwrap_or((run, run));
                let run = first.parse().ok().zip(last.parse().ok());
                run.is_some_and(|(first, last)| (first..=last).contains(&rank))
            })
        };
        assert!(report.split("\n    rank").any(names_it), "{report}");
    }
}

/// A timeline that is not refused is what its parts would be written as.
pub fn check_timeline(answer: &[u8]) {
    if let Some((dropped, totals, heading, start)) = trace::read(answer) {
        let mut again = Writer::default();
        again.put(dropped).text(&totals).text(&heading);
        let was_mended = (totals + &heading).contains(char::REPLACEMENT_CHARACTER);
        assert!(was_mended || again.0 == answer[..start]);
    }
}
