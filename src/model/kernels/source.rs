//! Puts a kernel's program together from its files, its constants and its twin.

use super::arguments::Parameters;
use super::sizes::Sizes;
use super::structs::{self, UNSCALED, Unit};
use super::work::Routed;
use crate::Program;
use crate::cpu::Call;
use crate::model::quant::DType;
use crate::model::quant::blocks::{CURVE_LEVELS, Scaling};
use crate::model::quant::grids::GRID;
use crate::model::quant::packing::Packing;

/// Pairs each path in `kernels/` with its text.
macro_rules! files {
    ($($folder:literal: $($name:literal),+;)+) => {
        &[$($((
            concat!($folder, "/", $name, ".hip"),
            include_str!(concat!("../../../kernels/", $folder, "/", $name, ".hip")),
        ),)+)+]
    };
}

const FILES: &[(&str, &str)] = files! {
    "attention": "attention", "cache", "flash", "head", "merge", "rotate";
    "common": "codes", "numbers", "packed", "prelude", "random", "reduce";
    "delta": "chunks", "commit", "finish", "heads", "journal", "lines", "recurrent", "scan", "solve", "verify";
    "drafts": "accept", "join", "ngram";
    "experts": "choose", "route", "work";
    "linear": "epilogue", "gemm", "gemv", "matmul", "packed_product";
    "rowwise": "add_norm", "embed", "fold", "gate", "gather", "randomise";
    "sampling": "cap", "sample", "sequence", "top_logprobs";
    "units": "direct", "dot", "halves", "instructions", "pipeline", "tiles";
};

/// Gives `program` the files that `text` includes, and those that they do.
fn with_includes(mut program: Program, text: &str) -> Program {
    for line in text.lines().filter(|it| it.starts_with("#include")) {
        if let Some((path, text)) = FILES.iter().find(|(path, _)| line.contains(path)) {
            program = with_includes(program.header(*path, *text), text);
        }
    }
    program
}

/// A program, and what its launches need.
pub(super) struct KernelSource {
    pub entry: &'static str,
    pub program: Program,
    pub threads: usize,
    pub shared_bytes: usize,
}

