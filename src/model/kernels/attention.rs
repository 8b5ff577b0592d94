//! `kernels/attention.hip`.

use half::f16;
use rayon::prelude::*;

use super::number::{Number, dot, with_number};
use super::{KernelSource, Row, Sizes};
use crate::cpu::Call;
use crate::model::checkpoint::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::model) struct Attention {
    /// The type of its output, which is the next product's input.
    pub input: DType,
    /// The query heads that a block serves.
    pub heads: usize,
    /// The keys that a thread holds a part of.
    pub(super) keys: usize,
    pub(super) threads: usize,
    pub(super) resident: usize,
    /// Whether it can merge splits.
    pub(super) merges: bool,
}

impl Attention {
    fn lanes(sizes: Sizes) -> usize {
        (sizes.head_pitch / 8).next_power_of_two()
    }

    /// The keys that a block holds at a time.
    pub(super) fn span(&self, sizes: Sizes) -> usize {
        self.threads / Self::lanes(sizes) * self.keys
    }

    /// The floats that one split of one row leaves for the merge.
    pub fn partial_len(sizes: Sizes) -> usize {
        sizes.heads * (sizes.head_pitch + 2)
    }

    pub(super) fn source(self, sizes: Sizes) -> KernelSource {
        KernelSource {
            entry: "attention",
            files: &[include_str!("../../../kernels/attention.hip")],
            threads: self.threads,
            input: self.input,
            defines: vec![
                ("BLOCK_HEADS", self.heads),
                ("KEYS", self.keys),
                ("MERGES", self.merges.into()),
                ("LANES", Self::lanes(sizes)),
            ],
            overlap: true,
            twin: Box::new(move |call| with_number!(self.input, I => twin::<I>(sizes, call))),
        }
    }
}

/// One pass for each head, with no splits.
fn twin<I: Number>(sizes: Sizes, call: &Call) {
    let Sizes {
        heads,
        head_size,
        head_pitch,
        ..
    } = sizes;
    let (count, capacity) = (call.grid().z as usize, call.value(3));
    // SAFETY: the launch passes distinct buffers of the shapes that the kernel states.
    let (rows, queries, output) = unsafe {
        (
            call.slice::<Row>(0, count),
            call.slice::<f32>(1, count * heads * head_pitch),
            call.slice_mut::<I>(4, count * sizes.attended_pitch),
        )
    };
    let slots = rows.iter().map(|row| row.slot + 1).max().unwrap_or(0);
    // SAFETY: the cache has every slot that a row names.
    let cache = unsafe { call.slice::<f16>(2, sizes.cache_index(slots, 0, capacity, 0)) };

    let attend = |index: usize, head: usize, output: &mut [I]| {
        let (row, kv_head) = (rows[index], head / (heads / sizes.kv_heads));
        let query = &queries[(index * heads + head) * head_pitch..][..head_pitch];
        let entries =
            cache[sizes.cache_index(row.slot, kv_head, capacity, 0)..].chunks(2 * head_pitch);
        let entries = entries
            .take(row.length as usize)
            .map(|entry| entry.split_at(head_pitch));
        let score = |(key, _): (&[f16], _)| dot(key, query) * sizes.score_scale();
        let scores: Vec<f32> = entries.clone().map(score).collect();
        let peak = scores.iter().copied().fold(f32::MIN, f32::max);
        let (mut sums, mut total) = (vec![0.0; head_size], 0.0);
        for (score, (_, value)) in scores.iter().zip(entries) {
            let weight = (score - peak).exp();
            total += weight;
            sums.iter_mut()
                .zip(value)
                .for_each(|(sum, x)| *sum += weight * x.widen());
        }
        output
            .iter_mut()
            .zip(sums)
            .for_each(|(to, sum)| *to = I::narrow(sum / total));
    };
    let live = output.par_chunks_mut(sizes.attended_pitch).enumerate();
    live.filter(|(index, _)| rows[*index].length > 0)
        .for_each(|(index, output)| {
            let each = output[..heads * head_size]
                .par_chunks_mut(head_size)
                .enumerate();
            each.for_each(|(head, output)| attend(index, head, output));
        });
}
