//! Which ranks share a node.

use std::collections::HashMap;
use std::ffi::c_int;

use farspan::{Result, Team};

use crate::argument::{self, Pointer};
use crate::library::Library;

/// The ranks that a collective involves.
#[derive(Clone, Copy)]
pub enum Scope {
    All,
    /// Those on the caller's node.
    Node,
    /// The first on each node.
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

/// The nodes of a team, numbered in the order of their first members.
pub struct Nodes {
    members: Vec<Vec<c_int>>,
    node_of: Vec<usize>,
    rank: usize,
}

impl Nodes {
    pub fn of(team: &Team) -> Result<Self> {
        let (mut members, mut node_of, mut numbers) = (Vec::new(), Vec::new(), HashMap::new());
        for rank in 0..team.size() {
            let node = *numbers.entry(team.node_of(rank)?).or_insert_with(|| {
                members.push(Vec::new());
                members.len() - 1
            });
            members[node].push(rank as c_int);
            node_of.push(node);
        }
        Ok(Self {
            members,
            node_of,
            rank: team.rank(),
        })
    }

    pub fn count(&self) -> usize {
        self.members.len()
    }

    fn own(&self) -> usize {
        self.node_of[self.rank]
    }

    /// The members on the caller's node.
    pub fn neighbours(&self) -> &[c_int] {
        &self.members[self.own()]
    }

    fn holding(&self, rank: c_int) -> Result<usize> {
        Ok(self.node_of[argument::rank(rank, self.node_of.len())?])
    }

    fn is_near(&self, rank: c_int) -> Result<c_int> {
        Ok((self.holding(rank)? == self.own()).into())
    }

    /// A negative `node` is the caller's.
    fn members_of(&self, node: c_int) -> Result<&[c_int]> {
        let members = self
            .members
            .get(usize::try_from(node).unwrap_or(self.own()));
        Ok(members.ok_or_else(|| invalid!("there is no node {node} among {}", self.count()))?)
    }

    /// The root, and the caller's parent and children or -1, in a binary tree over `scope`.
    fn tree(&self, scope: Scope) -> [c_int; 4] {
        let ranks: Vec<c_int> = match scope {
            Scope::All => (0..self.node_of.len() as c_int).collect(),
            Scope::Node => self.neighbours().to_vec(),
            Scope::Masters => self.members.iter().map(|members| members[0]).collect(),
        };
        let Ok(own) = ranks.binary_search(&(self.rank as c_int)) else {
            return [ranks[0], -1, -1, -1];
        };
        let parent = if own == 0 { usize::MAX } else { (own - 1) / 2 };
        [0, parent, 2 * own + 1, 2 * own + 2].map(|at| ranks.get(at).copied().unwrap_or(-1))
    }
}

fn nodes(domain: c_int) -> Result<&'static Nodes> {
    match domain {
        0 => Ok(&Library::get()?.nodes),
        _ => Err(invalid!("the only domain is ARMCI_DOMAIN_SMP")),
    }
}

exports! { "P":
    fn ARMCI_Same_node(target: c_int) -> c_int = Library::get()?.nodes.is_near(target);
}

exports! { "p":
    fn armci_domain_count(domain: c_int) -> c_int = Ok(nodes(domain)?.count() as c_int);
    fn armci_domain_my_id(domain: c_int) -> c_int = Ok(nodes(domain)?.own() as c_int);
    fn armci_domain_id(domain: c_int, target: c_int) -> c_int
        = Ok(nodes(domain)?.holding(target)? as c_int);
    fn armci_domain_same_id(domain: c_int, target: c_int) -> c_int = nodes(domain)?.is_near(target);
    fn armci_domain_nprocs(domain: c_int, node: c_int) -> c_int
        = Ok(nodes(domain)?.members_of(node)?.len() as c_int);
    fn armci_domain_glob_proc_id(domain: c_int, node: c_int, local_rank: c_int) -> c_int = {
        let members = nodes(domain)?.members_of(node)?;
        Ok(members[argument::rank(local_rank, members.len())?])
    };

    fn armci_msg_bintree(
        scope: c_int, root: Pointer<c_int>, up: Pointer<c_int>, left: Pointer<c_int>,
        right: Pointer<c_int>,
    ) = {
        let ranks = Library::get()?.nodes.tree(Scope::new(scope)?);
        for (place, rank) in [root, up, left, right].into_iter().zip(ranks) {
            place.write("a result", rank)?;
        }
        Ok(())
    };
}
