//! Which libraries and which device are chosen, on machines made of stand-ins that `cc` builds.
#![cfg(all(feature = "cli", not(feature = "link-hip")))]

#[expect(dead_code, reason = "only the search is tested")]
#[path = "../../examples/shared/library.rs"]
mod library;
mod machine;

use std::env;
use std::ffi::c_int;
use std::process::Command;

use machine::{Card, Machine};
use serde_json::Value;

const INTEGRATED: Card = ("integrated", "gfx1036", 20, 1);
const SMALL: Card = ("small", "gfx1100", 16, 0);
const LARGE: Card = ("large", "gfx1100", 48, 0);
const VOLTA: Card = ("volta", "sm_70", 80, 0);
const HOPPER: Card = ("hopper", "sm_90", 132, 0);

fn hip(report: &Value) -> &Value {
    &report["backends"][0]
}

fn cuda(report: &Value) -> &Value {
    &report["backends"][1]
}

/// The name of the device that `Device::best` gives.
fn best(machine: &Machine) -> Value {
    machine.doctor(&[("ROCM_PATH", "rocm")])["self_test"]["device"]["name"].clone()
}

#[test]
fn a_runtime_that_is_already_loaded_is_the_one_used() {
    let machine = Machine::new();
    machine.rocm("host/lib", [6, 4], &[]);
    machine.rocm("rocm/lib", [7, 2], &[]);
    let named = ("ROCM_PATH", "rocm");
    assert_eq!(hip(&machine.doctor(&[named]))["runtime_version"], "7.2.0");

    let report = machine.doctor(&[named, ("LD_PRELOAD", "host/lib/libamdhip64.so.6")]);
    assert_eq!(hip(&report)["runtime_version"], "6.4.0");
    assert_eq!(hip(&report)["compiler_version"], "hiprtc 6.4.0");
}

#[test]
fn a_loaded_runtime_that_is_too_old_gets_no_second_beside_it() {
    let machine = Machine::new();
    machine.rocm("rocm/lib", [7, 2], &[]);
    for (file, version) in [("libamdhip64.so.6", [6, 1]), ("libamdhip64.so.5", [5, 7])] {
        machine.hip_runtime(file, version, &[]);
        let report = machine.doctor(&[("ROCM_PATH", "rocm"), ("LD_PRELOAD", file)]);
        assert_eq!(hip(&report)["runtime_version"], Value::Null);
        let problem = hip(&report)["problems"][0].to_string();
        assert!(problem.contains("too old") && problem.contains("already loaded"));
    }
}

#[test]
fn a_hiprtc_of_another_release_is_refused_or_known_for_what_it_is() {
    let machine = Machine::new();
    machine.rocm("rocm/lib", [6, 3], &[]);
    std::fs::remove_file(machine.path("rocm/lib/libhiprtc.so.6")).unwrap();
    machine.hiprtc("rocm/lib/libhiprtc.so.7.2.4");
    machine.link("rocm/lib/libhiprtc.so", "rocm/lib/libhiprtc.so.7.2.4");
    let report = machine.doctor(&[("ROCM_PATH", "rocm")]);
    assert_ne!(hip(&report)["compiler_version"], "hiprtc 6.3.0");
    let libraries = hip(&report)["libraries"].to_string();
    assert!(libraries.contains("libhiprtc.so.7.2.4 is not part of HIP 6.3.0"));

    machine.hiprtc("system/libhiprtc.so.6.4.3");
    machine.link("system/libhiprtc.so.6", "system/libhiprtc.so.6.4.3");
    let report = machine.doctor(&[("ROCM_PATH", "rocm")]);
    assert_eq!(hip(&report)["compiler_version"], "hiprtc 6.4.3");
}

