//! One model on a device: its plan, and a buffer for each operand that the plan names.
#![allow(unsafe_code)]

use smallvec::SmallVec;

use super::blas::Blas;
use super::state::State;
use super::weights::Weights;
use crate::model::kernels::Kernels;
use crate::model::layers::{Launch, Operand, Part, Plan};
use crate::{Arg, Buffer, Communicator, Float, Result, Stream};

pub(crate) struct Model {
    /// Its place in its executor.
    pub(super) number: usize,
    /// Whether it makes drafts.
    pub(super) drafts: bool,
    /// Of the matrices that a step reads in full.
    pub weight_bytes: usize,
    /// Of one expert of each layer.
    pub expert_bytes: usize,
    pub blas: Option<Blas>,
    /// Why an installed BLAS was passed over, if it was.
    pub blas_fault: Option<String>,
    pub(super) plan: Plan,
    pub(super) kernels: Kernels,
    pub(super) weights: Weights,
    pub(super) scratch: Vec<Buffer<u8>>,
}

impl Model {
    pub(super) fn issue(
        &self,
        stream: &Stream,
        ranks: Option<&Communicator>,
        state: &State,
        part: Part,
    ) -> Result<()> {
        (self.launches(part).iter()).try_for_each(|it| self.launch(stream, ranks, state, it))
    }

    /// Runs once each different launch that `is_cold`. A library sets itself up at its first call of
    /// a shape, which a capture forbids. No row is live yet, and all scratch is zeros.
    pub(super) fn warm_up(
        &self,
        stream: &Stream,
        ranks: Option<&Communicator>,
        state: &State,
        is_cold: impl Fn(&Launch) -> bool,
    ) -> Result<()> {
        let mut warm: Vec<&Launch> = Vec::new();
        let all = self.plan.parts.keys().flat_map(|it| self.launches(*it));
        for launch in all.filter(|it| is_cold(it)) {
            let is_alike = |other: &&Launch| match (launch, other) {
                (Launch::Blas(ours, _), Launch::Blas(theirs, _)) => ours == theirs,
                _ => launch == *other,
            };
            if !warm.iter().any(is_alike) {
                self.launch(stream, ranks, state, launch)?;
                warm.push(launch);
            }
        }
        stream.synchronize()
    }

    fn launches(&self, part: Part) -> &[Launch] {
        let with_blas = self.blas.as_ref().and(self.plan.blas_parts.get(&part));
        with_blas.unwrap_or(&self.plan.parts[&part])
    }

    pub(super) fn launch(
        &self,
        stream: &Stream,
        ranks: Option<&Communicator>,
        state: &State,
        launch: &Launch,
    ) -> Result<()> {
        let ranks = || ranks.expect("a split model has been connected");
        let floats = |operand: &Operand| self.buffer(operand).cast::<f32>();
        match launch {
            Launch::Kernel(kernel, operands) => {
                let args: SmallVec<[_; 16]> =
                    operands.iter().map(|it| self.argument(state, it)).collect();
                // SAFETY: the builder gave the kernel the operands that it takes, and sized each
                // buffer for it. `State` gives the rule that keeps rows and page tables in range.
                unsafe { self.kernels.launch(stream, *kernel, &args) }
            }
            Launch::Blas(gemm, operands) => {
                let blas = self.blas.as_ref().expect("only then are these launched");
                blas.multiply(stream, *gemm, operands.each_ref().map(|it| self.buffer(it)))
            }
            Launch::AllReduce(sums) => ranks().all_reduce(stream, &floats(sums)?, Float::F32),
            Launch::AllGather(shares) => ranks().all_gather(stream, &floats(shares)?),
            Launch::Copy { to, from, rect } => stream.copy_2d(&floats(to)?, &floats(from)?, *rect),
        }
    }

    fn argument<'a>(&'a self, state: &'a State, operand: &'a Operand) -> &'a dyn Arg {
        const NULL: &dyn Arg = &None::<&Buffer<u8>>;
        match operand {
            Operand::Null => NULL,
            Operand::Number(number) => number,
            Operand::Matrix(_) | Operand::Scratch(_) => self.buffer(operand),
            Operand::Vector(index) => &self.weights.vectors[*index],
            Operand::Frequencies => &self.weights.frequencies,
            Operand::Cache(index) => &state.caches[self.number][*index],
            Operand::Tables(group) => &state.tables[*group],
            Operand::Slots => &state.slots,
            Operand::Text => state.text.as_ref().map_or(NULL, |it| it),
            Operand::TextPitch => &state.text_pitch,
            Operand::Runs => &state.runs,
            Operand::Chunks => &state.chunks,
            Operand::TablePitch => &state.table_pitch,
            Operand::DecodeRequests => &state.decode_requests,
            Operand::PrefillRequests => &state.prefill_requests,
            Operand::Tiles => &state.tiles,
            Operand::SampledRows => &state.sampled,
            Operand::Sequences => &state.sequences,
            Operand::Biases => &state.biases,
            Operand::Counts => &state.counts,
            Operand::Masks => &state.masks,
            Operand::Choices => &state.choices,
            Operand::Likeliest => &state.likeliest,
            Operand::ExpertReads => &state.expert_reads,
        }
    }

    pub(super) fn buffer(&self, operand: &Operand) -> &Buffer<u8> {
        match *operand {
            Operand::Matrix(index) => &self.weights.matrices[index],
            Operand::Scratch(index) => &self.scratch[index],
            _ => unreachable!("libraries and copies take only matrices and scratch"),
        }
    }
}
