//! The kernels that a decoder needs: listed while its steps are planned, and compiled together.

use std::sync::mpsc;

use rayon::prelude::*;

use super::add_norm::AddNorm;
use super::attention::Attention;
use super::choose::Router;
use super::delta::Delta;
use super::embed::Embed;
use super::fused_linear::{FusedLinear, Method};
use super::gate::Gate;
use super::gather::Gather;
use super::rotate::Rotation;
use super::source::KernelSource;
use super::tiled_linear::TiledLinear;
use super::{Family, Sizes, accept, cap, fold, join, ngram, random, route, sample, top_logprobs};
use crate::model::quant::DType;
use crate::{Arg, Backend, Device, Dim3, Kernel, Launch, Program, Result, Stream};

/// A kernel, with everything that is fixed when it is compiled but the model's [`Sizes`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Spec {
    Embed(Embed),
    FusedLinear(FusedLinear),
    TiledLinear(TiledLinear),
    Rotate(Rotation),
    Attention(Attention),
    Delta(Delta),
    AddNorm(AddNorm),
    Gate(Gate),
    Gather(Gather),
    Route(Router),
    Fold,
    /// With the cap on the logits.
    Cap(f32),
    Cutoff,
    Pick,
    TopLogprobs,
    Ngram,
    /// With the type of its output.
    Join(DType),
    Accept,
    Randomise,
}

impl Spec {
    pub fn program(self, sizes: Sizes) -> Program {
        self.source(sizes).program
    }

    /// `None` if it uses no matrix instruction.
    pub(super) fn family(self) -> Option<Family> {
        match self {
            Self::FusedLinear(it) => match it.tiling.method {
                Method::Gemv { .. } => None,
                Method::Gemm { .. } => Some(Family::Products),
                Method::Packed { unit, .. } => unit.map(|_| Family::Products),
            },
            Self::TiledLinear(it) => it.pipeline.map(|_| Family::Products),
            Self::Attention(it) => it.pipeline.map(|_| Family::Attention),
            Self::Delta(it) => it.is_chunked().then_some(Family::Delta),
            _ => None,
        }
    }

    fn source(self, sizes: Sizes) -> KernelSource {
        match self {
            Self::Embed(it) => it.source(sizes),
            Self::FusedLinear(it) => it.source(sizes),
            Self::TiledLinear(it) => it.source(sizes),
            Self::Rotate(it) => it.source(sizes),
            Self::Attention(it) => it.source(sizes),
            Self::Delta(it) => it.source(sizes),
            Self::AddNorm(it) => it.source(sizes),
            Self::Gate(it) => it.source(sizes),
            Self::Gather(it) => it.source(sizes),
            Self::Route(it) => route::source(it, sizes),
            Self::Fold => fold::source(sizes),
            Self::Cap(it) => cap::source(it, sizes),
            Self::Cutoff => sample::cutoff_source(sizes),
            Self::Pick => sample::pick_source(sizes),
            Self::TopLogprobs => top_logprobs::source(sizes),
            Self::Ngram => ngram::source(sizes),
            Self::Join(it) => join::source(it, sizes),
            Self::Accept => accept::source(sizes),
            Self::Randomise => random::source(sizes),
        }
    }
}

/// A kernel of a [`Catalog`], and its grid.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Planned {
    index: usize,
    pub grid: [usize; 3],
}

pub(crate) struct Catalog {
    pub sizes: Sizes,
    pub(super) specs: Vec<Spec>,
}

impl Catalog {
    pub fn new(sizes: Sizes) -> Self {
        let specs = Vec::new();
        Self { sizes, specs }
    }

    /// Lists `spec`, unless it is there already.
    pub fn plan(&mut self, spec: Spec, grid: [usize; 3]) -> Planned {
        let known = self.specs.iter().position(|it| *it == spec);
        let index = known.unwrap_or_else(|| {
            self.specs.push(spec);
            self.specs.len() - 1
        });
        Planned { index, grid }
    }

    pub fn spec(&self, planned: Planned) -> Spec {
        self.specs[planned.index]
    }

    pub fn len(&self) -> usize {
        self.specs.len()
    }

    pub fn programs(&self) -> Vec<Program> {
        let program = |spec: &Spec| spec.program(self.sizes);
        self.specs.iter().map(program).collect()
    }

    /// Compiles and loads every kernel, side by side. Sends a message as each is done.
    pub fn load(&self, device: &Device, done: mpsc::Sender<()>) -> Result<Kernels> {
        let is_twin = device.info().backend == Backend::Cpu;
        let load = |spec: &Spec| {
            let source = spec.source(self.sizes);
            let kernel = device.compile(source.program)?.kernel(source.entry)?;
            // The caller need not be listening.
            let _ = done.send(());
            Ok(Loaded {
                spec: *spec,
                kernel,
                threads: source.threads as u32,
                shared_bytes: if is_twin {
                    0
                } else {
                    source.shared_bytes as u32
                },
            })
        };
        let each = self.specs.par_iter().with_max_len(1).map(load);
        each.collect::<Result<_>>().map(Kernels)
    }
}

struct Loaded {
    spec: Spec,
    kernel: Kernel,
    threads: u32,
    shared_bytes: u32,
}

/// A catalog's kernels, on a device.
pub(crate) struct Kernels(Vec<Loaded>);

impl Kernels {
    /// Compiles one kernel by itself.
    pub fn single(
        device: &Device,
        sizes: Sizes,
        spec: Spec,
        grid: [usize; 3],
    ) -> Result<(Self, Planned)> {
        let mut catalog = Catalog::new(sizes);
        let planned = catalog.plan(spec, grid);
        Ok((catalog.load(device, mpsc::channel().0)?, planned))
    }

    /// # Panics
    /// If `spec` is not among them.
    pub(super) fn plan(&self, spec: Spec, grid: [usize; 3]) -> Planned {
        let index = self.0.iter().position(|it| it.spec == spec);
        let index = index.expect("a case launches only the kernels that it names");
        Planned { index, grid }
    }

    /// # Safety
    /// `planned` is from this catalog, and the arguments are those that its source asks for.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        planned: Planned,
        args: &[&dyn Arg],
    ) -> Result<()> {
        let (loaded, [x, y, z]) = (&self.0[planned.index], planned.grid.map(|it| it as u32));
        let shape = Launch::new(Dim3 { x, y, z }, loaded.threads).shared_bytes(loaded.shared_bytes);
        // SAFETY: the caller vouches for the launch.
        unsafe { stream.launch(&loaded.kernel, shape, args) }
    }
}