#[test]
fn what_pip_installs_is_found_by_its_folder_or_in_the_active_environment() {
    let machine = Machine::new();
    let rocm = "venv/lib/python3.12/site-packages/_rocm_sdk_core";
    let nvrtc = "venv/lib/python3.12/site-packages/nvidia/cu13";
    machine.rocm(&format!("{rocm}/lib"), [7, 14], &[]);
    machine.nvrtc(&format!("{nvrtc}/lib"), 13);
    let by_folder = [("ROCM_PATH", rocm), ("CUDA_HOME", nvrtc)];
    assert_eq!(machine.compile("sm_90", &by_folder).unwrap(), ".version 13");
    let report = machine.doctor(&by_folder);
    assert_eq!(hip(&report)["compiler_version"], "hiprtc 7.14.0");

    // What the machine that runs this test has installed comes first.
    let report = machine.doctor(&[("VIRTUAL_ENV", "venv")]);
    assert!(hip(&report)["compiler_version"].is_string());
    assert!(cuda(&report)["libraries"].to_string().contains(nvrtc));
}

#[test]
fn the_compiler_suits_the_card() {
    let machine = Machine::new();
    machine.nvrtc("system", 13);
    machine.nvrtc("system", 12);
    assert_eq!(machine.compile("sm_90", &[]).unwrap(), ".version 13");
    assert_eq!(machine.compile("sm_70", &[]).unwrap(), ".version 12");

    machine.cuda_driver(13_000, &[VOLTA]);
    let report = machine.doctor(&[]);
    assert_eq!(cuda(&report)["compiler_version"], "NVRTC 12.0");
}

#[test]
fn the_compiler_suits_the_driver() {
    let machine = Machine::new();
    machine.nvrtc("system", 13);
    machine.nvrtc("system", 12);
    machine.cuda_driver(12_040, &[HOPPER]);
    assert_eq!(machine.compile("sm_90", &[]).unwrap(), ".version 12");

    machine.cuda_driver(11_080, &[HOPPER]);
    let complaint = machine.compile("sm_90", &[]).unwrap_err();
    assert!(complaint.contains("NVRTC 13.0") && complaint.contains("CUDA 11.8"));
    assert_eq!(cuda(&machine.doctor(&[]))["usable"], false);
    // Code for a card that is not here will meet another driver.
    assert_eq!(machine.compile("sm_70", &[]).unwrap(), ".version 12");
}

#[test]
fn options_from_the_environment_are_part_of_the_cache_key() {
    let machine = Machine::new();
    machine.nvrtc("system", 13);
    let entries_after = |flags: &str, code| {
        let mut command = machine.command(env!("CARGO_BIN_EXE_hipgraph"), &[]);
        command.args(["compile", "--model=tests/fixtures/llama", "--arch=sm_90"]);
        let output = command.env("NVRTC_APPEND_FLAGS", flags).output().unwrap();
        assert_eq!(output.status.code(), Some(code), "{output:?}");
        machine.path("cache").read_dir().unwrap().count()
    };
    let programs = entries_after("", 0);
    assert_eq!(entries_after("--use_fast_math", 0), 2 * programs);
    // No key could cover that file, so `compile` cannot fill the cache.
    assert_eq!(entries_after("--pre-include=a.h", 1), 2 * programs);
}

#[test]
fn the_best_device_is_the_strongest() {
    let machine = Machine::new();
    let too_new = ("too new", "gfx9999", 300, 0);
    for (cards, expected) in [
        (&[INTEGRATED, SMALL][..], "small"),
        (&[INTEGRATED, SMALL, LARGE], "large"),
        (&[LARGE, ("second", "gfx1100", 48, 0)], "large"),
        (&[too_new, SMALL], "small"),
        (&[INTEGRATED], "integrated"),
    ] {
        machine.rocm("rocm/lib", [7, 2], cards);
        assert_eq!(best(&machine), expected, "{cards:?}");
    }
}

