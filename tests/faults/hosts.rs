//! Two hosts in private namespaces, which fall silent or are merely slow. Needs `iproute2`.

use std::process::Command;
use std::time::Duration;

use farspan::{Compare, Error, Result, Team, Window};

use crate::check::{self, Check, DEADLINE, finish_within, reported};
use crate::support::Job;

/// The value of `FARSPAN_PEER_TIMEOUT`.
const PATIENCE: Duration = Duration::from_secs(2);

pub fn checks() -> Vec<Check> {
    let check = |name, program| {
        Check::new(name, 2, &["hosts"], program)
            .with("FARSPAN_PEER_TIMEOUT", "2")
            .with("FARSPAN_RDMA", "off")
    };
    vec![
        check("silent::during_a_get", || {
            silent(|world, window| world.get_value(window.at(1, 0)?).map(drop))
        })
        .judged_by(names_the_peer),
        check("silent::during_a_long_put", || {
            silent(|world, window| world.put(window.at(1, ..)?, &vec![1; LEN]))
        })
        .judged_by(names_the_peer),
        check("silent::while_all_wait", || {
            silent(|world, window| world.wait_until(window, 0, Compare::Eq, 1).map(drop))
        })
        .judged_by(|job| fails_in_time(job, &["the connection ", " failed: "])),
        check("slow::frozen_during_a_long_put", frozen)
            .judged_by(|job| on_two_hosts(job).run().assert_passed()),
    ]
}

/// More than the sockets hold.
const LEN: usize = 32 << 20;

pub fn on_two_hosts(mut job: Job) -> Job {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/two-hosts-run");
    check::wrap(&mut job, &[script]);
    job
}

/// Ranks alternate between the two hosts, which have one name and must be two nodes nonetheless.
pub fn run(main: impl FnOnce(&Team) -> Result<()>) {
    check::launch_through(r#"exec ip netns exec "host$(($1 % 2 + 1))" "$0""#);
    check::run(main);
}

fn fails_in_time(job: Job, phrases: &[&str]) {
    let mut job = on_two_hosts(job).start();
    reported(&mut job, "silent");
    finish_within(&mut job, PATIENCE + DEADLINE).assert_failed(phrases);
}

fn names_the_peer(job: Job) {
    fails_in_time(job, &["rank 0: the connection to node 1 (rank 1) failed"]);
}

/// Runs `ip` in the private namespaces, and returns what it prints.
pub fn ip(words: &str) -> String {
    let name = std::fs::read_to_string("/proc/sys/kernel/hostname").expect("the host name");
    assert_eq!(name, "launcher\n", "not under two-hosts-run");
    let output = Command::new("ip").args(words.split(' ')).output();
    let output = output.expect("iproute2");
    assert!(output.status.success(), "ip {words}: {output:?}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// Each host sends its packets for the other to a hardware address that nobody has.
pub fn drop_packets() {
    for (host, peer) in [("host1", "198.51.100.2"), ("host2", "198.51.100.1")] {
        ip(&format!(
            "-n {host} neighbour replace {peer} lladdr 02:00:00:00:00:01 dev eth0"
        ));
    }
    println!("silent 1");
}

fn silent(operation: fn(&Team, &Window<u8>) -> Result<()>) {
    run(|world| {
        let window = world.allocate::<u8>(LEN)?;
        if world.rank() == 1 {
            return world.wait_until(&window, 0, Compare::Eq, 1).map(drop);
        }
        world.get_value(window.at(1, 0)?)?;
        drop_packets();
        let failed = operation(world, &window);
        assert!(matches!(failed, Err(Error::Link { .. })), "{failed:?}");
        failed
    });
}

/// Rank 1 and its server stand still for three times as long as a host may be silent.
fn frozen() {
    run(|world| {
        let mut window = world.allocate::<u8>(LEN)?;
        if world.rank() == 1 {
            check::freeze(3 * PATIENCE.as_secs() as i64);
        } else {
            world.put(window.at(1, ..)?, &vec![1; LEN])?;
        }
        let expected = vec![world.rank() as u8; LEN];
        world.with_local(&mut window, |own| assert!(own == expected))
    });
}
