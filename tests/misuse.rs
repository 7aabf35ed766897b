//! Programs that must not compile, each for the reason in its `.stderr` file.
//!
//! After a change of compiler, `TRYBUILD=overwrite` rewrites those files for review.

#[test]
fn unsound_programs_do_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/misuse/*.rs");
}
