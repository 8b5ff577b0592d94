//! The kernels that read quantised matrices. Every layout, tiling and shape makes about 1,500 programs
//! for one architecture, so a test takes a sample. `HIPGRAPH_TEST_EVERY_KERNEL=1` takes them all.

use std::env;

use hipgraph::model::{Checkpoint, Config, Decoder};
use hipgraph::{Compiler, Program};

use crate::hollow::{
    self, F16, IQ3_S, IQ3_XXS, IQ4_NL, IQ4_XS, Q2_K, Q3_K, Q4_0, Q4_1, Q4_K, Q5_0, Q5_1, Q5_K,
    Q6_K, Q8_0, Type,
};
use crate::machine_code::{FETCHING_AHEAD, assert_faultless, known};
use crate::{compile, in_own_process, uncached};

/// Each type alone, the mixes of Q4_K_M and Q5_K_M, and every matrix of a layer in another type.
const LAYERS: [[Type; 7]; 20] = [
    [Q4_0; 7],
    [Q4_1; 7],
    [Q5_0; 7],
    [Q5_1; 7],
    [Q8_0; 7],
    [Q4_K; 7],
    [Q5_K; 7],
    [Q6_K; 7],
    [F16; 7],
    [Q2_K; 7],
    [Q3_K; 7],
    [IQ4_NL; 7],
    [IQ4_XS; 7],
    [IQ3_S; 7],
    [IQ3_XXS; 7],
    [Q4_K, Q4_K, Q6_K, Q4_K, Q4_K, Q4_K, Q6_K],
    [Q5_K, Q5_K, Q6_K, Q5_K, Q5_K, Q5_K, Q6_K],
    [Q4_0, Q5_1, Q8_0, F16, Q4_K, Q6_K, Q5_0],
    [IQ3_XXS, IQ3_S, Q4_K, IQ3_S, IQ3_XXS, IQ3_S, IQ4_XS],
    [IQ4_XS, Q3_K, Q5_K, Q2_K, Q2_K, IQ4_XS, Q3_K],
];
const LAYOUT_NAMES: [&str; 16] = [
    "-iq3_s", "-iq3_xxs", "-iq4_xs", "-iq4_nl", "-q2_k", "-q3_k", "-fp8", "-q4_0", "-q4_1",
    "-q5_0", "-q5_1", "-q8_0", "-q4_k", "-q5_k", "-q6_k", "-half",
];

/// The tiled products of these layouts hold the most registers, so every spill check takes them.
const CROWDED: [&str; 3] = ["-half", "-q4_0-q5_1-q8_0", "-q5_k-q6_k"];

fn programs(compiler: &Compiler) -> Vec<Program> {
    let mut programs = Vec::new();
    for (shape, experts, head) in [
        ("llama-3.1-8b", None, Q6_K),
        ("llama-3.2-1b", None, Q8_0),
        ("qwen3-30b-a3b", Some(128), Q6_K),
    ] {
        let mut sizes = Config::shape(shape).unwrap();
        sizes.intermediate_size = experts.map_or(sizes.intermediate_size, |_| 768);
        let file = hollow::model(&sizes, experts, head, &LAYERS);
        let checkpoint = Checkpoint::open(file.path()).unwrap();
        programs.extend(Decoder::programs(&checkpoint, compiler).unwrap());
    }
    let folder = hollow::fp8_model();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    programs.extend(Decoder::programs(&checkpoint, compiler).unwrap());
    programs
}

/// About `count` programs for each layout, spread evenly over its kernels and the shapes.
fn sample(mut programs: Vec<Program>, count: usize) -> Vec<Program> {
    let takes_all = env::var_os("HIPGRAPH_TEST_EVERY_KERNEL").is_some();
    let mut chosen = Vec::new();
    for (turn, layout) in LAYOUT_NAMES.into_iter().enumerate() {
        let own = Vec::from_iter(programs.extract_if(.., |it| it.name().contains(layout)));
        assert!(own.len() >= count, "{layout}");
        let stride = if takes_all { 1 } else { own.len() / count };
        // Each layout starts at another point, so that they meet different tilings.
        let first = turn * stride / LAYOUT_NAMES.len();
        chosen.extend(own.into_iter().skip(first).step_by(stride));
    }
    chosen
}

/// Takes about `count` programs of each layout, and those that every check takes.
fn are_faultless(compiler: &Compiler, count: usize) {
    let (mut chosen, others): (Vec<_>, _) = programs(compiler).into_iter().partition(|it| {
        let name = it.name();
        (name.contains("matmul-plain") && CROWDED.iter().any(|mix| name.contains(mix)))
            || name.contains(FETCHING_AHEAD)
    });
    assert!(!chosen.is_empty());
    chosen.extend(sample(others, count));
    assert_faultless(compiler, chosen);
}

fn all_compile(arch: &str) {
    let compiler = uncached(arch);
    for program in sample(programs(&compiler), 1) {
        compile(&compiler, &program);
    }
}

#[test]
#[ignore = "needs hiprtc"]
fn quantised_kernels_are_faultless_on_gfx942() {
    in_own_process(|| are_faultless(&uncached("gfx942"), 4));
}

#[test]
#[ignore = "needs hiprtc"]
fn quantised_kernels_are_faultless_on_gfx1100() {
    in_own_process(|| are_faultless(&uncached("gfx1100"), 4));
}

#[test]
#[ignore = "needs hiprtc"]
fn quantised_kernels_are_faultless_on_gfx1201() {
    in_own_process(|| are_faultless(&uncached("gfx1201"), 4));
}

#[test]
#[ignore = "needs hiprtc"]
fn quantised_kernels_are_faultless_on_newer_cards() {
    in_own_process(|| {
        for compiler in known(&["gfx950", "gfx1151"]) {
            assert_faultless(&compiler, sample(programs(&compiler), 1));
        }
    });
}

#[test]
#[ignore = "needs hiprtc and NVRTC"]
fn quantised_kernels_compile_for_other_cards() {
    let cards = ["gfx90a", "gfx1030", "sm_90"];
    in_own_process(|| cards.into_iter().for_each(all_compile));
}
