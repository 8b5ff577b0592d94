//! Misuse that the compiler refuses. `TRYBUILD=overwrite` rewrites the expected messages.

#[test]
#[cfg_attr(
    feature = "model",
    ignore = "it builds every dependency again, so run it with --no-default-features"
)]
fn misuse_does_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/misuse/*.rs");
}
