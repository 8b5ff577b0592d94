//! Kernels against their Rust twins, on random inputs.
//!
//! The tests run all the cases here. A [`KernelCheck`] has some of them, for a user to run. A
//! [`UnitCheck`] is made in the same way for a kernel that a decoder has planned.

pub(super) mod attending;
pub(super) mod delta;
pub(super) mod drafts;
pub(super) mod experts;
mod linear;
pub(super) mod matrices;
pub(super) mod packed;
mod planned;
pub(super) mod products;
pub(super) mod rig;
pub(super) mod routing;
pub(super) mod rowwise;
pub(super) mod sampling;
pub(super) mod values;

use std::collections::HashSet;
use std::fmt;

pub(crate) use self::planned::UnitCheck;
use self::rig::{Card, Case, verdict};
use super::Spec;
use crate::model::quant::packing::Packing;
use crate::{Device, Program, Result};

const GROUPS: &[fn(&Card, &mut Vec<Case>)] = &[
    rowwise::rotations,
    rowwise::add_norms,
    rowwise::gates,
    rowwise::gathers,
    rowwise::embeddings,
    rowwise::random_weights,
    rowwise::fold_and_cap,
    products::gemv,
    products::plain_batches,
    products::gemm,
    products::matmul,
    packed::one_row,
    packed::batches,
    packed::matmul,
    packed::embeddings,
    routing::routes,
    experts::one_row,
    experts::batches,
    experts::prompts,
    attending::plain,
    attending::flash_prompts,
    attending::flash_decode_rows,
    attending::gated,
    attending::windows_and_sinks,
    delta::decode_steps,
    delta::prompts,
    delta::rounds,
    sampling::cutoff_and_pick,
    sampling::likeliest_tokens,
    drafts::ngrams,
    drafts::acceptance,
    drafts::joins,
    drafts::embeddings,
];

/// A comparison of one of the decoder's kernels, or of a few that work together, with its Rust twin.
///
/// ```
/// # let device = hipgraph::Device::cpu();
/// let info = device.info();
/// let checks = hipgraph::model::KernelCheck::all(&info.arch, info.wave_size);
/// assert_eq!(checks[0].run(&device)?, None);
/// # Ok::<(), hipgraph::Error>(())
/// ```
pub struct KernelCheck {
    /// All of the same programs.
    pub(super) cases: Vec<Case>,
}

impl KernelCheck {
    /// The checks for an architecture, always in the same order. They have every kernel, with and
    /// without matrix units, in every type and with every epilogue, but not in every combination.
    pub fn all(arch: &str, wave_size: u32) -> Vec<Self> {
        let (card, mut cases) = (Card::new(arch, wave_size), Vec::new());
        GROUPS.iter().for_each(|group| group(&card, &mut cases));
        let (mut checks, mut seen) = (Vec::<Self>::new(), HashSet::new());
        for case in cases {
            let is_alike = |it: &Case| (it.sizes, &it.specs) == (case.sizes, &case.specs);
            let before = seen.len();
            seen.extend(case.specs.iter().flat_map(|it| features(*it)));
            // Compiling takes the time, so a program is taken only for what is new in it.
            if let Some(check) = checks.iter_mut().find(|it| is_alike(&it.cases[0])) {
                check.cases.push(case);
            } else if seen.len() > before {
                checks.push(Self { cases: vec![case] });
            }
        }
        checks
    }

    /// The names of its programs. Two checks can have the same.
    pub fn name(&self) -> String {
        self.cases[0].name()
    }

    /// What [`run`](Self::run) compiles.
    pub fn programs(&self) -> Vec<Program> {
        self.cases[0].programs()
    }

    /// Whether its kernels use matrix instructions.
    pub fn uses_matrix_units(&self) -> bool {
        self.cases[0].specs[0].family().is_some()
    }

    /// Runs it on a `device` of its architecture, and returns the first difference from the twin, if
    /// there is one. On the CPU back end the twin is the kernel, so that shows only that it runs.
    ///
    /// # Errors
    /// If a kernel does not compile, or the device fails.
    pub fn run(&self, device: &Device) -> Result<Option<String>> {
        verdict(self.cases.iter().try_for_each(|case| case.run(device)))
    }
}

impl fmt::Debug for KernelCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("KernelCheck").field(&self.name()).finish()
    }
}

/// What in a kernel takes code of its own, each with the kernel's name.
fn features(spec: Spec) -> Vec<String> {
    macro_rules! each {
        ($($feature:expr),*) => { vec![$(format!("{}: {:?}", stringify!($feature), $feature)),*] };
    }
    let layouts = |packing: Option<Packing>| {
        let layouts = packing.iter().flat_map(Packing::layouts);
        let runs = packing.map(|it| (it.layouts().count(), it.apart));
        [layouts.map(|it| it.name()).collect(), each!(runs)].concat()
    };
    let (kernel, features) = match spec {
        Spec::FusedLinear(it) => {
            let routed = it.routed.map(|it| (it.is_down, it.is_sorted));
            let own = each!(it.epilogue.declaration().0, it.input, routed);
            let kernel = if it.packing.is_some() {
                "packed"
            } else {
                "fused"
            };
            (kernel, [own, layouts(it.packing)].concat())
        }
        Spec::TiledLinear(it) => {
            let routed = it
                .routed
                .map(|routed| (routed.is_down, it.packing.is_some()));
            let own = each!(it.gate, it.input, it.tile_rows, it.tile_outputs, routed);
            ("tiled", [own, layouts(it.packing)].concat())
        }
        Spec::Attention(it) => {
            let (scores, is_prompt) = (it.scores, it.tokens > 1);
            let own = each!(
                (is_prompt, scores.heads.pitch.div_ceil(128)),
                it.input,
                it.merges,
                it.sharing_rows > 0,
                it.rotation.is_some(),
                scores.heads.is_gated,
                (scores.window.is_some(), scores.has_sinks)
            );
            ("attention", own)
        }
        Spec::Delta(it) => ("delta", each!(it.stage)),
        Spec::Embed(it) => ("embed", [each!(it.input), layouts(it.packing)].concat()),
        _ => ("", each!(spec)),
    };
    let named = |feature| format!("{kernel} {:?} {feature}", spec.family());
    features.iter().map(named).collect()
}
