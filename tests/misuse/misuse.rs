//! Each of `programs` must fail to compile, with exactly the error in the `.stderr` file beside it.
//! When a compiler words an error differently, `TRYBUILD=overwrite` renews those files.

#[test]
fn misuses_do_not_compile() {
    trybuild::TestCases::new().compile_fail("programs/*.rs");
}
