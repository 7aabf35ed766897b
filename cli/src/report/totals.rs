//! The totals at the end of a trace. They count dropped events too, so the events are skipped.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use serde::Deserialize;

const VERSION: u64 = 1;

/// Operations, and their bytes.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct Amount(pub f64, pub f64);

impl std::ops::AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        *self = Self(self.0 + other.0, self.1 + other.1);
    }
}

#[derive(Deserialize)]
pub struct Rank {
    pub rank: u32,
    pub node: u32,
    pub seconds: f64,
    /// Seconds, by the events' category.
    pub time: BTreeMap<String, f64>,
    pub targets: BTreeMap<u32, Amount>,
    /// By the power of two at or above the size.
    pub sizes: BTreeMap<u64, Amount>,
    pub routes: BTreeMap<String, Amount>,
    pub operations: BTreeMap<String, Amount>,
}

impl Rank {
    /// A figure that no job writes. Sums and quotients of the others stay finite and not negative.
    fn impossible_figure(&self) -> Option<f64> {
        let amounts = (self.targets.values().chain(self.sizes.values()))
            .chain(self.routes.values())
            .chain(self.operations.values());
        let times = self.time.values().copied().chain([self.seconds]);
        // Counts have 64 bits, and times are whole nanoseconds.
        let is_possible = |it: f64| it.to_bits() == 0 || (1e-9..=u64::MAX as f64).contains(&it);
        let figures = amounts.flat_map(|amount| [amount.0, amount.1]);
        figures.chain(times).find(|&figure| !is_possible(figure))
    }
}

#[derive(Deserialize)]
pub struct Job {
    pub size: u32,
    pub dropped: u64,
    /// After a hang, some may be missing.
    pub ranks: Vec<Rank>,
}

#[derive(Deserialize)]
struct Trace {
    #[serde(rename = "otherData", default)]
    other: OtherData,
}

#[derive(Default, Deserialize)]
struct OtherData {
    farspan: Option<serde_json::Value>,
}

pub fn read(path: &Path) -> Result<Job, Box<dyn std::error::Error>> {
    let mut file = BufReader::new(File::open(path)?);
    match file.fill_buf()? {
        [] => {
            return Err(
                "the trace is empty: its job is still running, or failed before its end".into(),
            );
        }
        [0xef, 0xbb, 0xbf, ..] => file.consume(3),
        _ => {}
    }
    let trace: Trace = serde_json::from_reader(file).map_err(|cause| match cause.is_eof() {
        true => format!("the trace is cut short ({cause})"),
        false => format!(
            "this is not a trace from FARSPAN_TRACE, which is plain JSON in UTF-8 ({cause})"
        ),
    })?;
    let totals = trace
        .other
        .farspan
        .ok_or("this is not a trace from FARSPAN_TRACE: it has no otherData.farspan")?;
    if totals["version"] != VERSION {
        return Err(format!(
            "the trace has version {}, but this farspan reads {VERSION}",
            totals["version"]
        )
        .into());
    }
    let job =
        Job::deserialize(totals).map_err(|cause| format!("its totals are damaged: {cause}"))?;
    let mut seen = BTreeSet::new();
    for totals @ Rank { rank, .. } in &job.ranks {
        if !seen.insert(rank) {
            return Err(format!("its totals have rank {rank} twice").into());
        }
        if let Some(figure) = totals.impossible_figure() {
            return Err(format!("its totals are damaged: rank {rank} has {figure:?}").into());
        }
    }
    let named = job
        .ranks
        .iter()
        .flat_map(|rank| rank.targets.keys().chain([&rank.rank]));
    match named.max() {
        Some(&rank) if rank < job.size => Ok(job),
        Some(rank) => Err(format!("its totals name rank {rank} in a job of {}", job.size).into()),
        None => Err("its totals have no ranks".into()),
    }
}
