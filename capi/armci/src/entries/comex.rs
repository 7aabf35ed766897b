//! The calls that ComEx has and ARMCI-MPI lacks.

use std::ffi::c_int;

use farspan::Result;

use crate::argument::Text;
use crate::export::abort;
use crate::group::GroupHandle;
use crate::library::Library;

fn die(message: Text, codes: String, status: c_int) -> Result<()> {
    let message = message.read().unwrap_or_default();
    abort(&format!("armci_die: {message} ({codes})"), status)
}

exports! { "P":
    fn ARMCI_GroupFence(group: GroupHandle) = Library::get()?.groups.find(group)?.team()?.fence_all();
}

exports! { "p":
    fn armci_die(message: Text, code: c_int) = die(message, format!("code {code}"), code);
    fn armci_die2(message: Text, code: c_int, second_code: c_int)
        = die(message, format!("codes {code} and {second_code}"), code);
    fn armci_sameclusnode(target: c_int) -> c_int = Library::get()?.groups.domains.is_near(target);
}
