//! Misuse that the compiler refuses. `TRYBUILD=overwrite` rewrites the expected messages.

#[test]
fn misuse_does_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/misuse/*.rs");
}
