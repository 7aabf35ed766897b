//! The trace file, read back with a JSON parser.

use farspan::{Compare, Layout, Result, Signal, Team};
use serde_json::{Value, json};

use crate::cases;
use crate::support::{Job, Outcome, Suite};

const FLOOD: usize = 5000;

/// Rank 0 does one of everything to rank 1, which then floods rank 0.
fn traffic(world: &Team) -> Result<()> {
    let (window, mutexes) = (world.allocate::<u64>(256)?, world.mutexes(1)?);
    if world.rank() == 0 {
        world.put(window.at(1, &Layout::new(0, [4, 8], [16, 1])?)?, &[1; 32])?;
        world.scope(|scope| {
            scope
                .accumulate(window.at(1, 100..103)?, 2, &[1; 3])
                .map(drop)
        })?;
        world.lock(&mutexes, 1, 0)?.unlock()?;
        world.fetch_add(window.at(1, 200)?, 1)?;
        world.put_signal(
            window.at(1, 210..212)?,
            &[1; 2],
            window.at(1, 255)?,
            Signal::Set(1),
        )?;
    } else {
        world.wait_until(&window, 255, Compare::Eq, 1)?;
        (0..FLOOD).try_for_each(|_| world.get_value(window.at(1, 0)?).map(drop))?;
    }
    world.barrier()
}

fn traced(mut job: Job) -> (Outcome, usize, Value) {
    let name = format!("trace-{}-{}.json", std::process::id(), job.route.name);
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    job.command.env("FARSPAN_TRACE", &path);
    let outcome = job.run();
    outcome.assert_passed();
    let text = std::fs::read(&path).expect("a trace");
    std::fs::remove_file(path).expect("a trace");
    (
        outcome,
        text.len(),
        serde_json::from_slice(&text).expect("JSON"),
    )
}

fn judge(job: Job) {
    let (outcome, bytes, trace) = traced(job);
    let totals = &trace["otherData"]["farspan"]["ranks"];
    let events = trace["traceEvents"].as_array().expect("events");
    let named = |rank: usize, name: &'static str| {
        (events.iter()).filter(move |event| event["pid"] == rank && event["name"] == name)
    };
    let one = |rank, name| {
        named(rank, name)
            .next()
            .unwrap_or_else(|| panic!("no {name}"))
    };
    assert_eq!(one(1, "process_name")["args"]["name"], "rank 1");

    let put = &one(0, "put")["args"];
    assert_eq!(
        put["route"] == "shm",
        totals[0]["node"] == totals[1]["node"]
    );
    let details = json!({"target": 1, "bytes": 256, "route": put["route"], "shape": "64 B x 4", "blocking": true});
    assert_eq!(*put, details);
    assert_eq!(one(0, "accumulate")["args"]["blocking"], false);
    assert_eq!(one(0, "lock")["args"]["target"], 1);
    assert_eq!(one(0, "barrier")["cat"], "collective");
    assert_eq!(totals[0]["targets"], json!({"1": [4, 256 + 24 + 8 + 16]}));
    assert_eq!(
        totals[0]["sizes"],
        json!({"8": [1, 8], "16": [1, 16], "32": [1, 24], "256": [1, 256]})
    );

    // The ranks share a clock, to well within a millisecond.
    let time = |event: &Value, field| event[field].as_f64().expect("microseconds");
    let wait = one(1, "wait for signal");
    assert!(time(one(0, "put with signal"), "ts") < time(wait, "ts") + time(wait, "dur") + 1000.0);

    assert!(
        bytes < 600 << 10,
        "rank 1 has half of 1 MiB, but the file {bytes} bytes"
    );
    assert_eq!(totals[1]["operations"]["get"][0], FLOOD);
    let dropped = totals[1]["dropped"].as_u64().expect("a count") as usize;
    // The barrier, the end of the job and perhaps their fences were dropped too.
    let others = dropped + named(1, "get").count() - FLOOD;
    assert!((2..=6).contains(&others), "{others}");
    assert_eq!(totals[0]["dropped"], 0);
    assert!(
        events
            .iter()
            .any(|event| event["cat"] == "dropped" && event["pid"] == 1)
    );
    assert!(
        outcome
            .stderr
            .contains(&format!("{dropped} later events were dropped")),
        "{outcome}"
    );
}

pub fn suites() -> Vec<Suite> {
    vec![
        Suite::cases("timeline", &[2], cases![traffic])
            .with("FARSPAN_TRACE_LIMIT", "1")
            .judged_by(judge),
        Suite::cases("timeline_unwritable", &[2], cases![traffic])
            .with("FARSPAN_TRACE", "/no/such/folder/trace.json")
            .judged_by(|job| {
                job.run()
                    .assert_failed(&["/no/such/folder/trace.json (FARSPAN_TRACE): No such file"])
            }),
    ]
}
