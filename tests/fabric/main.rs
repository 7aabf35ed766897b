//! What is particular to libfabric. `tests/fabric/run` starts it with each provider.

#[expect(dead_code, reason = "one case counts the fences of verbs")]
#[path = "../rdma/direct.rs"]
mod direct;
#[path = "../support/mod.rs"]
mod support;
#[path = "../rdma/switching.rs"]
mod switching;

use farspan::{Link, Operation, Options, Rdma, Result, Route, Team, raw};
use support::{Job, Suite};

/// The provider that the shim poses as, if it is in use.
fn posed() -> Option<String> {
    std::env::var_os("FARSPAN_TEST_SHIM").and(std::env::var("FI_PROVIDER").ok())
}

fn options() -> Options {
    Options::from_env().expect("valid settings")
}

/// Has rank 0 move words to the last rank and back, and returns the route that they took.
fn exchange(world: &Team, window_len: usize) -> Result<Route> {
    support::assert_world(world);
    let window = world.allocate::<u64>(window_len)?;
    let (values, mut back) = (direct::pattern(7, 500), vec![0; 500]);
    let other = if world.rank() == world.size() - 1 {
        0
    } else {
        world.size() - 1
    };
    let remote = window.at(other, 500 * world.rank()..500 * (world.rank() + 1))?;
    world.put(remote, &values)?;
    world.accumulate(remote, 0, &values)?;
    world.get(remote, &mut back)?;
    assert_eq!(back, values);
    let word = world.explain(Operation::Get, window.at(other, 0)?, &[0])?;
    assert_eq!(word.route, Route::Server, "a provider may tear a word");
    Ok(world.explain(Operation::Get, remote, &back)?.route)
}

fn auto_takes_only_native_providers() {
    let chosen = |options: Options| {
        let job = |world: &Team| Ok((exchange(world, 2000)?, raw::link(world)));
        options.run(job).expect("the job starts")
    };
    let auto = options().link(Link::Auto).rdma(Rdma::Auto);
    match (posed(), chosen(auto.clone())) {
        (Some(name), (Route::Rdma, (Link::Fabric, Some(provider))))
            if provider.starts_with(&name) => {}
        (None, (Route::Server, (Link::Tcp, None))) => {}
        other => panic!("{other:?}"),
    }
    assert_eq!(
        chosen(auto.rdma(Rdma::Off)),
        (Route::Server, (Link::Tcp, None))
    );
    let (route, (link, _)) = chosen(options().rdma(Rdma::Off));
    assert_eq!((route, link), (Route::Server, Link::Fabric));
}

/// Only the last rank asks for a domain that there is not.
fn one_rank_lacks_a_provider() {
    let is_last = options().run(|world| Ok(world.rank() + 1 == world.size()));
    let lacking = match is_last.expect("the job starts") {
        true => options().rdma_device("none0"),
        false => options(),
    };
    assert_refused(lacking, &["FARSPAN_LINK=fabric", "rank 2", "none0"]);
}

fn no_rank_has_a_provider() {
    assert_refused(options(), &["FARSPAN_LINK=fabric", "FI_PROVIDER=absent"]);
}

fn assert_refused(options: Options, phrases: &[&str]) {
    let error = options
        .run(Team::barrier)
        .expect_err("a refusal")
        .to_string();
    assert!(phrases.iter().all(|it| error.contains(it)), "{error}");
}

fn a_window_cannot_be_registered() {
    let routes = |world: &Team| Ok([exchange(world, 2 << 20)?, exchange(world, 2000)?]);
    let routes = options().rdma(Rdma::Auto).run(routes);
    assert_eq!(routes.expect("the job runs"), [Route::Server, Route::Rdma]);
}

fn transfer_for_ever(world: &Team) -> Result<()> {
    let window = world.allocate::<u64>(2)?;
    loop {
        world.get(
            window.at((world.rank() + 1) % world.size(), ..)?,
            &mut [0; 2],
        )?;
    }
}

/// A suite whose shim also has the fault that `word` names.
fn with_fault(suite: Suite, word: &str) -> Option<Suite> {
    posed().map(|name| suite.with("FARSPAN_TEST_SHIM", format!("{name},{word}").leak()))
}

fn judge_cut(job: Job) {
    job.run()
        .assert_failed(&["nothing has reached it", "FARSPAN_PEER_TIMEOUT"]);
}

fn main() -> std::process::ExitCode {
    let everywhere = [
        Suite::cases(
            "direct",
            &[3],
            cases![
                direct::the_shape_picks_the_route,
                direct::rows_arrive_from_any_memory,
                direct::a_returned_put_is_done_with_its_buffer,
                direct::a_signal_follows_a_long_put,
            ],
        )
        .with("FARSPAN_STATS", "1"),
        Suite::cases(
            "switching",
            &[3],
            cases![
                switching::direct_operations_wait_for_the_server,
                switching::the_server_waits_for_direct_puts,
                switching::a_third_rank_sees_fenced_puts,
            ],
        )
        .with("FARSPAN_STATS", "1")
        .with("FARSPAN_SERVER_DELAY", "0.02"),
        Suite::program("auto", &[3], auto_takes_only_native_providers),
        Suite::program("lacking", &[3], one_rank_lacks_a_provider),
    ];
    let absent = Suite::program("absent", &[3], no_rank_has_a_provider);
    let locked = Suite::program("locked", &[3], a_window_cannot_be_registered);
    let cut = Suite::cases("cut", &[3], cases![transfer_for_ever]);
    let cut = cut.with("FARSPAN_PEER_TIMEOUT", "2").judged_by(judge_cut);
    let somewhere = [
        posed()
            .is_none()
            .then(|| absent.with("FI_PROVIDER", "absent")),
        with_fault(locked, "locked=8000000"),
        with_fault(cut, "cut=300"),
    ];
    support::main(
        everywhere
            .into_iter()
            .chain(somewhere.into_iter().flatten()),
    )
}
