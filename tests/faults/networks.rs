//! Two hosts in private namespaces, with further networks that lead nowhere or to the wrong place.
//! Needs `iproute2`.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use farspan::{Result, Team};

use crate::check::{self, Check};
use crate::hosts::{drop_packets, ip, on_two_hosts, run};
use crate::support::Job;

pub fn checks() -> Vec<Check> {
    let check = |name, ranks, program| {
        Check::new(name, ranks, &["hosts"], program)
            .with("FARSPAN_RDMA", "off")
            .judged_by(passes_quietly)
    };
    let with_ports = |name, ports| {
        let program = || ring_after(|| {}, "198.51.100.");
        (check(name, 4, program).with("FARSPAN_PORTS", ports)).with("FARSPAN_SERVERS", "2")
    };
    vec![
        check("head_node", 4, || ring_after(head_node, "198.51.100.")),
        check("firewalled", 4, || ring_after(firewalled, "198.51.100.")),
        check("dead_interface", 3, || ring_after(dead_ib0, "198.51.100.")),
        check("same_address", 2, || {
            ring_after(same_address, "198.51.100.")
        })
        .with("FARSPAN_PORTS", "50000-50000"),
        check("fastest_first", 4, || ring_after(working_ib0, "10.9.0.")),
        check("one_interface", 4, || {
            ring_after(working_ib0, "198.51.100.")
        })
        .with("FARSPAN_INTERFACE", "eth0"),
        check("foreign_listener", 2, || {
            ring_after(foreign_listener, "198.51.100.")
        })
        .with("FARSPAN_PORTS", "50000-50000")
        .judged_by(keeps_its_secret),
        check("nothing_works", 2, || ring_after(nothing_works, ""))
            .with("FARSPAN_PEER_TIMEOUT", "2")
            .with("FARSPAN_PORTS", "50000-50000")
            .judged_by(|job| {
                on_two_hosts(job).run().assert_failed(&[
                    "a loss of node 1 (rank 1) may go unnoticed: cannot reach rank 1: tried ",
                    "10.9.0.2:50000: Network is unreachable",
                    "198.51.100.2:50000: no answer for 2s",
                    "failed: cannot reach rank ",
                ]);
            }),
        check("stopped_at_first_contact", 4, || run(first_contact))
            .with("FARSPAN_PEER_TIMEOUT", "2")
            .with("FARSPAN_CHECK", "races")
            .judged_by(|job| on_two_hosts(job).run().assert_passed()),
        with_ports("ports::enough", "50000-50001"),
        with_ports("ports::too_few", "50000-50000").judged_by(|job| {
            let phrase = "with FARSPAN_PORTS=50000-50000: every port is in use";
            on_two_hosts(job).run().assert_failed(&[phrase]);
        }),
        with_ports("ports::reversed", "9-1").judged_by(refuses_the_ports),
        with_ports("ports::zero", "0-9").judged_by(refuses_the_ports),
        with_ports("ports::too_high", "1-65536").judged_by(refuses_the_ports),
    ]
}

fn passes_quietly(job: Job) {
    let outcome = on_two_hosts(job).run();
    outcome.assert_passed();
    assert!(!outcome.stderr.contains("may go unnoticed"), "{outcome}");
}

fn refuses_the_ports(job: Job) {
    let phrases = ["FARSPAN_PORTS=", "is not valid: use LOW-HIGH"];
    on_two_hosts(job).run().assert_failed(&phrases);
}

/// An interface of `host` that is up, and whose cable ends on the same host.
fn dead_end(host: u8, name: &str, address: &str) {
    let on_host = |words: String| ip(&format!("-n host{host} {words}"));
    on_host(format!("link add {name} type veth peer name end-{name}"));
    on_host(format!("address add {address}/24 dev {name}"));
    on_host(format!("link set {name} up"));
    on_host(format!("link set end-{name} up"));
}

/// One host has its default route on a network that the other is not on.
fn head_node() {
    dead_end(1, "wan0", "203.0.113.7");
    ip("-n host1 route add default via 203.0.113.1 dev wan0");
}

/// The network of the default route drops every packet.
fn firewalled() {
    for (host, peer) in [(1, 2), (2, 1)] {
        dead_end(host, "wan0", &format!("203.0.113.{host}"));
        ip(&format!(
            "-n host{host} route add default via 203.0.113.254 dev wan0"
        ));
        ip(&format!(
            "-n host{host} neighbour add 203.0.113.{peer} lladdr 02:00:00:00:00:01 dev wan0"
        ));
    }
}

fn dead_ib0() {
    dead_end(1, "ib0", "10.9.0.1");
    dead_end(2, "ib0", "10.9.0.2");
}

