//! What makes a kernel slow on AMD's cards, and shows in its machine code.
//!
//! What a kernel owes follows from its name, and not from what the plan chose for it. So a plan that
//! stops choosing matrix units fails too.

use hipgraph::model::Config;
use hipgraph::{CodeObject, Compiler, Error, Program};

use crate::disassembly::{Instruction, disassemble, loops};
use crate::{compile, in_own_process, one_of_each_kind, shape_programs, uncached};

/// The quantised products whose loads in flight are checked: Llama's widest rows, in Q4_K.
pub const FETCHING_AHEAD: &str = "x4096x14336-q4_k-f16";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    /// A spill, or an array that the compiler left in scratch memory, which is as slow.
    Scratch,
    FlatAccess,
    NoMatrixInstruction,
    /// Flash attention reads shared memory an element at a time.
    NarrowSharedRead,
    /// Plain attention loads a page's number, waits, and only then loads its keys.
    LatePage,
    /// A quantised product waits for all its loads, so that none is in flight while it multiplies.
    DrainedLoads,
    /// A tiled product has too many registers for the two blocks that its grid counts on.
    TooFewBlocks,
}

/// A number from the kernel's metadata.
fn metadata(code: &CodeObject, key: &str) -> u64 {
    let mut keys = code.bytes().windows(key.len());
    let at = keys.position(|it| it == key.as_bytes()).unwrap() + key.len();
    let value = rmpv::decode::read_value(&mut &code.bytes()[at..]).unwrap();
    value.as_u64().unwrap()
}

/// The rows of a fused product, whose name is like `gemm-gate-8x28672x4096-bf16`.
fn fused_rows(name: &str) -> Option<usize> {
    let shape = name.split('-').find(|it| it.matches('x').count() == 2)?;
    shape.split('x').next()?.parse().ok()
}

fn needs_matrix_units(name: &str) -> bool {
    let kinds = ["matmul-", "flash-", "delta-solve", "delta-scan"];
    kinds.iter().any(|it| name.contains(it)) || fused_rows(name).is_some_and(|rows| rows > 1)
}

fn has(code: &[Instruction], starts: &[&str]) -> bool {
    let matches = |it: &Instruction| starts.iter().any(|start| it.text.starts_with(start));
    code.iter().any(matches)
}

/// A letter for each load of a page's number, wait for a load, load of keys, and exponential.
fn attention_outline(code: &[Instruction]) -> String {
    let letter = |it: &Instruction| match it.text.split(' ').next()? {
        "global_load_dword" | "global_load_b32" => Some('p'),
        "global_load_dwordx4" | "global_load_b128" => Some('k'),
        name if name.starts_with("v_exp_f32") => Some('e'),
        _ => (it.text.contains("vmcnt") || it.text.starts_with("s_wait_loadcnt")).then_some('w'),
    };
    let mut letters = Vec::from_iter(code.iter().filter_map(letter));
    letters.dedup();
    String::from_iter(letters)
}

fn drains_its_loads(code: &[Instruction]) -> bool {
    let drains = |it: &Instruction| it.text.contains("vmcnt(0)") || it.text == "s_wait_loadcnt 0x0";
    let mut loading = loops(code).filter(|it| has(it, &["global_load"]));
    loading.any(|it| it.iter().any(drains))
}

fn faults(compiler: &Compiler, program: &Program) -> Vec<Fault> {
    let (name, is_cdna) = (program.name(), compiler.wave_size() == 64);
    let object = compile(compiler, program);
    let code = disassemble(compiler.arch(), &object);
    let scratch =
        object.spilled_registers().unwrap() + metadata(&object, ".private_segment_fixed_size");
    // RDNA has enough waves to take several rows in turns.
    let fetches_ahead = name.contains(FETCHING_AHEAD)
        && fused_rows(name).is_some_and(|rows| rows == 1 || (is_cdna && rows <= 16));
    // Two blocks are four waves on a SIMD of CDNA, which has 512 registers, and eight on RDNA, with 1,536.
    let most_registers = if is_cdna { 512 / 4 } else { 1536 / 8 };
    let checks = [
        (Fault::Scratch, scratch > 0),
        (
            Fault::FlatAccess,
            // hiprtc 6.3 cannot tell where the sampler's optional arrays are.
            !["pick", "cutoff"].contains(&name) && has(&code, &["flat_"]),
        ),
        (
            Fault::NoMatrixInstruction,
            needs_matrix_units(name) && !has(&code, &["v_mfma", "v_wmma"]),
        ),
        (
            Fault::NarrowSharedRead,
            name.starts_with("flash") && has(&code, &["ds_read_u16", "ds_load_u16"]),
        ),
        (
            Fault::LatePage,
            // The first page cannot be early.
            name.starts_with("attention") && attention_outline(&code).matches("pwk").count() > 1,
        ),
        (
            Fault::DrainedLoads,
            fetches_ahead && drains_its_loads(&code),
        ),
        (
            Fault::TooFewBlocks,
            name.starts_with("matmul")
                && name.ends_with("bf16")
                && metadata(&object, ".vgpr_count") > most_registers,
        ),
    ];
    Vec::from_iter(checks.into_iter().filter(|it| it.1).map(|it| it.0))
}

