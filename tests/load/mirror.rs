//! A bootstrap in which every other node says what the real one says.

use std::sync::atomic::{AtomicBool, AtomicU16, Ordering::Relaxed};

use farspan::raw::Boot;
use farspan::{Result, Team};

pub struct Mirror {
    /// The real ranks, as a job of their own.
    pub node: Team,
    pub ranks: usize,
    pub generator_port: u16,
    /// That of rank 0, once it has told it.
    pub port: AtomicU16,
    pub has_nodes: AtomicBool,
}

impl Boot for Mirror {
    fn rank(&self) -> usize {
        self.node.rank()
    }

    fn size(&self) -> usize {
        self.ranks
    }

    /// Two records differ between nodes, and are known by their form. The test asserts the nodes
    /// that result, and with a wrong port its first collective would fail.
    fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        let real = self.node.collect(mine)?;
        let nodes = all.chunks_mut(real.len().max(1));
        let is_zero = real.iter().all(|&byte| byte == 0);
        // The first rank of each rank's node, and no error.
        let names_nodes = mine.len() == 8 && is_zero && !self.has_nodes.swap(true, Relaxed);
        // A port and a count of addresses. Only the first rank listens.
        let names_ports = matches!(real[..], [_, 1..=255, 1, 0, 0, 0, 1, 0, ..]) && mine.len() == 4;
        for (node, records) in nodes.enumerate() {
            records.copy_from_slice(&real);
            if names_nodes {
                let first = ((node * self.node.size()) as u32).to_ne_bytes();
                (records.chunks_mut(8)).for_each(|record| record[..4].copy_from_slice(&first));
            } else if names_ports && node > 0 {
                records[..2].copy_from_slice(&self.generator_port.to_ne_bytes());
            } else if names_ports {
                (self.port).store(u16::from_ne_bytes([real[0], real[1]]), Relaxed);
            }
        }
        Ok(())
    }

    fn abort_job(&self, _status: i32) {}

    fn is_supervised(&self) -> bool {
        true
    }
}
