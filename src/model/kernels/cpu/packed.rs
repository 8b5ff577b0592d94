//! The twins' quantised matrix. Unlike the GPU's, its weights are not rounded to f16.

use std::ops::Range;

use rayon::prelude::*;

use super::strip::{Rows, Strip, column_at};
use crate::model::kernels::cpu::blocked::WORK_PER_TASK;
use crate::model::quant::number::Number;
use crate::model::quant::packing::{Packing, SPAN, STRIP};

/// A quantised matrix.
pub(crate) struct Packed<'a> {
    pub packing: Packing,
    pub shape: [usize; 2],
    pub bytes: &'a [u8],
}

impl<'a> Packed<'a> {
    pub(super) fn strips(&self) -> Vec<Strip<'a>> {
        let ([outputs, columns], mut rest) = (self.shape, self.bytes);
        let mut strips = Vec::new();
        for (layout, count) in self.packing.runs(outputs) {
            let run;
            (run, rest) = rest.split_at(count * layout.strip_bytes(columns));
            let each = run.chunks(layout.strip_bytes(columns));
            strips.extend(each.map(|bytes| Strip {
                layout,
                columns,
                bytes,
            }));
        }
        strips
    }

    /// The weights of a stored row.
    pub fn row(&self, index: usize) -> Vec<f32> {
        let (strip, columns) = (self.strips()[index / STRIP], self.shape[1]);
        let (mut unpacked, mut row) = (vec![0.0; STRIP * columns], vec![0.0; columns]);
        strip.widen(0..columns / SPAN, &mut unpacked);
        let weights = &unpacked[index % STRIP * columns..][..columns];
        for (at, weight) in weights.iter().enumerate() {
            row[column_at(at)] = *weight;
        }
        row
    }

    /// Its products with rows of inputs, as `[output][row]`, over whole spans of its columns.
    pub fn multiply<'i, I: Number>(
        &self,
        columns: Range<usize>,
        input: impl Iterator<Item = &'i [I]>,
    ) -> Vec<f32> {
        let reorder = |row: &[I]| {
            let x = |at: usize| row[column_at(at)].widen();
            Vec::from_iter((0..row.len()).map(x))
        };
        let input: Vec<Vec<f32>> = input.map(reorder).collect();
        let (outputs, rows) = (self.shape[0], input.len());
        let input = Rows::new(input);
        let spans = columns.start / SPAN..columns.end / SPAN;
        let mut sums = vec![0.0; outputs * rows];
        (sums.par_chunks_mut(STRIP * rows).zip(self.strips()))
            .with_min_len(WORK_PER_TASK.div_ceil(STRIP * rows * columns.len().max(1)))
            .for_each_init(Vec::new, |widened, (sums, strip)| {
                strip.multiply(spans.clone(), &input, widened, sums);
            });
        if !self.packing.apart {
            return sums;
        }
        let (even, odd) = sums.split_at(sums.len() / 2);
        let pairs = even.chunks(rows).zip(odd.chunks(rows));
        pairs
            .flat_map(|(a, b)| a.iter().chain(b))
            .copied()
            .collect()
    }
}
