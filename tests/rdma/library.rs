//! One binary on nodes whose libibverbs is old, or cannot be loaded.

use farspan::{Rdma, Route, raw};

use crate::faults::{assert_refused, options, route};
use crate::support::Job;

/// Runs `job` with `contents` in place of the library. It must pass without a warning.
fn run_with_library(mut job: Job, name: &str, contents: &[u8]) {
    let (process, route) = (std::process::id(), job.route.name);
    let directory = std::env::temp_dir().join(format!("farspan-{name}-{process}-{route}"));
    std::fs::create_dir_all(&directory).expect("a directory");
    std::fs::write(directory.join("libibverbs.so.1"), contents).expect("a file");
    job.command.env("LD_LIBRARY_PATH", &directory);
    let outcome = job.run();
    std::fs::remove_dir_all(directory).expect("it is ours");
    outcome.assert_passed();
    assert!(!outcome.stderr.contains("warning"), "{outcome}");
}

/// The file from which this process has loaded the library.
fn loaded_path() -> String {
    let maps = std::fs::read_to_string("/proc/self/maps").expect("the mappings");
    let mut paths = maps.split_whitespace();
    let path = paths.find(|word| word.contains("/libibverbs.so"));
    path.expect("it is loaded").to_owned()
}

pub fn judge_unloadable(job: Job) {
    run_with_library(job, "unloadable", b"");
}

pub fn no_library_is_no_device() {
    assert_eq!(route(options(Rdma::Auto), 2).unwrap(), Route::Server);
    assert_refused(
        route(options(Rdma::Require), 2),
        &["FARSPAN_RDMA=require", "libibverbs.so.1", "rdma-core"],
    );
}

/// Renames the symbols that rdma-core 31 did not have, in a copy of the installed library.
pub fn judge_old(job: Job) {
    // SAFETY: a C string, and the library's initializers have no preconditions.
    unsafe { libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_LAZY) };
    let mut contents = std::fs::read(loaded_path()).expect("the library");
    for name in [&b"_ibv_query_gid_ex\0"[..], b"ibv_is_fork_initialized\0"] {
        let at = contents.windows(name.len()).position(|it| it == name);
        contents[at.expect("the symbol") + name.len() - 2] = b'#';
    }
    run_with_library(job, "old", &contents);
}

pub fn an_old_library_finds_a_routable_gid() {
    assert_eq!(route(options(Rdma::Require), 2).unwrap(), Route::Rdma);
    assert!(loaded_path().contains("farspan-old"));
    let chosen = options(Rdma::Require).run(|world| Ok(raw::rdma_port(world)));
    let (device, port, gid) = chosen.unwrap().expect("a port");
    let read = |file: &str| {
        let path = format!("/sys/class/infiniband/{device}/ports/{port}/{file}");
        std::fs::read_to_string(path).expect("the port's attribute")
    };
    if read("link_layer").trim() == "Ethernet" {
        assert_eq!(read(&format!("gid_attrs/types/{gid}")).trim(), "RoCE v2");
        assert!(read(&format!("gids/{gid}")).starts_with("0000:0000:0000:0000:0000:ffff:"));
    }
}
