//! Names the shared library, so that programs do not record the path they were linked with.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libarmci.so");
    println!("cargo::rerun-if-changed=build.rs");
}
