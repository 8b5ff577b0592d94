//! The vendors' real libraries, on a machine with no GPU. `.ci/run` installs them and asks for these
//! tests with `--ignored`: `ROCM_PATH` names a HIP runtime, and NVRTC is on `LD_LIBRARY_PATH`.

use std::process::{Command, Output};

use hipgraph::model::{Checkpoint, Config, Decoder, Source};
use hipgraph::{Backend, CodeObject, Compiler, Device, Error, Program};

/// Between them they have every weight type, bias and head norms.
const CHECKPOINTS: [&str; 4] = ["llama3", "mistral", "qwen2", "qwen3"];

/// The sources in `kernels/` that neither a decoder nor a stream compiles.
fn other_programs() -> [Program; 2] {
    let bandwidth = Program::new(include_str!("../kernels/bandwidth.hip"));
    [
        bandwidth.define("THREADS", 256).define("LOADS", 4),
        Program::new(include_str!("../kernels/self_test.hip")),
    ]
}

fn compile(compiler: &Compiler, program: &Program) -> CodeObject {
    let code = compiler.compile(program);
    let code = code.unwrap_or_else(|error| panic!("{error}"));
    assert!(code.bytes().starts_with(b"\x7fELF"), "{}", program.name());
    code
}

fn every_kernel_compiles_for(arch: &str) {
    let compiler = Compiler::new(arch).unwrap();
    let shape = Config::shape("smollm2-135m").unwrap();
    let mut programs = Decoder::programs(Source::Random(&shape), &compiler).unwrap();
    for name in CHECKPOINTS {
        let checkpoint = Checkpoint::open(format!("tests/fixtures/{name}")).unwrap();
        programs.extend(Decoder::programs(&checkpoint, &compiler).unwrap());
    }
    for program in programs.iter().chain(&other_programs()) {
        compile(&compiler, program);
    }
    compiler.compile_builtins().unwrap();
}

fn hipgraph(args: &[&str]) -> (Output, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hipgraph"));
    let output = command.args(args).output().unwrap();
    let notices = String::from_utf8_lossy(&output.stderr).into_owned();
    (output, notices)
}

#[test]
#[ignore = "needs hiprtc"]
fn hiprtc_compiles_every_kernel() {
    for arch in ["gfx90a", "gfx942", "gfx1100", "gfx1201"] {
        every_kernel_compiles_for(arch);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_kernel() {
    every_kernel_compiles_for("sm_90");
}

#[test]
#[ignore = "needs hiprtc"]
fn no_kernel_of_the_benchmark_shapes_spills() {
    let mut spilling = Vec::new();
    for arch in ["gfx942", "gfx1100"] {
        let compiler = Compiler::new(arch).unwrap();
        for name in Config::SHAPES {
            let shape = Config::shape(name).unwrap();
            for program in Decoder::programs(Source::Random(&shape), &compiler).unwrap() {
                let spills = compile(&compiler, &program).spilled_registers().unwrap();
                if spills > 0 {
                    spilling.push(format!("{arch}, {name}, {}: {spills}", program.name()));
                }
            }
        }
    }
    assert!(spilling.is_empty(), "{spilling:#?}");
}

#[test]
#[ignore = "needs hiprtc"]
fn a_kernel_that_spills_is_seen_to() {
    let source = r#"
        extern "C" __global__ void __launch_bounds__(1024) hoard(volatile float* data) {
          float held[400];
          _Pragma("unroll") for (int i = 0; i < 400; i++) held[i] = data[threadIdx.x + i];
          _Pragma("unroll") for (int i = 0; i < 400; i++) data[threadIdx.x + i] = held[399 - i];
        }"#;
    let code = compile(&Compiler::new("gfx942").unwrap(), &source.into());
    assert!(code.spilled_registers().unwrap() > 0);
}

#[test]
#[ignore = "needs hiprtc and NVRTC"]
fn an_unknown_architecture_is_an_error_and_not_a_crash() {
    for arch in ["gfx9999", "gfx", "sm_1"] {
        let refusal = Compiler::new(arch);
        assert!(matches!(refusal, Err(Error::UnknownArch { .. })), "{arch}");
    }
    let (output, notices) = hipgraph(&["compile", "--arch", "gfx9999"]);
    assert_eq!(output.status.code(), Some(1));
    assert!(notices.contains("gfx9999") && notices.contains("gfx942"));
}

#[test]
#[ignore = "needs hiprtc"]
fn compile_fills_the_cache_with_no_gpu() {
    let cache = tempfile::tempdir().unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_hipgraph"))
        .args(["compile", "--arch", "gfx1151", "--json"])
        .args(["--model", "tests/fixtures/llama"])
        .env("HIPGRAPH_CACHE_DIR", cache.path())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    for line in text.lines() {
        let kernel: serde_json::Value = serde_json::from_str(line).unwrap();
        assert_eq!(kernel["arch"], "gfx1151");
        assert!(kernel["kernel"].is_string() && kernel["bytes"].as_u64() > Some(0));
    }
    assert!(text.contains("attention"));
    let entries = std::fs::read_dir(cache.path()).unwrap().count();
    assert_eq!(entries, text.lines().count());
}

/// A version is known only once every function of the library's table has been found.
#[test]
#[ignore = "needs the HIP runtime"]
fn every_symbol_resolves() {
    let probe = Backend::Hip.probe();
    assert!(probe.runtime_version.is_some(), "{probe:?}");
    assert!(probe.compiler_version.is_some(), "{probe:?}");
}

#[test]
#[ignore = "needs the HIP runtime, and no GPU"]
fn rocm_with_no_device_falls_through_unless_it_was_named() {
    assert!(Backend::Hip.probe().runtime_version.is_some());
    assert_eq!(Device::best().unwrap().info().backend, Backend::Cpu);

    let generate = ["generate", "--model", "tests/fixtures/llama", "Hello"];
    let (output, notices) = hipgraph(&generate);
    assert!(output.status.success() && notices.contains("CPU back end"));

    let (output, notices) = hipgraph(&[&generate[..], &["--backend", "hip"]].concat());
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
    assert!(notices.contains("sees no device"), "{notices}");
}
