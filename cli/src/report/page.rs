//! The page: tables and CSS, with no script and nothing to fetch.

use std::collections::{BTreeMap, BTreeSet};

use super::totals::{Amount, Job, Rank};
use crate::units::{self, counted};

/// The most rows of a chart by rank. More ranks share rows.
const MOST_ROWS: u32 = 64;
/// The most rows of a heat map whose cells have room for their figures.
const LABELLED_ROWS: usize = 8;

/// The categories of time, as the trace and as the legend name them.
const WAITS: [(&str, &str); 5] = [
    ("collective", "barriers and collectives"),
    ("completion", "fences and handles"),
    ("lock", "locks"),
    ("signal", "signals"),
    ("operation", "inside transfers and atomics"),
];

fn escape(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}

fn share(part: f64, whole: f64) -> f64 {
    if whole > 0.0 {
        100.0 * part / whole
    } else {
        0.0
    }
}

fn join<T>(items: impl IntoIterator<Item = T>, each: impl FnMut(T) -> String) -> String {
    items.into_iter().map(each).collect()
}

/// Consecutive ranks that share a row.
struct Bands {
    ranks: u32,
    width: u32,
}

impl Bands {
    fn count(&self) -> usize {
        self.ranks.div_ceil(self.width) as usize
    }

    fn of(&self, rank: u32) -> usize {
        (rank / self.width) as usize
    }

    fn name(&self, band: usize) -> String {
        let first = band as u32 * self.width;
        match first.saturating_add(self.width).min(self.ranks) - 1 {
            last if last == first => first.to_string(),
            last => format!("{first}–{last}"),
        }
    }
}

fn sum<'a, K: Ord>(
    job: &'a Job,
    part: impl Fn(&'a Rank) -> &'a BTreeMap<K, Amount>,
) -> BTreeMap<&'a K, Amount> {
    let mut sums = BTreeMap::<_, Amount>::new();
    for (key, &amount) in job.ranks.iter().flat_map(part) {
        *sums.entry(key).or_default() += amount;
    }
    sums
}

pub fn render(name: &str, job: &Job) -> String {
    let bands = Bands {
        ranks: job.size,
        width: job.size.div_ceil(MOST_ROWS),
    };
    let routes = sum(job, |rank| &rank.routes);
    let mut total = Amount::default();
    routes.values().for_each(|&amount| total += amount);
    let nodes: BTreeSet<u32> = job.ranks.iter().map(|rank| rank.node).collect();
    let summary = format!(
        "{} on {} · {} · {} operations · {}",
        counted(job.size as usize, "rank"),
        counted(nodes.len(), "node"),
        units::seconds(
            job.ranks
                .iter()
                .map(|rank| rank.seconds)
                .fold(0.0, f64::max)
        ),
        units::count(total.0),
        units::bytes(total.1),
    );
    let mut notes = String::new();
    if job.dropped > 0 {
        notes += &format!(
            "<p class=note>The timeline was full, and {} events were dropped from it. This page \
             counts them all.</p>",
            job.dropped
        );
    }
    if job.ranks.len() < job.size as usize {
        notes += &format!(
            "<p class=note>Only {} answered when the trace was written.</p>",
            counted(job.ranks.len(), "rank")
        );
    }

    let named = |sums: BTreeMap<&String, Amount>| {
        sums.into_iter()
            .map(|(name, amount)| (escape(name), amount))
            .collect()
    };
    let sizes = sum(job, |rank| &rank.sizes).into_iter();
    let sizes = sizes.map(|(&most, amount)| (format!("≤ {}", units::bytes(most as f64)), amount));
    format!(
        "<!doctype html>\n<html lang=en>\n<meta charset=utf-8>\n\
         <meta name=viewport content=\"width=device-width, initial-scale=1\">\n\
         <title>farspan: {name}</title>\n<style>\n{}</style>\n\
         <h1>{name}</h1>\n<p>{summary}</p>\n{notes}\n<main>\n\
         <section><h2>Traffic from rank to rank</h2>{}</section>\n\
         <section><h2>Time spent waiting</h2>{}</section>\n\
         <section><h2>Sizes</h2>{}</section>\n\
         <section><h2>Routes</h2>{}<h2>Operations</h2>{}</section>\n</main>\n</html>\n",
        include_str!("page.css"),
        heat_map(job, &bands),
        waiting(job, &bands),
        shares("size", sizes.collect()),
        shares("route", named(routes)),
        shares("operation", named(sum(job, |rank| &rank.operations))),
        name = escape(name),
    )
}