/// What a kernel's module supplies for building it.
pub(super) struct Recipe {
    pub entry: &'static str,
    /// Tells it from the other kernels of a model.
    pub name: String,
    /// Its path in `kernels/`.
    pub file: &'static str,
    pub parameters: Parameters,
    /// The constants that are not whole numbers.
    pub macros: Vec<(&'static str, String)>,
    pub threads: usize,
    /// How many blocks should fit on a multiprocessor. Only NVIDIA's compiler is held to it: see
    /// `kernels/common/prelude.hip`.
    pub resident: usize,
    pub input: DType,
    /// How its weights lie, if they are quantised.
    pub packing: Option<Packing>,
    pub defines: Vec<(&'static str, usize)>,
    /// Whether it may start before the kernel ahead has ended.
    pub overlap: bool,
}

impl Recipe {
    /// A kernel with 256 threads, overlap and no constants of its own.
    pub fn new(entry: &'static str, file: &'static str, parameters: Parameters) -> Self {
        Self {
            entry,
            name: entry.into(),
            file,
            parameters,
            macros: Vec::new(),
            threads: 256,
            resident: 1,
            input: DType::F32,
            packing: None,
            defines: Vec::new(),
            overlap: true,
        }
    }

    /// Gives a product what `kernels/experts/work.hip` needs.
    pub fn route(&mut self, routed: Option<Routed>, releases_late: bool) {
        self.defines.extend([
            (
                "AWAITS_ROUTING",
                routed.is_some_and(|it| it.awaits_routing).into(),
            ),
            ("RELEASES_LATE", releases_late.into()),
        ]);
        if let Some(routed) = routed {
            self.name.insert_str(0, "experts-");
            self.defines.extend(routed.defines());
        }
    }

    pub fn build(
        mut self,
        sizes: Sizes,
        twin: impl Fn(&Call) + Send + Sync + 'static,
    ) -> KernelSource {
        if let Some(packing) = self.packing {
            self.define_layouts(packing);
        }
        let name = match self.input {
            DType::F32 => self.name,
            DType::Bf16 => self.name + "-bf16",
            DType::F16 => self.name + "-f16",
        };
        // Some of these hold commas, which a compiler's options cannot carry.
        self.macros.push(("PARAMETERS", self.parameters.declared()));
        let define = |(name, value): &(_, _)| format!("#define {name} {value}\n");
        let text = String::from_iter(self.macros.iter().map(define));
        let text = format!("{text}#include \"{}\"\n", self.file);
        let mut program = with_includes(Program::new(&text).named(name), &text)
            .header("structs.hip", structs::header())
            .define("HIDDEN", sizes.hidden)
            .define("HIDDEN_PITCH", sizes.hidden_pitch)
            .define("VOCAB", sizes.vocab)
            .define("VOCAB_PITCH", sizes.vocab_pitch)
            .define("ROPE_PAIRS", sizes.rope_pairs)
            .define("EPSILON", float(sizes.epsilon))
            .define("WEIGHT_TYPE", sizes.weight_type as u8)
            .define("QUANTIZED", u8::from(self.packing.is_some()))
            .define("INPUT_TYPE", self.input as u8)
            .define("RESIDENT_BLOCKS", self.resident)
            .define("THREADS", self.threads)
            .cpu(self.entry, twin);
        for (name, value) in self.defines {
            program = program.define(name, value);
        }
        KernelSource {
            entry: self.entry,
            program: if self.overlap {
                program.overlap()
            } else {
                program
            },
            threads: self.threads,
            shared_bytes: 0,
        }
    }

    /// See `kernels/common/packed.hip`.
    fn define_layouts(&mut self, packing: Packing) {
        let names = ["FIRST_LAYOUT", "SECOND_LAYOUT", "THIRD_LAYOUT"];
        for (name, layout) in names.into_iter().zip(packing.layouts().cycle()) {
            let (bits, coding) = (layout.bits(), layout.coding() as usize);
            let scaling = layout.scaling().map_or(UNSCALED, |it| it as usize);
            (self.macros).push((name, format!("Layout<{bits}, {coding}, {scaling}>")));
        }
        let has_grid = packing
            .layouts()
            .any(|it| it.scaling() == Some(Scaling::NestedOdd));
        let points = GRID.iter().take(if has_grid { GRID.len() } else { 1 });
        let curve = CURVE_LEVELS
            .as_chunks()
            .0
            .iter()
            .map(|it| u64::from_le_bytes(*it));
        self.macros.extend([
            (
                "GRID_POINTS",
                Vec::from_iter(points.map(u32::to_string)).join(", "),
            ),
            (
                "CURVE_LEVELS",
                Vec::from_iter(curve.map(|it| format!("{it}ull"))).join(", "),
            ),
        ]);
        (self.name).extend(packing.layouts().map(|it| format!("-{}", it.name())));
        let [first, second] = packing.leading.map(|run| run.map_or(0, |it| it.1));
        self.defines.extend([
            ("LAYOUTS", packing.layouts().count()),
            ("FIRST_STRIPS", first),
            ("SECOND_STRIPS", second),
            ("APART", packing.apart.into()),
        ]);
    }
}

/// A constant, as C writes it.
pub(super) fn float(value: f32) -> String {
    format!("{value:e}f")
}

/// How a kernel feeds the matrix units through shared memory. See `kernels/units/pipeline.hip`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Pipeline {
    pub unit: Unit,
    /// Whether it uses Hopper's products of four waves.
    pub wgmma: bool,
    pub stages: usize,
}

impl Pipeline {
    const LINE_BYTES: usize = 128;

    /// Builds a kernel that keeps `lines` lines of `operands` in shared memory.
    pub fn build(
        self,
        mut recipe: Recipe,
        operands: DType,
        lines: usize,
        sizes: Sizes,
        twin: impl Fn(&Call) + Send + Sync + 'static,
    ) -> KernelSource {
        recipe.defines.extend([
            ("UNIT", self.unit as usize),
            ("UNIT_TYPE", operands as usize),
            ("WGMMA", self.wgmma.into()),
            ("STAGES", self.stages),
        ]);
        let mut source = recipe.build(sizes, twin);
        source.shared_bytes = lines * Self::LINE_BYTES;
        if self.wgmma {
            source.program = source.program.option("--gpu-architecture=sm_90a");
        }
        source
    }
}