#[track_caller]
pub fn assert_faultless(compiler: &Compiler, programs: impl IntoIterator<Item = Program>) {
    let mut report = String::new();
    for program in programs {
        let found = faults(compiler, &program);
        if !found.is_empty() {
            report += &format!("{found:?} in {program:?}\n");
        }
    }
    assert!(report.is_empty(), "on {}:\n{report}", compiler.arch());
}

/// It takes several tokens, as `flash-4h-32t-bf16` does.
fn is_flash_for_prompts(program: &Program) -> bool {
    program.name().starts_with("flash") && !program.name().contains("-1t")
}

/// A compiler for each of `archs`. gfx950 is left out before ROCm 7, which does not know it.
pub fn known(archs: &[&str]) -> Vec<Compiler> {
    let compiler = |arch: &&str| match Compiler::new(arch) {
        Err(Error::UnknownArch { .. }) if *arch == "gfx950" => None,
        other => Some(other.unwrap().with_cache(None)),
    };
    archs.iter().filter_map(compiler).collect()
}

#[test]
#[ignore = "needs hiprtc"]
fn prompts_are_planned_for_matrix_units() {
    for compiler in known(&["gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201"]) {
        for shape in Config::SHAPES {
            let programs = shape_programs(shape, &compiler);
            assert!(
                programs.iter().any(is_flash_for_prompts),
                "{shape}, {compiler:?}"
            );
            let has = |kind| programs.iter().any(|it| it.name().starts_with(kind));
            assert_eq!(
                has("delta-scan"),
                has("delta-step"),
                "{shape}, {compiler:?}"
            );
        }
    }
}

/// gfx942 and gfx1100 get every kernel of every shape, in `main.rs`.
#[test]
#[ignore = "needs hiprtc"]
fn each_kind_of_product_and_attention_is_faultless_on_newer_cards() {
    in_own_process(|| {
        for compiler in known(&["gfx950", "gfx1151", "gfx1201"]) {
            let shapes = ["qwen3.6-35b-a3b", "llama-3.1-8b"];
            let mut programs = shapes.map(|it| shape_programs(it, &compiler)).concat();
            programs.retain(|it| {
                needs_matrix_units(it.name()) || it.name().starts_with("attention-4h")
            });
            assert_faultless(&compiler, one_of_each_kind(programs));
            // These have the widest heads, which leave the fewest registers.
            for shape in ["qwen3.8-27b", "gemma4-26b-a4b"] {
                let programs = shape_programs(shape, &compiler).into_iter();
                assert_faultless(&compiler, programs.filter(is_flash_for_prompts));
            }
        }
    });
}

/// gfx1030 has gfx1100's waves and no matrix units.
#[test]
#[ignore = "needs hiprtc"]
fn a_plan_without_matrix_units_is_seen() {
    let plain = shape_programs("smollm2-135m", &uncached("gfx1030"));
    assert!(!plain.iter().any(is_flash_for_prompts));
    let named = |start| plain.iter().find(|it| it.name().starts_with(start));
    let attention = named("attention").unwrap().clone().named("flash-3h-42t");
    let products = ["matmul", "gemv-gate-8x"].map(|it| named(it).unwrap());
    for program in products.into_iter().chain([&attention]) {
        let found = faults(&uncached("gfx1100"), program);
        assert_eq!(found, [Fault::NoMatrixInstruction], "{}", program.name());
    }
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
    let found = faults(&uncached("gfx942"), &source.into());
    assert_eq!(found, [Fault::Scratch, Fault::FlatAccess]);
}
