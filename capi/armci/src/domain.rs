//! The domains: what programs are told about which ranks share a node.
//!
//! Global Arrays starts only if each node's ranks are consecutive, and its mirrored arrays need
//! nodes of equal size. So a domain is a run of consecutive ranks inside a real node, and all have
//! the largest size that allows. Transfers know nothing of domains, and use the real nodes.

use std::ffi::c_int;

use farspan::{Result, Team};

use crate::argument;

/// The ranks that a collective involves.
#[derive(Clone, Copy)]
pub enum Scope {
    All,
    /// Those in the caller's domain.
    Node,
    /// The first in each domain.
    Masters,
}

impl Scope {
    pub fn new(code: c_int) -> Result<Self> {
        match code {
            0 => Ok(Self::All),
            1 => Ok(Self::Node),
            2 => Ok(Self::Masters),
            _ => Err(invalid!("there is no scope {code}")),
        }
    }
}

/// The division of the world's ranks into domains.
#[derive(Clone, Copy)]
pub struct Domains {
    /// Ranks in each domain.
    size: usize,
    ranks: usize,
    rank: usize,
}

impl Domains {
    pub fn of(world: &Team) -> Result<Self> {
        // The greatest common divisor of the world's size and every rank at which the node changes.
        let mut size = world.size();
        for rank in 1..world.size() {
            if world.node_of(rank)? != world.node_of(rank - 1)? {
                let mut rest = rank;
                while rest != 0 {
                    (size, rest) = (rest, size % rest);
                }
            }
        }
        Ok(Self {
            size,
            ranks: world.size(),
            rank: world.rank(),
        })
    }

    pub fn count(self) -> usize {
        self.ranks / self.size
    }

    pub fn own(self) -> usize {
        self.rank / self.size
    }

    /// The first rank of the caller's domain.
    pub fn master(self) -> c_int {
        (self.own() * self.size) as c_int
    }

    pub fn holding(self, rank: c_int) -> Result<usize> {
        Ok(argument::rank(rank, self.ranks)? / self.size)
    }

    pub fn is_near(self, rank: c_int) -> Result<c_int> {
        Ok((self.holding(rank)? == self.own()).into())
    }

    /// The first rank of `domain`, which is the caller's if negative, and how many it has.
    pub fn members(self, domain: c_int) -> Result<(usize, usize)> {
        let (index, count) = (usize::try_from(domain).unwrap_or(self.own()), self.count());
        if index >= count {
            return Err(invalid!("there is no node {domain} among {count}"));
        }
        Ok((index * self.size, self.size))
    }

    /// The root, and the caller's parent and children or -1, in a binary tree over `scope`.
    pub fn tree(self, scope: Scope) -> [c_int; 4] {
        let (root, step, count) = match scope {
            Scope::All => (0, 1, self.ranks),
            Scope::Node => (self.master() as usize, 1, self.size),
            Scope::Masters => (0, self.size, self.count()),
        };
        if !(self.rank - root).is_multiple_of(step) {
            return [root as c_int, -1, -1, -1];
        }
        let own = (self.rank - root) / step;
        let parent = if own == 0 { count } else { (own - 1) / 2 };
        let rank = |at| {
            if at < count {
                (root + at * step) as c_int
            } else {
                -1
            }
        };
        [0, parent, 2 * own + 1, 2 * own + 2].map(rank)
    }
}
