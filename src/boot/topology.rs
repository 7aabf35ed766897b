//! Which ranks share memory, a network stack or cores.

use std::collections::HashMap;
use std::io;
use std::os::unix::fs::MetadataExt;

use bytemuck::{Pod, Zeroable};
use rustix::process::Pid;
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::Boot;
use crate::{Error, Options, Result};

/// Changes whenever the wire protocol, the arena's layout or a start-up record does.
const PROTOCOL_VERSION: u64 = 1;

/// Random bytes that only the job's ranks know.
pub(crate) type Secret = [u8; 32];

/// Ranks with equal identities can open each other's descriptors. Host names prove nothing.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
struct Host {
    kernel: [u64; 2],
    network: u64,
    processes: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Introduction {
    host: Host,
    /// 0 if the launcher sees for itself when it ends.
    process: u64,
    cores: [u64; 16],
    /// The settings that must be equal, in the order of `SHARED_SETTINGS`.
    settings: [u64; 4],
    secret: Secret,
}

const SHARED_SETTINGS: [&str; 4] = [
    "FARSPAN_RANKS_PER_NODE",
    "FARSPAN_RDMA",
    "FARSPAN_LINK",
    "FARSPAN_SERVERS",
];

impl Introduction {
    fn mine(boot: &dyn Boot, options: &Options) -> io::Result<Self> {
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let kernel = u128::from_str_radix(&boot_id.trim().replace('-', ""), 16);
        let namespace = |kind| std::fs::metadata(format!("/proc/self/ns/{kind}"));
        let mut mine = Self {
            host: Host {
                kernel: bytemuck::cast(kernel.map_err(io::Error::other)?),
                network: namespace("net")?.ino(),
                processes: namespace("pid")?.ino(),
            },
            process: u64::from(!boot.is_supervised()) * u64::from(std::process::id()),
            settings: [
                options.ranks_per_node.unwrap_or(0) as u64,
                options.rdma as u64,
                options.link as u64,
                options.servers.unwrap_or(1) as u64,
            ],
            ..Self::zeroed()
        };
        let allowed = sched_getaffinity(None)?;
        for core in (0..CpuSet::MAX_CPU.min(1024)).filter(|&core| allowed.is_set(core)) {
            mine.cores[core / 64] |= 1 << (core % 64);
        }
        getrandom(&mut mine.secret, GetRandomFlags::empty())?;
        Ok(mine)
    }
}

/// The job's ranks, by node. Nodes are numbered in the order of their first ranks.
pub(crate) struct Topology {
    pub(crate) rank: usize,
    pub(crate) node_of: Vec<u32>,
    /// Each node's ranks, ascending.
    pub(crate) nodes: Vec<Vec<u32>>,
    /// Loopback reaches every rank.
    pub(crate) one_network: bool,
    /// The ranks on this machine, of whatever node: they draw on the same memory.
    pub(crate) machine_ranks: usize,
    /// This machine runs more ranks than they have cores.
    pub(crate) crowded: bool,
    /// The next rank on this host and its process, if its death might go unnoticed.
    pub(super) ward: Option<(usize, Pid)>,
    pub(crate) secret: Secret,
}

impl Topology {
    /// Collective.
    pub(crate) fn discover(boot: &(dyn Boot + 'static), options: &Options) -> Result<Self> {
        // This exchange must stay the first and keep its form, so that any two versions meet here.
        let versions = boot.gather(PROTOCOL_VERSION)?;
        if let Some(rank) = versions.iter().position(|&version| version != versions[0]) {
            return Err(Error::Start(format!(
                "rank 0 speaks protocol version {} but rank {rank} speaks version {}: build all \
                 ranks with the same farspan",
                versions[0], versions[rank]
            )));
        }
        let mine =
            Introduction::mine(boot, options).map_err(Error::starting("identifying this host"));
        let all = boot.gather(boot.agree(mine)?)?;
        for (at, name) in SHARED_SETTINGS.iter().enumerate() {
            if let Some(rank) = all
                .iter()
                .position(|one| one.settings[at] != all[0].settings[at])
            {
                return Err(Error::Start(format!(
                    "{name} differs between ranks 0 and {rank}"
                )));
            }
        }
        Ok(Self::new(
            boot.rank(),
            &all,
            options.ranks_per_node.unwrap_or(usize::MAX),
        ))
    }

    fn new(rank: usize, all: &[Introduction], ranks_per_node: usize) -> Self {
        let mut nodes: Vec<Vec<u32>> = Vec::new();
        let mut node_of = Vec::with_capacity(all.len());
        let mut filling = HashMap::new();
        for (rank, one) in all.iter().enumerate() {
            let node = filling.entry(one.host).or_insert(nodes.len());
            if nodes
                .get(*node)
                .is_none_or(|ranks| ranks.len() == ranks_per_node)
            {
                *node = nodes.len();
                nodes.push(Vec::new());
            }
            nodes[*node].push(rank as u32);
            node_of.push(*node as u32);
        }

        let here = all[rank].host;
        let same_machine = || all.iter().filter(|one| one.host.kernel == here.kernel);
        let cores_in = |word: usize| same_machine().fold(0, |bits, one| bits | one.cores[word]);
        let cores: u32 = (0..16).map(|word| cores_in(word).count_ones()).sum();
        let next = (rank + 1..all.len())
            .chain(0..rank)
            .find(|&other| all[other].host == here);
        Self {
            rank,
            node_of,
            nodes,
            one_network: same_machine()
                .filter(|one| one.host.network == here.network)
                .count()
                == all.len(),
            machine_ranks: same_machine().count(),
            crowded: same_machine().count() > cores as usize,
            ward: next.and_then(|next| Some((next, Pid::from_raw(all[next].process as i32)?))),
            secret: all[0].secret,
        }
    }

    pub(crate) fn node(&self) -> usize {
        self.node_of[self.rank] as usize
    }

    /// The ranks of this rank's node.
    pub(crate) fn neighbours(&self) -> &[u32] {
        &self.nodes[self.node()]
    }

    /// Where `rank` stands among the ranks of its node.
    pub(crate) fn local_index(&self, rank: usize) -> usize {
        self.nodes[self.node_of[rank] as usize].partition_point(|&other| (other as usize) < rank)
    }

    /// For messages: "node 1 (ranks 2, 3)".
    pub(crate) fn name_node(&self, node: usize) -> String {
        format!(
            "node {node} ({})",
            name_ranks(self.nodes[node].iter().map(|&rank| rank as usize))
        )
    }
}

/// For messages: "rank 2", or "ranks 2, 3, 5", cut short when there are many.
pub(crate) fn name_ranks(ranks: impl IntoIterator<Item = usize>) -> String {
    let mut ranks = ranks.into_iter();
    let named: Vec<String> = ranks
        .by_ref()
        .take(8)
        .map(|rank| rank.to_string())
        .collect();
    match (named.len(), ranks.count()) {
        (1, _) => format!("rank {}", named[0]),
        (_, 0) => format!("ranks {}", named.join(", ")),
        (_, more) => format!("ranks {} and {more} more", named.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interleaved_hosts_split_into_runs() {
        let on = |processes| Introduction {
            host: Host {
                processes,
                ..Host::zeroed()
            },
            ..Introduction::zeroed()
        };
        let topology = Topology::new(4, &[0, 1, 0, 1, 0].map(on), 2);
        assert_eq!(topology.nodes, [vec![0, 2], vec![1, 3], vec![4]]);
        assert_eq!((topology.node(), topology.local_index(3)), (2, 1));
    }
}
