//! Puts a kernel's program together from its files, its constants and its twin.

use super::arguments::Parameters;
use super::{Sizes, Unit};
use crate::Program;
use crate::cpu::Call;
use crate::model::checkpoint::DType;

/// The text of a file in `kernels/`.
macro_rules! hip {
    ($name:literal) => {
        include_str!(concat!("../../../kernels/", $name, ".hip"))
    };
}
pub(super) use hip;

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
    /// Joined in order, after the prelude.
    pub files: Vec<&'static str>,
    pub parameters: Parameters,
    /// Those that hold commas, which a compiler's options cannot carry.
    pub macros: Vec<(&'static str, String)>,
    pub threads: usize,
    /// How many blocks should fit on a multiprocessor.
    pub resident: usize,
    pub input: DType,
    pub defines: Vec<(&'static str, usize)>,
    /// Whether it may start before the kernel ahead has ended.
    pub overlap: bool,
}

impl Recipe {
    /// One file, with 256 threads, overlap and no constants of its own.
    pub fn new(entry: &'static str, file: &'static str, parameters: Parameters) -> Self {
        Self {
            entry,
            name: entry.into(),
            files: vec![file],
            parameters,
            macros: Vec::new(),
            threads: 256,
            resident: 1,
            input: DType::F32,
            defines: Vec::new(),
            overlap: true,
        }
    }

    pub fn build(self, sizes: Sizes, twin: impl Fn(&Call) + Send + Sync + 'static) -> KernelSource {
        let name = match self.input {
            DType::F32 => self.name,
            DType::Bf16 => self.name + "-bf16",
            DType::F16 => self.name + "-f16",
        };
        let macros = [("PARAMETERS", self.parameters.declared())].into_iter();
        let mut text: String = (macros.chain(self.macros))
            .map(|(name, value)| format!("#define {name} {value}\n"))
            .collect();
        text.extend([hip!("prelude")].into_iter().chain(self.files));
        let mut program = sizes
            .define(Program::new(text).named(name))
            .define("RESIDENT_BLOCKS", self.resident)
            .define("THREADS", self.threads)
            .define("INPUT_TYPE", self.input as u8)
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
}

/// How a kernel feeds the matrix units through shared memory. See `kernels/units/pipeline.hip`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
        let shared = [
            hip!("units/instructions"),
            hip!("units/pipeline"),
            hip!("units/tiles"),
        ];
        recipe.files.splice(..0, shared);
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
