//! The questions about domains.

use std::ffi::c_int;

use farspan::Result;

use crate::argument::{self, Pointer};
use crate::domain::{Domains, Scope};
use crate::library::Library;

/// `kind` is an `armci_domain_t`.
fn domains(kind: c_int) -> Result<Domains> {
    match kind {
        0 => Ok(Library::get()?.groups.domains),
        _ => Err(invalid!("the only domain is ARMCI_DOMAIN_SMP")),
    }
}

exports! { "P":
    fn ARMCI_Same_node(target: c_int) -> c_int = domains(0)?.is_near(target);
}

exports! { "p":
    fn armci_domain_count(domain: c_int) -> c_int = Ok(domains(domain)?.count() as c_int);
    fn armci_domain_my_id(domain: c_int) -> c_int = Ok(domains(domain)?.own() as c_int);
    fn armci_domain_id(domain: c_int, target: c_int) -> c_int
        = Ok(domains(domain)?.holding(target)? as c_int);
    fn armci_domain_same_id(domain: c_int, target: c_int) -> c_int = domains(domain)?.is_near(target);
    fn armci_domain_nprocs(domain: c_int, node: c_int) -> c_int
        = Ok(domains(domain)?.members(node)?.1 as c_int);
    fn armci_domain_glob_proc_id(domain: c_int, node: c_int, local_rank: c_int) -> c_int = {
        let (first, size) = domains(domain)?.members(node)?;
        Ok((first + argument::rank(local_rank, size)?) as c_int)
    };

    fn armci_msg_bintree(
        scope: c_int, root: Pointer<c_int>, up: Pointer<c_int>, left: Pointer<c_int>,
        right: Pointer<c_int>,
    ) = {
        let ranks = domains(0)?.tree(Scope::new(scope)?);
        for (place, rank) in [root, up, left, right].into_iter().zip(ranks) {
            place.write("a result", rank)?;
        }
        Ok(())
    };
}