/// Each host's first address and port are also the other's.
fn same_address() {
    dead_end(1, "ib0", "172.17.0.1");
    dead_end(2, "ib0", "172.17.0.1");
}

fn working_ib0() {
    ip("-n host1 link add ib0 type veth peer name ib0 netns host2");
    for host in [1, 2] {
        ip(&format!(
            "-n host{host} address add 10.9.0.{host}/24 dev ib0"
        ));
        ip(&format!("-n host{host} link set ib0 up"));
    }
}

fn nothing_works() {
    dead_end(2, "ib0", "10.9.0.2");
    drop_packets();
}

/// From the first host, the second's first address leads to a listener in the launcher. It hangs up
/// on one caller, so that it calls again, and answers the next. It prints all that it is sent.
fn foreign_listener() {
    dead_end(2, "ib0", "10.9.0.2");
    ip("address add 10.9.0.2/32 dev br0");
    ip("-n host1 route add 10.9.0.2/32 dev eth0");
    let listener = TcpListener::bind("10.9.0.2:50000").expect("an address of the launcher's");
    std::thread::spawn(move || {
        for (number, mut stream) in listener.incoming().flatten().enumerate() {
            let mut bytes = vec![0; 4096];
            let count = stream.read(&mut bytes).unwrap_or(0);
            bytes.truncate(count);
            if number % 2 == 1 && stream.write_all(&bytes.repeat(4)).is_ok() {
                let _ = stream.read_to_end(&mut bytes);
            }
            println!("received {bytes:?}");
        }
    });
}

/// The secret is the same 32 bytes in every connection, so no 32 bytes may come twice.
fn keeps_its_secret(job: Job) {
    let outcome = on_two_hosts(job).run();
    outcome.assert_passed();
    let lines = outcome.stdout.lines();
    let received: Vec<Vec<u8>> = (lines.filter_map(|line| line.strip_prefix("received ")))
        .map(|bytes| serde_json::from_str(bytes).expect("a list"))
        .collect();
    assert!(received.len() >= 2, "{outcome}");
    let mut seen = HashSet::new();
    for bytes in &received {
        assert!(bytes.len() >= 32, "{outcome}");
        assert!(bytes.windows(32).all(|run| seen.insert(run)), "{outcome}");
    }
}

/// Has the launcher `prepare` the networks. Then each rank writes to the next, and checks that its
/// connections lead to addresses that start with `network`.
fn ring_after(prepare: fn(), network: &str) {
    if check::place().is_none() {
        prepare();
        // The kernel takes up to a second to mark an interface as up.
        let is_up = |host| !ip(&format!("-n {host} -brief link")).contains("DOWN");
        assert!(check::within(check::DEADLINE, || is_up("host1") && is_up("host2")));
    }
    run(|world| {
        let (word, rank, size) = (world.allocate::<u64>(1)?, world.rank(), world.size());
        world.put_value(word.at((rank + 1) % size, 0)?, 1 + rank as u64)?;
        world.barrier()?;
        let previous = (rank + size - 1) % size;
        assert_eq!(world.get_value(word.at(rank, 0)?)?, 1 + previous as u64);
        check_sockets(rank, network);
        world.barrier()
    });
}

fn check_sockets(rank: usize, network: &str) {
    let (listeners, connections): (Vec<_>, Vec<_>) =
        (check::tcp_sockets().into_iter()).partition(|socket| socket.is_listener().unwrap());
    let peer = |socket: &socket2::Socket| socket.peer_addr().ok()?.as_socket();
    let peers: Vec<SocketAddr> = connections.iter().filter_map(peer).collect();
    assert!(rank > 1 || (listeners.len() == 1 && !peers.is_empty()));
    assert!(
        peers.iter().all(|it| it.to_string().starts_with(network)),
        "{peers:?}"
    );
    if let Ok(range) = std::env::var("FARSPAN_PORTS") {
        let port = listeners[0]
            .local_addr()
            .unwrap()
            .as_socket()
            .unwrap()
            .port();
        assert!(
            range.split('-').any(|end| end == port.to_string()),
            "{port}"
        );
    }
}

/// Rank 2's race checker first calls rank 3 while that is stopped, for longer than a host may be
/// silent.
fn first_contact(world: &Team) -> Result<()> {
    let word = world.allocate::<u64>(1)?;
    let process = world.collect(&[std::process::id()])?[3];
    if world.rank() == 3 {
        check::freeze(6);
    } else if world.rank() == 2 {
        let status = || std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
        let limit = Duration::from_secs(60);
        assert!(check::within(limit, || status().contains("(stopped)")));
        world.put_value(word.at(3, 0)?, 7)?;
    }
    world.barrier()?;
    assert_eq!(world.get_value(word.at(3, 0)?)?, 7);
    Ok(())
}
