//! Copies of the command with a fault put into the text of a kernel, as a miscompile would.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

use crate::{notices, scratch};

/// A kernel's file, some of its text, and wrong text of the same length.
type Fault = [&'static str; 3];

const GEMM: Fault = ["linear/gemm", "= sums[t][w][i];", "=-sums[t][w][i];"];
const FLASH: Fault = [
    "attention/flash",
    "SCORE_SCALE * 1.44",
    "SCORE_SCALE * 0.44",
];
const DELTA: Fault = ["delta/finish", "value(i) * scale *", "value(i) *-scale *"];
/// It goes far outside its buffer, which ends the process or its use of the device.
const CAP: Fault = [
    "sampling/cap",
    "(u64)blockIdx.y * VOCAB_PITCH + token];\n  // An",
    "(u64)blockIdx.y + (1ull<<44)  + token];\n  // An",
];

/// The command, with a kernel cache of its own.
struct Copy(TempDir);

impl Copy {
    fn with(faults: &[Fault]) -> Self {
        let (copy, original) = (
            Self(tempfile::tempdir().unwrap()),
            env!("CARGO_BIN_EXE_hipgraph"),
        );
        let mut bytes = fs::read(original).unwrap();
        for [file, right, wrong] in faults {
            let source = fs::read_to_string(format!("kernels/{file}.hip")).unwrap();
            let faulty = source.replace(right, wrong);
            for at in 0..bytes.len() {
                if bytes[at] == source.as_bytes()[0] && bytes[at..].starts_with(source.as_bytes()) {
                    bytes[at..][..source.len()].copy_from_slice(faulty.as_bytes());
                }
            }
        }
        fs::copy(original, copy.file("hipgraph")).unwrap();
        fs::write(copy.file("hipgraph"), bytes).unwrap();
        copy
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn run(&self, args: &[&str]) -> Output {
        let backend = std::env::var("HIPGRAPH_TEST_BACKEND").unwrap_or("auto".into());
        let mut command = Command::new(self.file("hipgraph"));
        command.args(args).args(["--backend", &backend]);
        command
            .env("HIPGRAPH_CACHE_DIR", self.file("cache"))
            .output()
            .unwrap()
    }

    /// Checks a reply's tokens against those of transformers, and returns the notices.
    fn generate(&self, model: &str) -> String {
        let model = scratch::path(model);
        let reference = &scratch::read_json(&model.join("reference.json"))["cases"][0];
        let (model, prompt) = (
            model.to_str().unwrap(),
            reference["prompt"].as_str().unwrap(),
        );
        let flags = ["--json", "--raw", "--max-tokens", "8", "--temperature", "0"];
        let output = self.run(&[&["generate", "--model", model, prompt], &flags[..]].concat());
        assert!(output.status.success(), "{}", notices(&output));
        let reply: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(reply["tokens"], reference["tokens"], "{}", notices(&output));
        notices(&output)
    }

    /// When each verdict was kept.
    fn memos(&self) -> Vec<std::time::SystemTime> {
        let files = fs::read_dir(self.file("cache/memos")).unwrap();
        let mut times =
            Vec::from_iter(files.map(|it| it.unwrap().metadata().unwrap().modified().unwrap()));
        times.sort();
        times
    }
}

#[test]
fn each_fault_has_its_place_in_a_kernel() {
    for [file, right, wrong] in [GEMM, FLASH, DELTA, CAP] {
        let source = fs::read_to_string(format!("kernels/{file}.hip")).unwrap();
        assert!(
            source.contains(right) && right.len() == wrong.len(),
            "{file}"
        );
    }
}

#[test]
#[ignore = "needs a GPU with matrix units"]
fn the_decoder_finds_a_wrong_kernel_once_and_does_without_it() {
    let sound = Copy::with(&[]);
    for (fault, model, kernel) in [
        (GEMM, "llama", "gemm-"),
        (FLASH, "llama", "flash-"),
        (DELTA, "qwen3_5", "delta-"),
    ] {
        let notices = sound.generate(model);
        assert!(!notices.contains("twin"), "{notices}");
        let (faulty, mut memos) = (Copy::with(&[fault]), None);
        for _ in 0..2 {
            let notices = faulty.generate(model);
            assert!(
                notices.contains(&format!("warning: on this card, {kernel}")),
                "{notices}"
            );
            assert_eq!(*memos.get_or_insert(faulty.memos()), faulty.memos());
        }
    }
}

#[test]
#[ignore = "needs a GPU with matrix units"]
fn the_report_names_each_wrong_kernel_and_outlives_one_that_takes_the_device_down() {
    let faulty = Copy::with(&[GEMM, FLASH, DELTA, CAP]);
    let file = faulty.file("report.md");
    let output = faulty.run(&["doctor", "--report", file.to_str().unwrap()]);
    assert_eq!(output.status.code(), Some(1), "{}", notices(&output));
    let report = fs::read_to_string(file).unwrap();
    println!("{report}");
    let mut kinds = vec!["gemm-", "flash-", "delta-solve", "cap"];
    let is_kind =
        |line: &str, kind: &str| line[6..].trim_start_matches("experts-").starts_with(kind);
    let verdicts = report
        .lines()
        .filter(|it| it.ends_with(" passed") || it.ends_with(" FAILED"));
    let failed = Vec::from_iter(verdicts.clone().filter(|it| it.ends_with("FAILED")));
    for line in verdicts {
        assert_eq!(
            kinds.iter().any(|it| is_kind(line, it)),
            failed.contains(&line),
            "{line}"
        );
    }
    kinds.retain(|kind| !failed.iter().any(|it| is_kind(it, kind)));
    assert_eq!(kinds, [""; 0]);
    assert!(report.contains(" 0 not run.") && report.contains("**FAILED:** Kernels. "));
}
