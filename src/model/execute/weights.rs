//! The weights on the device. They stream from the mapped files through a small buffer.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::cell::Cell;

use rayon::prelude::*;

use super::source::Source;
use crate::model::kernels::{Arguments, Kernels, Planned, Spec, random};
use crate::model::layers::{Joined, Matrix, Share, Vector};
use crate::model::quant::number::narrowed;
use crate::model::quant::pack::pack_row;
use crate::model::quant::packing::{Packing, STRIP};
use crate::model::quant::{DType, Format, Rows, Tensor};
use crate::model::{Checkpoint, Progress, Result};
use crate::{Arg, Buffer, Stream};

const UPLOAD_BYTES: usize = 1 << 20;
/// Larger, so that every core has strips to pack.
const PACKED_UPLOAD_BYTES: usize = 8 << 20;
/// How much larger than the others the random head is, so that its logits are spread like real ones.
const RANDOM_HEAD_GAIN: f32 = 2.0;

/// In the order of the share's lists.
pub(super) struct Weights {
    pub matrices: Vec<Buffer<u8>>,
    pub vectors: Vec<Buffer<f32>>,
    pub frequencies: Buffer<f32>,
}

impl Weights {
    pub fn load(
        stream: &Stream,
        source: Source<'_>,
        share: &Share,
        progress: &dyn Fn(Progress) -> Result<()>,
    ) -> Result<Self> {
        let randomise = || {
            Kernels::single(
                stream.device(),
                share.needs.sizes,
                Spec::Randomise,
                [4096, 1, 1],
            )
        };
        let loader = Loader {
            stream,
            share,
            checkpoint: source.checkpoint(),
            randomise: source
                .is_made_on_device(share)
                .then(randomise)
                .transpose()?,
            storage: stream.zeros_unpooled(share.bytes())?.labelled("weights"),
            used_bytes: Cell::new(0),
            progress,
        };
        let needs = &share.needs;
        Ok(Self {
            matrices: (0..needs.matrices.len())
                .map(|it| loader.matrix(it))
                .collect::<Result<_>>()?,
            vectors: (needs.vectors.iter().map(|it| loader.vector(it))).collect::<Result<_>>()?,
            frequencies: stream.buffer_from(&needs.ropes.concat())?,
        })
    }
}

struct Loader<'a> {
    stream: &'a Stream,
    share: &'a Share,
    /// `None` if the weights are random.
    checkpoint: Option<&'a Checkpoint>,
    /// Makes random weights on the device, if they are to stay unquantised.
    randomise: Option<(Kernels, Planned)>,
    storage: Buffer<u8>,
    used_bytes: Cell<usize>,
    progress: &'a dyn Fn(Progress) -> Result<()>,
}

/// Where the rows of one matrix come from.
enum Supply<'a> {
    Stored(Vec<Rows<'a>>),
    Random { seed: usize, bound: f32 },
}

impl Supply<'_> {
    fn row(&self, plan: &Matrix, row: usize) -> (Format, Cow<'_, [u8]>) {
        match *self {
            Self::Stored(ref tensors) => {
                let (tensor, row) = plan.joined.origin(row);
                tensors[tensor].row(row, plan.stored_columns, plan.columns.clone())
            }
            Self::Random { seed, bound } => {
                let values = random::row(seed as u64, bound, row, plan.columns.len());
                (
                    Format::Plain(DType::F32),
                    narrowed(DType::F32, values).into(),
                )
            }
        }
    }
}

