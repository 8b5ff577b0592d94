//! `bench`, `doctor`, `--help` and `--version`.

use serde_json::json;

use crate::{MODEL, hipgraph, objects, text};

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
