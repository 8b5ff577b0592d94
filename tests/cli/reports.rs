//! `bench`, `doctor`, `--help` and `--version`.

use serde_json::json;

use crate::{MODEL, hipgraph, notices, objects, text};

#[test]
fn bench_gives_a_line_for_each_batch_size_and_mode() {
    let mut command = hipgraph(&["bench", "--backend", "cpu", "--model", MODEL]);
    command.args([
        "--batch",
        "1,3",
        "--context",
        "4",
        "--tokens",
        "4",
        "--runs",
        "1",
    ]);
    let lines = objects(command);
    let cases = lines
        .iter()
        .map(|line| json!([line["batch"], line["mode"]]));
    let expected = json!([[1, "eager"], [1, "graph"], [3, "eager"], [3, "graph"]]);
    assert_eq!(json!(Vec::from_iter(cases)), expected);
    for line in lines {
        assert_eq!(
            json!([line["model"], line["context"], line["matches_eager"]]),
            json!([MODEL, 4, true])
        );
        assert!(line["device"].is_string());
        for rate in ["tokens_per_second", "bandwidth_share"] {
            assert!(line[rate].as_f64() > Some(0.0), "{rate} in {line}");
        }
    }
}

#[test]
fn doctor_accounts_for_every_back_end_and_tests_the_device() {
    let report = objects(hipgraph(&["doctor", "--backend", "cpu"])).remove(0);
    let backends = report["backends"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(backends.iter().map(|it| &it["backend"])),
        ["hip", "cuda", "cpu"]
    );
    assert!(backends[0]["libraries"].to_string().contains("libamdhip64"));
    for backend in backends {
        assert!(
            backend["devices"] != json!([]) || backend["problems"] != json!([]),
            "{backend}"
        );
    }
    assert_eq!(report["self_test"]["passed"], true);
}

/// The exit code and the file, on a machine whose paths and user have names that a test can find.
fn doctor_s_report(backend: &str) -> (Option<i32>, String) {
    let folder = tempfile::tempdir().unwrap();
    let (file, rocm) = (
        folder.path().join("report.md"),
        folder.path().join("my secret rocm"),
    );
    std::fs::create_dir_all(rocm.join("lib")).unwrap();
    std::fs::write(rocm.join("lib/libamdhip64.so"), "no library").unwrap();
    let mut command = hipgraph(&["doctor", "--backend", backend, "--report"]);
    command
        .arg(&file)
        .env("ROCM_PATH", &rocm)
        .env("CONDA_PREFIX", "secret");
    let host = std::process::Command::new("uname")
        .arg("-n")
        .output()
        .unwrap()
        .stdout;
    let host = String::from_utf8(host).unwrap();
    // The doctor prints this variable, whatever it holds.
    command.env("GPU_MAX_HW_QUEUES", format!("lovelace@{}", host.trim()));
    let output = command
        .env("USER", "lovelace")
        .args(["--device", if backend == "cpu" { "0" } else { "99" }])
        .output()
        .unwrap();
    assert!(output.stdout.is_empty() && notices(&output).contains("The report is in"));

    let report = std::fs::read_to_string(file).unwrap();
    assert!(
        report.contains(r#"GPU_MAX_HW_QUEUES="<user>@<host>""#),
        "{report}"
    );
    assert!(report.contains("<path>/libamdhip64.so"), "{report}");
    let rest = report
        .replace("<path>/lib", "")
        .replace("tok/s", "")
        .replace("GB/s", "");
    for private in ["/", "secret", "lovelace"] {
        assert!(!rest.contains(private), "{private} in {report}");
    }
    (output.status.code(), report)
}

#[test]
fn the_report_has_every_part_and_nothing_private() {
    let (code, report) = doctor_s_report("cpu");
    assert_eq!(code, Some(0), "{report}");
    for part in [
        "passed    a scalar is patched",
        "compares the twins with themselves",
        "iq3_xxs",
        " 0 failed, 0 not run.",
        "eager tok/s",
        "## Result\n\nEverything passed.",
    ] {
        assert!(report.contains(part), "{part} in {report}");
    }
}

#[test]
fn a_report_on_a_missing_device_says_so_in_each_part() {
    let (code, report) = doctor_s_report("hip");
    assert_eq!(code, Some(1));
    assert_eq!(
        report.matches("It ended with exit status: 1.").count(),
        3,
        "{report}"
    );
    assert!(report.contains("**FAILED:** Self-test, Kernels, Eager against replay."));

    let output = hipgraph(&["doctor", "--report", "no/such/folder.md"])
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(notices(&output).contains("cannot write the report to no/such/folder.md"));
}

#[test]
fn help_has_examples_and_the_version_is_the_crates() {
    for command in ["generate", "bench", "doctor", "compile"] {
        let help = text(hipgraph(&[command, "--help"]));
        assert!(help.contains(&format!("Examples:\n  hipgraph {command}")));
    }
    let version = text(hipgraph(&["--version"]));
    assert_eq!(
        version.trim(),
        concat!("hipgraph ", env!("CARGO_PKG_VERSION"))
    );
}
