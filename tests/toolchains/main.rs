//! The vendors' real libraries, on a machine with no GPU. `.ci/run` installs them and asks for these
//! tests with `--ignored`: `ROCM_PATH` names a HIP runtime, and `CUDA_HOME` an NVRTC.
//!
//! hiprtc takes most of a second for any program, so no architecture gets every program. The
//! benchmark shapes, which have every tiling, go to gfx942 and gfx1100. The checkpoints, which have
//! every option, go to gfx90a and gfx1201, of the same two wave sizes. NVRTC gets some of both.
//! `machine_code.rs` says what a faultless kernel is, and checks the newer cards.

mod disassembly;
#[path = "../common/gguf_edit.rs"]
mod edit;
mod hollow;
mod machine_code;
mod quantized;
mod unwritable;

use std::collections::BTreeMap;
use std::process::{Command, Output};
use std::{env, thread};

use hipgraph::model::{Checkpoint, Config, Decoder, Source};
use hipgraph::{Backend, CodeObject, Compiler, Device, Error, Program};

/// Between them they have every weight type, bias, head norms, sinks, experts and delta-nets.
const CHECKPOINTS: [&str; 7] = [
    "llama3",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma3_text",
    "gpt_oss",
    "qwen3_5_moe_text",
];

/// Runs `test` in a process of its own. A process compiles one program at a time, so only this lets
/// tests use several cores.
fn in_own_process(test: impl FnOnce()) {
    const IS_CHILD: &str = "HIPGRAPH_TEST_CHILD";
    if env::var_os(IS_CHILD).is_some() {
        return test();
    }
    let output = Command::new(env::current_exe().unwrap())
        .args(["--ignored", "--exact", thread::current().name().unwrap()])
        .env(IS_CHILD, "1")
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("1 passed"), "{}\n{report}", output.status);
}

fn uncached(arch: &str) -> Compiler {
    Compiler::new(arch).unwrap().with_cache(None)
}

fn compile(compiler: &Compiler, program: &Program) -> CodeObject {
    let code = compiler.compile(program);
    let code = code.unwrap_or_else(|error| panic!("{error}"));
    assert!(code.bytes().starts_with(b"\x7fELF"), "{}", program.name());
    code
}

fn shape_programs(name: &str, compiler: &Compiler) -> Vec<Program> {
    Decoder::programs(Source::Random(&Config::shape(name).unwrap()), compiler).unwrap()
}

/// Of programs whose names differ only in their sizes, the last, which is for the largest step.
fn one_of_each_kind(programs: Vec<Program>) -> impl Iterator<Item = Program> {
    let with_kind = |it: Program| (it.name().replace(char::is_numeric, ""), it);
    BTreeMap::from_iter(programs.into_iter().map(with_kind)).into_values()
}

/// Compiles the sources in `kernels/` that are no part of a decoder.
fn compile_others(compiler: &Compiler) {
    let bandwidth = Program::new(include_str!("../../kernels/engine/bandwidth.hip"));
    compile(
        compiler,
        &bandwidth.define("THREADS", 256).define("LOADS", 4),
    );
    compile(
        compiler,
        &include_str!("../../kernels/engine/self_test.hip").into(),
    );
    compiler.compile_builtins().unwrap();
}

/// Compiles each kind of kernel of each checkpoint and of three split ones, and the programs of the
/// smallest benchmark shape whose names start with `shape_prefix`.
fn every_kernel_compiles(arch: &str, shape_prefix: &str) {
    let compiler = uncached(arch);
    let mut programs = shape_programs("smollm2-135m", &compiler);
    programs.retain(|program| program.name().starts_with(shape_prefix));
    assert!(!programs.is_empty());
    for name in CHECKPOINTS {
        let checkpoint = Checkpoint::open(format!("tests/fixtures/{name}")).unwrap();
        let all = Decoder::programs(&checkpoint, &compiler).unwrap();
        programs.extend(one_of_each_kind(all));
    }
    for name in ["llama3", "gguf/mixed", "gemma4"] {
        let checkpoint = Checkpoint::open(format!("tests/fixtures/{name}")).unwrap();
        let all = Decoder::split_programs(&checkpoint, &compiler, 2).unwrap();
        programs.extend(one_of_each_kind(all));
    }
    for program in &programs {
        compile(&compiler, program);
    }
    compile_others(&compiler);
}

fn the_benchmark_shapes_are_faultless(arch: &str) {
    let compiler = uncached(arch);
    // The code of these is the same for every shape. A product of 8 rows is one of 16, with less to store.
    let repeats = |name: &str| {
        ["matmul-plain", "ngram", "accept", "randomise"]
            .iter()
            .any(|it| name.starts_with(it))
            || (name.starts_with("gemm") && name.contains("-8x"))
    };
    let mut programs = Vec::new();
    for shape in Config::SHAPES {
        let all = shape_programs(shape, &compiler).into_iter();
        programs.extend(all.filter(|it| shape == "llama-3.1-8b" || !repeats(it.name())));
    }
    machine_code::assert_faultless(&compiler, programs);
    compile_others(&compiler);
}

fn hipgraph(args: &[&str]) -> (Output, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hipgraph"));
    let output = command.args(args).output().unwrap();
    let notices = String::from_utf8_lossy(&output.stderr).into_owned();
    (output, notices)
}

#[test]
#[ignore = "needs hiprtc"]
fn benchmark_kernels_are_faultless_on_gfx942() {
    in_own_process(|| the_benchmark_shapes_are_faultless("gfx942"));
}

#[test]
#[ignore = "needs hiprtc"]
fn benchmark_kernels_are_faultless_on_gfx1100() {
    in_own_process(|| the_benchmark_shapes_are_faultless("gfx1100"));
}

#[test]
#[ignore = "needs hiprtc"]
fn every_kernel_compiles_for_gfx90a() {
    in_own_process(|| every_kernel_compiles("gfx90a", "randomise"));
}

/// Its matrix unit is its own, so it gets the products for every number of rows.
#[test]
#[ignore = "needs hiprtc"]
fn every_kernel_compiles_for_gfx1201() {
    in_own_process(|| every_kernel_compiles("gfx1201", "gemm"));
}

#[test]
#[ignore = "needs NVRTC"]
fn every_kernel_compiles_for_sm_90() {
    in_own_process(|| every_kernel_compiles("sm_90", ""));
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
#[ignore = "needs hiprtc and NVRTC"]
fn an_edited_header_is_compiled_again() {
    let folder = tempfile::tempdir().unwrap();
    let (cache, header) = (folder.path().join("cache"), folder.path().join("value.h"));
    let store = r#"extern "C" __global__ void store(unsigned* to) { *to = VALUE; }"#;
    let including = |name: &str| Program::new(format!("#include \"{name}\"\n{store}"));
    for (arch, include_first) in [("gfx942", "-include"), ("sm_90", "--pre-include=")] {
        let compiler = Compiler::new(arch).unwrap().with_cache(Some(cache.clone()));
        for program in [
            including("value.h").option(format!("-I{}", folder.path().display())),
            including(header.to_str().unwrap()),
            Program::new(store).option(format!("{include_first}{}", header.display())),
        ] {
            let [before, after] = [0x1234_5678u32, 0x2345_6789].map(|value| {
                std::fs::write(&header, format!("#define VALUE {value}\n")).unwrap();
                let code = compile(&compiler, &program);
                code.bytes().windows(4).any(|it| it == value.to_le_bytes())
            });
            assert!(before && after, "{arch}: {before}, {after}");
        }
    }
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
