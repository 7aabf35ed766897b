//! Link flags of the shared library.

fn main() {
    // Without a name, programs would record the path that they were linked with.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libarmci.so");
    // It leaves hooks with MPI and `atexit`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
