//! Compares farspan's verbs bindings with those that rdma-sys generates from the installed headers.

use std::mem::offset_of;

#[allow(dead_code)]
#[path = "../../../src/transport/verbs/sys.rs"]
mod sys;

fn size_of_field<S, F>(_: fn(&S) -> *const F) -> usize {
    size_of::<F>()
}

// Only fields of unions need their `unsafe`.
#[allow(unused_unsafe)]
fn main() {
    let library = sys::load().expect("libibverbs");
    let (mut checked, mut wrong) = (0, 0);
    macro_rules! same {
        ($ours:expr, $theirs:expr) => {
            checked += 1;
            if $ours != $theirs {
                wrong += 1;
                eprintln!("{} is {}, not {}", stringify!($ours), $ours, $theirs);
            }
        };
    }
    macro_rules! layout {
        ($name:ident) => {
            same!(size_of::<sys::$name>(), size_of::<rdma_sys::$name>());
            same!(align_of::<sys::$name>(), align_of::<rdma_sys::$name>());
        };
    }
    macro_rules! offset {
        ($name:ident, $ours:ident, $($theirs:ident).+) => {
            same!(offset_of!(sys::$name, $ours), offset_of!(rdma_sys::$name, $($theirs).+));
        };
    }
    macro_rules! field {
        ($name:ident, $ours:ident, $($theirs:ident).+) => {
            offset!($name, $ours, $($theirs).+);
            same!(
                size_of_field(|all: &sys::$name| &raw const all.$ours),
                size_of_field(|all: &rdma_sys::$name| unsafe { &raw const all.$($theirs).+ })
            );
        };
    }
    // The loader must find the version of each symbol that a program built with the header gets.
    macro_rules! function {
        ($name:ident) => {
            same!(
                library.$name as usize,
                rdma_sys::$name as *const () as usize
            );
        };
    }
    include!(concat!(env!("OUT_DIR"), "/checks.rs"));
    assert!(checked > 200, "only {checked} declarations were recognized");
    assert!(library._ibv_query_gid_ex.is_some() && library.ibv_is_fork_initialized.is_some());
    assert_eq!(wrong, 0, "the bindings differ from rdma-sys");
    println!("{checked} sizes, offsets, constants and functions agree with rdma-sys");
}
