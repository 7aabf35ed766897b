//! Lets the installed commands find an MPI that is outside the loader's path. The Makefile names it.

fn main() {
    println!("cargo::rerun-if-env-changed=MPI_RPATH");
    let directory = std::env::var("MPI_RPATH").unwrap_or_default();
    if !directory.is_empty() {
        println!("cargo::rustc-link-arg-bins=-Wl,-rpath,{directory}");
    }
}