fn heat_map(job: &Job, bands: &Bands) -> String {
    let count = bands.count();
    let mut cells = vec![vec![Amount::default(); count]; count];
    for rank in &job.ranks {
        for (&target, &amount) in &rank.targets {
            cells[bands.of(rank.rank)][bands.of(target)] += amount;
        }
    }
    let most = cells
        .iter()
        .flatten()
        .map(|cell| cell.1)
        .fold(0.0, f64::max);
    let label = |band: usize| match band % count.div_ceil(LABELLED_ROWS) {
        0 => format!("<th><span>{}</span>", band as u32 * bands.width),
        _ => "<th>".to_owned(),
    };
    let rows = join(cells.iter().enumerate(), |(origin, row)| {
        let cells = join(
            row.iter().enumerate(),
            |(target, &Amount(operations, bytes))| {
                // A rank's traffic to itself often dwarfs the rest.
                let (heat, figure) = (share(bytes.sqrt(), most.sqrt()), units::bytes(bytes));
                format!(
                    "<td class={} style=\"--heat:{heat:.1}%\" title=\"{} to {}: {figure} in {operations} operations\">{}",
                    if operations == 0.0 {
                        "idle"
                    } else if heat > 60.0 {
                        "hot"
                    } else {
                        "warm"
                    },
                    bands.name(origin),
                    bands.name(target),
                    if count <= LABELLED_ROWS && operations > 0.0 {
                        &figure
                    } else {
                        ""
                    },
                )
            },
        );
        format!("<tr>{}{cells}\n", label(origin))
    });
    format!(
        "<p>Bytes that each origin (row) put to, got from or accumulated on each target (column).</p>\
         <table class=heat style=\"--rows:{count}\"><tr><th>{}\n{rows}</table>\
         <p class=scale>square-root scale: 0 <i></i> {}</p>",
        join(0..count, label),
        units::bytes(most),
    )
}

fn waiting(job: &Job, bands: &Bands) -> String {
    let mut rows = BTreeMap::<_, Vec<&Rank>>::new();
    job.ranks
        .iter()
        .for_each(|rank| rows.entry(bands.of(rank.rank)).or_default().push(rank));
    let rows = join(rows, |(band, ranks)| {
        let mean = |of: &dyn Fn(&Rank) -> f64| {
            ranks.iter().map(|rank| of(rank)).sum::<f64>() / ranks.len() as f64
        };
        let times = WAITS.map(|(key, _)| mean(&|rank| rank.time.get(key).copied().unwrap_or(0.0)));
        let (waited, lasted) = (times.iter().sum(), mean(&|rank| rank.seconds));
        // Several threads can wait for longer than the run.
        let parts = join(WAITS.iter().zip(times), |((key, name), time)| {
            let (width, time) = (share(time, lasted.max(waited)), units::seconds(time));
            format!("<i class={key} style=\"width:{width:.2}%\" title=\"{name}: {time}\"></i>")
        });
        format!(
            "<tr><th>{}<td class=bar><div>{parts}</div><td>{}<td>{:.0}%\n",
            bands.name(band),
            units::seconds(waited),
            share(waited, lasted),
        )
    });
    format!(
        "<p>The whole bar is the rank's run.</p>\
         <table class=bars><tr><th>rank<th><th>waited<th>\n{rows}</table><p class=legend>{}</p>",
        join(WAITS, |(key, name)| format!(
            "<span><i class={key}></i>{name}</span> "
        )),
    )
}

/// A table of each row's share of the operations and of the bytes.
fn shares(heading: &str, rows: Vec<(String, Amount)>) -> String {
    if rows.is_empty() {
        return "<p>The job made no one-sided operations.</p>".to_owned();
    }
    let mut total = Amount::default();
    rows.iter().for_each(|row| total += row.1);
    let cells = |part, whole, figure: String| {
        let share = share(part, whole);
        format!(
            "<td class=bar><div><i style=\"width:{share:.2}%\"></i></div><td>{share:.0}%<td>{figure}"
        )
    };
    let rows = join(rows, |(name, Amount(operations, bytes))| {
        let operations = cells(operations, total.0, units::count(operations));
        format!(
            "<tr><th>{name}{operations}{}\n",
            cells(bytes, total.1, units::bytes(bytes))
        )
    });
    format!(
        "<table class=bars><tr><th>{heading}<th colspan=3>operations<th colspan=3>bytes\n{rows}</table>"
    )
}
