//! The `farspan` command, as users run it.

use std::path::PathBuf;
use std::process::Command;

const FARSPAN: &str = env!("CARGO_BIN_EXE_farspan");

/// The status, and all output.
fn farspan(arguments: &[&str], settings: &[(&str, &str)]) -> (i32, String) {
    let mut command = Command::new(FARSPAN);
    command
        .args(arguments)
        .env("FARSPAN_TIMEOUT", "120")
        .envs(settings.iter().copied());
    let output = command.output().expect("it starts");
    let text = [output.stdout, output.stderr].concat();
    (
        output.status.code().expect("a status"),
        String::from_utf8(text).expect("UTF-8"),
    )
}

#[track_caller]
fn expect((status, text): (i32, String), expected: i32, phrases: &[&str]) {
    assert_eq!(status, expected, "{text}");
    for phrase in phrases {
        assert!(text.contains(phrase), "no {phrase:?} in: {text}");
    }
}

fn scratch(name: &str) -> String {
    let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    path.into_os_string().into_string().expect("UTF-8")
}

#[test]
fn run_starts_one_job_and_passes_on_arguments_and_status() {
    let job = farspan(
        &["run", "-n", "3", FARSPAN, "doctor"],
        &[("FARSPAN_RANKS", "5"), ("FARSPAN_RANKS_PER_NODE", "2")],
    );
    expect(
        job,
        0,
        &[
            "Node 1: ",
            "3 ranks on 2 nodes",
            "within a node: shm",
            "between nodes: ",
        ],
    );
    let script = [
        "run",
        "-n",
        "2",
        "sh",
        "-c",
        "echo \"$0|$1\"; exit 7",
        "a b",
        "-n",
    ];
    expect(farspan(&script, &[]), 7, &["a b|-n\na b|-n\n"]);
    expect(
        farspan(&["run", "-n", "2", "/no/such"], &[]),
        1,
        &["/no/such", "No such file"],
    );
    expect(farspan(&["run", "-n", "0", "true"], &[]), 2, &["--ranks"]);
}

#[test]
fn doctor_names_routes_and_what_is_wrong() {
    let routes = [
        "within a node: shm",
        "between nodes: server over tcp",
        "Nothing is broken",
    ];
    expect(farspan(&["doctor"], &[("FARSPAN_RDMA", "off")]), 0, &routes);
    let wrong = |name, value| farspan(&["doctor"], &[(name, value)]);
    expect(
        wrong("FARSPAN_LINK", "pigeon"),
        1,
        &["BROKEN", "one of auto, tcp"],
    );
    expect(
        wrong("FARSPAN_INTERFACE", "none0"),
        1,
        &["BROKEN  FARSPAN_INTERFACE=\"none0\""],
    );
}

#[test]
fn a_traced_bench_becomes_a_page() {
    let trace = scratch("bench <b>.json");
    let settings = [("FARSPAN_TRACE", &*trace), ("FARSPAN_RDMA", "off")];
    let rows = [
        "shm     put         8 B  ",
        "server  accumulate  64 B x 1024",
        "server  fetch-add",
    ];
    expect(farspan(&["bench", "--time", "1"], &settings), 0, &rows);
    expect(farspan(&["report", &trace], &[]), 0, &["wrote"]);
    let page = std::fs::read_to_string(scratch("bench <b>.html")).expect("a page");
    expect(
        (0, page),
        0,
        &[
            "<h1>bench &lt;b&gt;.json",
            "2 ranks on 2 nodes",
            "<th>server",
            "≤ 8 MiB",
        ],
    );
}

/// A trace of `size` ranks, each of which has put 3 KiB to the next.
fn ring(size: usize) -> String {
    let rank = |rank| {
        format!(
            r#"{{"rank":{rank},"node":0,"seconds":2,"time":{{"collective":0.25,"lock":0.25}},
            "targets":{{"{}":[3,3072]}},"sizes":{{"1024":[3,3072]}},
            "routes":{{"shm":[2,2048],"<script>":[1,1024]}},"operations":{{"put":[3,3072]}}}}"#,
            (rank + 1) % size
        )
    };
    let ranks = (0..size).map(rank).collect::<Vec<_>>().join(",");
    format!(
        r#"{{"traceEvents":[],"otherData":{{"farspan":{{"version":1,"size":{size},"dropped":9,"ranks":[{ranks}]}}}}}}"#
    )
}

fn report(name: &str, trace: &str) -> ((i32, String), String) {
    let (path, page) = (scratch(name), scratch(&format!("{name}.page")));
    std::fs::write(&path, trace).expect("a file");
    let outcome = farspan(&["report", &path, "-o", &page], &[]);
    (outcome, std::fs::read_to_string(page).unwrap_or_default())
}

#[test]
fn the_page_has_the_right_figures() {
    let (outcome, page) = report("three.json", &format!("\u{feff}{}", ring(3)));
    expect(outcome, 0, &[]);
    assert!(!page.contains("<script") && !page.contains("http"));
    let figures = [
        "3 ranks on 1 node · 2 s · 9 operations · 9 KiB",
        "9 events were dropped",
        "2 to 0: 3 KiB in 3 operations",
        "0 to 2: 0 B in 0 operations",
        "<td>500 ms<td>25%",
        "<td>67%<td>6 KiB",
    ];
    expect((0, page), 0, &figures);

    // Each table's shares are of its own total, even if the tables of a damaged trace disagree.
    let (_, page) = report(
        "uneven.json",
        &ring(3).replace("\"1024\":[3", "\"1024\":[6"),
    );
    expect((0, page), 0, &["<td>100%<td>18<"]);

    let (_, page) = report("many.json", &ring(1000));
    assert!(page.len() < 1 << 20);
    expect(
        (0, page),
        0,
        &["0–15 to 0–15: 45 KiB", "992–999 to 0–15: 3 KiB"],
    );
}

#[test]
fn a_bad_trace_is_refused_with_its_cause() {
    let good = ring(2);
    let cases = [
        ("", "is empty"),
        (&good[..good.len() / 2], "cut short"),
        ("rank,bytes", "not a trace"),
        (r#"{"traceEvents":[]}"#, "no otherData.farspan"),
        (&good.replace("\"version\":1", "\"version\":2"), "version 2"),
        (
            &good.replace("\"size\":2", "\"size\":1"),
            "rank 1 in a job of 1",
        ),
        (&good.replace("\"rank\":1", "\"rank\":0"), "rank 0 twice"),
        (&good.replace("0.25", "-0.25"), "rank 0 has -0.25"),
        (&good.replace("3072", "1e308"), "rank 0 has 1e308"),
        (
            &good.replace(":2,\"time", ":1e-320,\"time"),
            "rank 0 has 1e-320",
        ),
    ];
    for (trace, cause) in cases {
        let (outcome, page) = report("bad.json", trace);
        expect(outcome, 1, &["bad.json", cause]);
        assert_eq!(page, "");
    }
    let path = scratch("own.html");
    std::fs::write(&path, &good).expect("a file");
    expect(farspan(&["report", &path], &[]), 1, &["the trace itself"]);
}
