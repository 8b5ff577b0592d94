//! One model on a device: its plan, and a buffer for each operand that the plan names.
#![allow(unsafe_code)]

use smallvec::{SmallVec, smallvec};

use super::blas::Blas;
use super::state::State;
use super::weights::Weights;
use crate::model::kernels::{ExpertReads, Kernels};
use crate::model::layers::{Launch, Operand, Part, Plan};
use crate::model::schedule::{Batch, Limits};
use crate::{Arg, Buffer, Communicator, Float, Result, Stream};

/// What a graph holds, which is also its bucket: parts of any of an executor's models, each with its
/// model's number.
pub(crate) type Graph = SmallVec<[(usize, Part); 4]>;

pub(crate) struct Model {
    /// Its place in its executor.
    pub(super) number: usize,
    pub limits: Limits,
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
    pub(super) state: State,
}

impl Model {
    /// The graphs of a step. One that has a prompt replays two: all its rows up to the last attention,
    /// and then the rest for the sampled rows alone.
    pub(super) fn graphs_of(&self, batch: &Batch) -> SmallVec<[Graph; 3]> {
        let (plan, sampled) = (&self.plan, batch.sampled_rows.len());
        let Part::Logits { rows } = plan.fitting(Part::Logits { rows: sampled }) else {
            unreachable!("a batch is within the limits");
        };
        let mut graphs = SmallVec::new();
        let mut first = Part::Gather { rows };
        if batch.rows.len() == sampled {
            first = plan.fitting(Part::Decode {
                rows,
                context: batch.context,
            });
        } else {
            let prefill = plan.fitting(Part::Prefill {
                rows: batch.rows.len(),
            });
            graphs.push(smallvec![(self.number, prefill)]);
        }
        if sampled > 0 {
            graphs.push(self.choosing(first, rows, batch.cutoff));
        }
        if batch.top_logprobs {
            graphs.push(smallvec![(self.number, Part::TopLogprobs { rows })]);
        }
        graphs
    }

    /// Every graph that a step can have, with those for prompts first and then by rows.
    pub fn graphs(&self) -> Vec<Graph> {
        let mut graphs = Vec::new();
        for &part in self.plan.parts.keys() {
            match part {
                Part::Decode { rows, .. } | Part::Gather { rows } => {
                    graphs.extend([false, true].map(|it| (rows, self.choosing(part, rows, it))));
                }
                Part::Prefill { .. } => graphs.push((0, smallvec![(self.number, part)])),
                Part::TopLogprobs { rows } => graphs.push((rows, smallvec![(self.number, part)])),
                Part::Logits { .. } | Part::Choose { .. } => {}
            }
        }
        graphs.sort_by_key(|(rows, _)| *rows);
        graphs.into_iter().map(|(_, graph)| graph).collect()
    }

    /// Waits for the steps that are queued.
    pub fn expert_reads(&self, stream: &Stream) -> Result<ExpertReads> {
        Ok(stream.read(&self.state.expert_reads)?.wait()?[0])
    }

    fn choosing(&self, first: Part, rows: usize, cutoff: bool) -> Graph {
        let parts = [first, Part::Logits { rows }, Part::Choose { rows, cutoff }];
        parts.into_iter().map(|it| (self.number, it)).collect()
    }

    pub(super) fn issue(
        &self,
        stream: &Stream,
        ranks: Option<&Communicator>,
        part: Part,
    ) -> Result<()> {
        (self.launches(part).iter()).try_for_each(|it| self.launch(stream, ranks, it))
    }

    /// Runs once each different launch that `is_cold`. A library sets itself up at its first call of
    /// a shape, which a capture forbids. No row is live yet, and all scratch is zeros.
    pub(super) fn warm_up(
        &self,
        stream: &Stream,
        ranks: Option<&Communicator>,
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
                self.launch(stream, ranks, launch)?;
                warm.push(launch);
            }
        }
        stream.synchronize()
    }

    fn launches(&self, part: Part) -> &[Launch] {
        let with_blas = self.blas.as_ref().and(self.plan.blas_parts.get(&part));
        with_blas.unwrap_or(&self.plan.parts[&part])
    }

    fn launch(&self, stream: &Stream, ranks: Option<&Communicator>, launch: &Launch) -> Result<()> {
        let ranks = || ranks.expect("a split model has been connected");
        let floats = |operand: &Operand| self.buffer(operand).cast::<f32>();
        match launch {
            Launch::Kernel(kernel, operands) => {
                let args: SmallVec<[_; 16]> = operands.iter().map(|it| self.argument(it)).collect();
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

    fn argument<'a>(&'a self, operand: &'a Operand) -> &'a dyn Arg {
        let state = &self.state;
        match operand {
            Operand::Null => &None::<&Buffer<u8>>,
            Operand::Number(number) => number,
            Operand::Matrix(_) | Operand::Scratch(_) => self.buffer(operand),
            Operand::Vector(index) => &self.weights.vectors[*index],
            Operand::Frequencies => &self.weights.frequencies,
            Operand::Cache(index) => &state.caches[*index],
            Operand::Tables(group) => &state.tables[*group],
            Operand::Slots => &state.slots,
            Operand::Runs => &state.runs,
            Operand::Chunks => &state.chunks,
            Operand::TablePitch => &state.table_pitch,
            Operand::DecodeRequests => &state.decode_requests,
            Operand::PrefillRequests => &state.prefill_requests,
            Operand::Tiles => &state.tiles,
            Operand::SampledRows => &state.sampled,
            Operand::Sequences => &state.sequences,
            Operand::Counts => &state.counts,
            Operand::Choices => &state.choices,
            Operand::Likeliest => &state.likeliest,
            Operand::ExpertReads => &state.expert_reads,
        }
    }

    fn buffer(&self, operand: &Operand) -> &Buffer<u8> {
        match *operand {
            Operand::Matrix(index) => &self.weights.matrices[index],
            Operand::Scratch(index) => &self.scratch[index],
            _ => unreachable!("libraries and copies take only matrices and scratch"),
        }
    }
}