#[test]
fn a_card_of_either_vendor_comes_before_an_integrated_gpu() {
    let machine = Machine::new();
    machine.nvrtc("system", 12);
    machine.cuda_driver(13_000, &[VOLTA, HOPPER]);
    machine.rocm("rocm/lib", [7, 2], &[INTEGRATED]);
    assert_eq!(best(&machine), "hopper");
    machine.rocm("rocm/lib", [7, 2], &[INTEGRATED, SMALL]);
    assert_eq!(best(&machine), "small");
}

/// The test runs itself on a stand-in machine, where `EXPECTED_FILE` is set.
#[test]
fn the_libraries_that_pip_installs_apart_from_the_runtime_are_found() {
    if let Some(expected) = env::var_os("EXPECTED_FILE") {
        // SAFETY: a stand-in has no initialisers.
        let found = unsafe { hipgraph::Backend::Hip.find_library(&["librccl.so.1"], "version") };
        return assert_eq!(found, Some(expected.into()));
    }
    let machine = Machine::new();
    for (packages, wheel) in [
        ("all", "_rocm_sdk_libraries"),
        ("one", "_rocm_sdk_libraries_gfx94X_dcgpu"),
    ] {
        let core = format!("{packages}/_rocm_sdk_core");
        let file = format!("{packages}/{wheel}/lib/librccl.so.1");
        machine.hip_runtime(&format!("{core}/lib/libamdhip64.so.7"), [7, 14], &[]);
        machine.library(&file, None, &["-DBLAS", "-DVERSION=1"]);
        let variables = [("ROCM_PATH", &*core), ("EXPECTED_FILE", &file)];
        assert_passes(&mut machine.command(env::current_exe().unwrap(), &variables));
    }
}

/// Runs the current test with `command`, which is this program.
#[track_caller]
fn assert_passes(command: &mut Command) {
    command.args(["--exact", std::thread::current().name().unwrap()]);
    let output = command.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("1 passed"), "{command:?}: {report}");
}

/// The test runs itself on a stand-in machine, where `EXPECTED_BLAS` is set.
#[test]
fn the_examples_take_the_blas_that_is_loaded_or_that_suits_the_runtime() {
    if let Ok(expected) = env::var("EXPECTED_BLAS") {
        assert!(hipgraph::Backend::Hip.probe().runtime_version.is_some());
        let blas = library::Library::open(&["libhipblas.so.3", "libhipblas.so.2"]).unwrap();
        // SAFETY: this is the type of `version` in stand_in.c.
        let version = unsafe { blas.function::<extern "C" fn() -> c_int>("version") };
        return assert_eq!(version.unwrap()().to_string(), expected);
    }
    let machine = Machine::new();
    let blas = |file: &str, version: u32, runtime: &str| {
        let (version, runtime) = (format!("-DVERSION={version}"), machine.path(runtime));
        let runtime = runtime.to_str().unwrap();
        machine.library(
            file,
            None,
            &["-DBLAS", &version, "-Wl,--no-as-needed", runtime],
        );
    };
    let check = |variables: &[(&str, &str)], expected: &str| {
        let mut command = machine.command(env::current_exe().unwrap(), variables);
        assert_passes(command.env("EXPECTED_BLAS", expected));
    };
    let (old, new) = ("rocm/lib/libamdhip64.so.6", "system/libamdhip64.so.7");
    machine.rocm("rocm/lib", [6, 4], &[]);
    machine.rocm("system", [7, 2], &[]);
    blas("system/libhipblas.so.3", 1, new);
    blas("system/libhipblas.so.2", 2, old);
    check(&[("ROCM_PATH", "rocm")], "2");

    blas("host/libhipblas.so.2", 3, new);
    check(&[("LD_PRELOAD", "host/libhipblas.so.2")], "3");

    let core = "site-packages/_rocm_sdk_core";
    machine.rocm(&format!("{core}/lib"), [7, 14], &[]);
    blas(
        "site-packages/_rocm_sdk_libraries/lib/libhipblas.so.3",
        4,
        new,
    );
    check(&[("ROCM_PATH", core)], "4");
}
