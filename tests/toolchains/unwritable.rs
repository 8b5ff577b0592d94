//! `hipgraph compile` succeeds only if every kernel is in the cache.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use hipgraph::Compiler;

const BINARY: &str = env!("CARGO_BIN_EXE_hipgraph");
const COMPILE: [&str; 5] = [
    "compile",
    "--arch",
    "sm_80",
    "--model",
    "tests/fixtures/llama",
];

fn compile(cache: &Path) -> Command {
    let mut command = Command::new(BINARY);
    command.args(COMPILE).env("HIPGRAPH_CACHE_DIR", cache);
    command
}

/// A limit on the size of files stands in for the full disk: a write stops halfway, and then fails.
fn compile_on_a_full_disk(cache: &Path) -> Command {
    let mut command = Command::new("sh");
    command.args([
        "-c",
        r#"trap "" XFSZ; ulimit -f 1; exec "$@""#,
        "sh",
        BINARY,
    ]);
    command.args(COMPILE).env("HIPGRAPH_CACHE_DIR", cache);
    command
}

fn entries(cache: &Path) -> BTreeSet<PathBuf> {
    let listing = fs::read_dir(cache).unwrap();
    listing.map(|entry| entry.unwrap().path()).collect()
}

#[track_caller]
fn assert_fails(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    let notices = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{notices}");
    assert!(notices.contains(cause), "{notices}");
    assert!(!notices.contains("The kernels are in"), "{notices}");
}

#[test]
#[ignore = "needs NVRTC"]
fn compile_fails_whichever_kernel_cannot_be_stored_and_leaves_no_part_of_it() {
    let folder = tempfile::tempdir().unwrap();
    let cache = folder.path();
    assert_fails(&mut compile_on_a_full_disk(cache), "File too large");
    assert_eq!(entries(cache), BTreeSet::new());

    assert!(compile(cache).output().unwrap().status.success());
    let all = entries(cache);
    assert!(all.len() > 10);
    for entry in &all {
        let contents = fs::read(entry).unwrap();
        fs::remove_file(entry).unwrap();
        assert_fails(&mut compile_on_a_full_disk(cache), "File too large");
        // Now the write succeeds, and the rename fails.
        fs::create_dir(entry).unwrap();
        assert_fails(&mut compile(cache), "Is a directory");
        assert_eq!(entries(cache), all);
        fs::remove_dir(entry).unwrap();
        fs::write(entry, contents).unwrap();
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn compile_fails_if_the_environment_makes_kernels_uncacheable() {
    let cache = tempfile::tempdir().unwrap();
    let mut command = compile(cache.path());
    command.env("NVRTC_APPEND_FLAGS", "-Ikernels");
    assert_fails(&mut command, "NVRTC_APPEND_FLAGS");
}

#[test]
#[ignore = "needs NVRTC"]
fn compile_fills_the_cache_for_a_reader_that_has_gone_but_fails_on_a_full_output() {
    let folder = tempfile::tempdir().unwrap();
    let cache = folder.path();
    let (_, closed_pipe) = std::io::pipe().unwrap();
    let output = compile(cache).stdout(closed_pipe).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let stored = entries(cache).len();
    let report = String::from_utf8(compile(cache).output().unwrap().stdout).unwrap();
    assert_eq!(stored, report.lines().count());

    let full = File::create("/dev/full").unwrap();
    assert_fails(compile(cache).stdout(full), "No space left");
}

#[test]
#[ignore = "needs NVRTC"]
fn a_cache_that_cannot_be_made_fails_only_the_command() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let cache = file.path().join("cache");
    assert_fails(&mut compile(&cache), "Not a directory");

    let compiler = Compiler::new("sm_80").unwrap().with_cache(Some(cache));
    let code = compiler.compile_builtins().unwrap();
    assert!(code.bytes().starts_with(b"\x7fELF"));
}
