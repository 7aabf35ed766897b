//! `farspan report` on any file. It is refused, or gives a page of bounded size that has only the
//! report's own markup, and figures that make sense.

#![no_main]

// The command is not a library, so its modules are compiled here.
#[path = "../../cli/src/report/page.rs"]
mod page;
#[path = "../../cli/src/report/totals.rs"]
mod totals;
#[path = "../../cli/src/units.rs"]
mod units;

use std::collections::BTreeSet;

const TAGS: [&str; 13] = [
    "div", "h1", "h2", "html", "i", "main", "p", "section", "span", "table", "td", "th", "tr",
];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(job) = totals::read(&farspan_fuzz::file_of(bytes)) else {
        return;
    };
    let ranks: BTreeSet<_> = job.ranks.iter().map(|rank| rank.rank).collect();
    assert_eq!(ranks.len(), job.ranks.len(), "a rank is counted twice");

    let page = page::render("trace", &job);
    assert!(page.len() < (1 << 20) + 100 * bytes.len());
    let body = page.split_once("</style>").expect("a style").1;
    for piece in body.split('<').skip(1) {
        let (tag, text) = piece.split_once('>').expect("a whole tag");
        let name = tag.split(' ').next().unwrap_or_default();
        assert!(TAGS.contains(&name.trim_start_matches('/')), "{tag}");
        // Headings hold the trace's own names, which may be any text.
        let is_figure = |text: &str| ["NaN", "inf", " -"].iter().all(|bad| !text.contains(bad));
        assert!(
            name == "th" || is_figure(piece) && !text.starts_with('-'),
            "{piece}"
        );
        if let Some((_, style)) = tag.split_once("style=\"")
            && let Some((property, _)) = style.split_once('%')
        {
            let share: f64 = property.split_once(':').unwrap().1.parse().unwrap();
            assert!((0.0..=100.0).contains(&share), "{tag}");
        }
    }
});
