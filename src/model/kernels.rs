//! The decoder's kernels. Each module pairs a source in `kernels/` with its Rust twin, which is the
//! CPU back end's kernel and the reference that the GPU's is tested against.
#![allow(unsafe_code)]

mod attention;
mod embed;
mod epilogue;
mod head_norm;
mod layout;
mod number;
mod product;
mod random;
mod rotary;
mod sample;
mod tuning;

use std::collections::HashMap;

pub(super) use self::attention::Attention;
pub(super) use self::embed::Embed;
pub(super) use self::epilogue::Epilogue;
pub(super) use self::layout::{Choice, Row, RowRequest, Sequence, Sizes};
pub(super) use self::product::Product;
pub(super) use self::sample::pick_blocks;
pub(super) use self::tuning::Target;
use super::checkpoint::DType;
use crate::{Arg, Device, Dim3, Kernel, Program, Result, Stream};

/// A kernel, with everything that is fixed when it is compiled but the model's [`Sizes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Spec {
    Embed(Embed),
    Product(Product),
    HeadNorm,
    Attention(Attention),
    Cutoff,
    Pick,
    Randomise,
}

/// What a kernel's module supplies for building it.
struct KernelSource {
    entry: &'static str,
    /// Joined in order, after the prelude.
    files: &'static [&'static str],
    threads: usize,
    input: DType,
    defines: Vec<(&'static str, usize)>,
    overlap: bool,
    twin: Box<dyn Fn(&crate::cpu::Call) + Send + Sync>,
}

impl Spec {
    fn source(self, sizes: Sizes) -> KernelSource {
        match self {
            Self::Embed(embed) => embed.source(sizes),
            Self::Product(product) => product.source(sizes),
            Self::HeadNorm => head_norm::source(sizes),
            Self::Attention(attention) => attention.source(sizes),
            Self::Cutoff => sample::cutoff_source(sizes),
            Self::Pick => sample::pick_source(sizes),
            Self::Randomise => random::source(sizes),
        }
    }

    pub fn program(self, sizes: Sizes) -> Program {
        let source = self.source(sizes);
        let name = match self {
            Self::Product(product) => product.name(),
            Self::Embed(embed) => format!("embed-{}", embed.parts),
            Self::Attention(attention) => {
                format!("attention-{}h-{}k", attention.heads, attention.keys)
            }
            _ => source.entry.into(),
        };
        let name = if source.input == DType::F32 {
            name
        } else {
            name + "-bf16"
        };
        let resident = match self {
            Self::Product(product) => product.tiling.resident,
            Self::Attention(attention) => attention.resident,
            _ => 1,
        };
        let text = [include_str!("../../kernels/prelude.hip")]
            .iter()
            .chain(source.files);
        let program = Program::new(text.copied().collect::<String>())
            .named(name)
            .define("RESIDENT_BLOCKS", resident)
            .define("THREADS", source.threads)
            .define("INPUT_TYPE", source.input as u8)
            .cpu(source.entry, source.twin);
        let defines = source.defines.into_iter();
        let program = defines.fold(sizes.define(program), |program, (name, value)| {
            program.define(name, value)
        });
        if source.overlap {
            program.overlap()
        } else {
            program
        }
    }
}

/// A loaded kernel and its block size.
#[derive(Clone)]
pub(super) struct Loaded {
    kernel: Kernel,
    threads: u32,
}

impl Loaded {
    /// # Safety
    /// The grid and the arguments are those that the kernel's source asks for.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        grid: [usize; 3],
        args: &[&dyn Arg],
    ) -> Result<()> {
        let [x, y, z] = grid.map(|blocks| blocks as u32);
        // SAFETY: the caller vouches for the launch.
        unsafe { stream.launch(&self.kernel, (Dim3 { x, y, z }, self.threads), args) }
    }
}

/// The kernels of one model on one device, compiled as they are first needed.
pub(super) struct Kernels {
    device: Device,
    sizes: Sizes,
    loaded: HashMap<Spec, Loaded>,
}

impl Kernels {
    pub fn new(device: &Device, sizes: Sizes) -> Self {
        Self {
            device: device.clone(),
            sizes,
            loaded: HashMap::new(),
        }
    }

    pub fn get(&mut self, spec: Spec) -> Result<Loaded> {
        if let Some(loaded) = self.loaded.get(&spec) {
            return Ok(loaded.clone());
        }
        let source = spec.source(self.sizes);
        let loaded = Loaded {
            kernel: self
                .device
                .compile(spec.program(self.sizes))?
                .kernel(source.entry)?,
            threads: source.threads as u32,
        };
        self.loaded.insert(spec, loaded.clone());
        Ok(loaded)
    }
}

#[cfg(test)]
mod tests;