impl Loader<'_> {
    fn tensors(&self, joined: &Joined, expert: usize) -> Result<Option<Vec<Rows<'_>>>> {
        (self.checkpoint)
            .map(|checkpoint| {
                joined
                    .names()
                    .map(|it| checkpoint.rows(&it, expert))
                    .collect()
            })
            .transpose()
    }

    fn vector(&self, vector: &Vector) -> Result<Buffer<f32>> {
        let mut values = Vec::new();
        for part in &vector.parts {
            for expert in 0..part.0.experts() {
                let tensors = self.tensors(&part.0, expert)?;
                let tensors = tensors.map(|all| all.into_iter().map(Rows::to_f32).collect());
                values.extend(vector.values(part, tensors));
            }
        }
        let label = vector.parts[0].0.names().next().unwrap_or_default();
        Ok(self.stream.buffer_from(&values)?.labelled(&label))
    }

    /// The next matrix of the storage, or the next matrices of experts.
    fn matrix(&self, index: usize) -> Result<Buffer<u8>> {
        let (plan, start) = (&self.share.needs.matrices[index], self.used_bytes.get());
        let bytes = self.share.bytes_of(plan);
        let of = |expert: usize| {
            (self.storage).view(start + expert * bytes..start + (expert + 1) * bytes)
        };
        for expert in 0..plan.joined.experts() {
            // Packing random weights for every expert would take minutes, and change no timing.
            if expert > 0 && self.checkpoint.is_none() && plan.packing.is_some() {
                self.stream.copy(&of(expert)?, &of(0)?)?;
            } else {
                self.fill(index, expert, &of(expert)?)?;
            }
            self.used_bytes.set(start + (expert + 1) * bytes);
        }
        let end = self.used_bytes.get();
        (self.progress)(Progress::of_bytes(end as u64, self.storage.len() as u64))?;
        Ok(self.storage.view(start..end)?)
    }

    fn fill(&self, index: usize, expert: usize, values: &Buffer<u8>) -> Result<()> {
        let (plan, start) = (&self.share.needs.matrices[index], self.used_bytes.get());
        let gain = if self.share.is_table(index) {
            RANDOM_HEAD_GAIN
        } else {
            1.0
        };
        let seed = self.share.needs.rank * self.storage.len() + start;
        let bound = gain * (3.0 / plan.stored_columns as f32).sqrt();
        let tensors = self.tensors(&plan.joined, expert)?;
        let supply = tensors.map_or(Supply::Random { seed, bound }, Supply::Stored);
        match (&self.randomise, plan.packing) {
            (Some((kernels, fill)), _) => {
                let args = random::Named::<&dyn Arg> {
                    weights: values,
                    rows: &plan.joined.rows(),
                    columns: &plan.columns.len(),
                    pitch: &plan.shape[1],
                    seed: &seed,
                    bound: &bound,
                };
                // SAFETY: the view has `outputs` rows of `pitch` weights, which cover what is filled.
                unsafe { kernels.launch(self.stream, *fill, &args.into_list()) }?;
            }
            (None, Some(packing)) => self.upload_packed(plan, packing, &supply, values)?,
            (None, None) => self.upload(plan, &supply, values)?,
        }
        if let (Some(checkpoint), Supply::Stored(tensors)) = (self.checkpoint, &supply) {
            let stored = tensors.iter().flat_map(|it| it.stored());
            stored.for_each(|bytes| checkpoint.release(bytes));
        }
        Ok(())
    }

    fn upload(&self, plan: &Matrix, supply: &Supply<'_>, to: &Buffer<u8>) -> Result<()> {
        let (dtype, rows) = (self.share.needs.sizes.weight_type, plan.joined.rows());
        let row_bytes = plan.shape[1] * dtype.bytes();
        let (batch_rows, mut batch) = (UPLOAD_BYTES.div_ceil(row_bytes), Vec::new());
        for first in (0..rows).step_by(batch_rows) {
            batch.resize(batch_rows.min(rows - first) * row_bytes, 0);
            batch
                .par_chunks_mut(row_bytes)
                .enumerate()
                .for_each(|(row, to)| {
                    let (format, mut bytes) = supply.row(plan, first + row);
                    if format != Format::Plain(dtype) {
                        let values = Tensor {
                            format,
                            bytes: &bytes,
                        }
                        .to_f32();
                        bytes = narrowed(dtype, values.into_iter().take(plan.columns.len())).into();
                    }
                    to[..bytes.len()].copy_from_slice(&bytes);
                });
            self.write(to, first * row_bytes, &batch)?;
        }
        Ok(())
    }

    fn upload_packed(
        &self,
        plan: &Matrix,
        packing: Packing,
        supply: &Supply<'_>,
        to: &Buffer<u8>,
    ) -> Result<()> {
        let [outputs, pitch] = plan.shape;
        let (mut done_strips, mut done_bytes, mut batch) = (0, 0, Vec::new());
        for (layout, strips) in packing.runs(outputs) {
            let (strip_bytes, end) = (layout.strip_bytes(pitch), done_strips + strips);
            while done_strips < end {
                let count = PACKED_UPLOAD_BYTES
                    .div_ceil(strip_bytes)
                    .min(end - done_strips);
                batch.resize(count * strip_bytes, 0);
                let each = batch
                    .par_chunks_mut(strip_bytes)
                    .zip(done_strips..done_strips + count);
                each.for_each(|(strip, index)| {
                    strip.fill(0);
                    for place in 0..STRIP {
                        let row = packing.output_of(index * STRIP + place, outputs);
                        if row < plan.joined.rows() {
                            let (format, bytes) = supply.row(plan, row);
                            let bytes = &bytes;
                            pack_row(layout, pitch, place, Tensor { format, bytes }, strip);
                        }
                    }
                });
                self.write(to, done_bytes, &batch)?;
                (done_strips, done_bytes) = (done_strips + count, done_bytes + batch.len());
            }
        }
        Ok(())
    }

    fn write(&self, to: &Buffer<u8>, start: usize, bytes: &[u8]) -> crate::Result<()> {
        (self.stream).write(&to.view(start..start + bytes.len())?, bytes)
    }
}
