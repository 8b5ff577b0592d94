//! The twins' reading of a quantised matrix. Unlike the GPU's, its weights are not rounded to f16.
//!
//! A row's span comes out in the order that vectorises: `[column of eight][quarter][group]`. A dot
//! product does not care, so the inputs are put in that order too.

use std::array::from_fn;
use std::ops::Range;

use half::f16;
use rayon::prelude::*;

use super::{Layout, PLANE_BYTES, Packing, SPAN, STRIP};
use crate::model::checkpoint::blocks::{BlockType, Scaling};
use crate::model::kernels::blocked::{self, WORK_PER_TASK};
use crate::model::kernels::number::Number;

/// The words of a row in a plane.
const LANES: usize = 16;
type Lanes = [f32; LANES];

/// The column of a span that comes out at `position`.
fn column_at(position: usize) -> usize {
    let (k, quarter, group) = (position / LANES, position / 4 % 4, position % 4);
    32 * group + 8 * quarter + k
}

/// A quantised matrix.
pub(in crate::model::kernels) struct Packed<'a> {
    pub packing: Packing,
    pub shape: [usize; 2],
    pub bytes: &'a [u8],
}

impl<'a> Packed<'a> {
    fn strips(&self) -> Vec<Strip<'a>> {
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
        strip.unpack(0..columns / SPAN, Use::Widen(&mut unpacked));
        let weights = &unpacked[index % STRIP * columns..][..columns];
        for (at, weight) in weights.iter().enumerate() {
            row[at - at % SPAN + column_at(at % SPAN)] = *weight;
        }
        row
    }

    /// As [`blocked::multiply`], over some of the columns, which are whole spans.
    pub fn multiply<'i, I: Number>(
        &self,
        columns: Range<usize>,
        input: impl Iterator<Item = &'i [I]>,
    ) -> Vec<f32> {
        let reorder = |row: &[I]| {
            let x = |at: usize| row[at - at % SPAN + column_at(at % SPAN)].widen();
            Vec::from_iter((0..row.len()).map(x))
        };
        let input: Vec<Vec<f32>> = input.map(reorder).collect();
        let (outputs, rows) = (self.shape[0], input.len());
        let spans = columns.start / SPAN..columns.end / SPAN;
        let mut sums = vec![0.0; outputs * rows];
        (sums.par_chunks_mut(STRIP * rows).zip(self.strips()))
            .with_min_len(WORK_PER_TASK.div_ceil(STRIP * rows * columns.len().max(1)))
            .for_each_init(Vec::new, |widened, (sums, strip)| {
                if let [row] = &input[..] {
                    return strip.unpack(spans.clone(), Use::Multiply(row, sums));
                }
                widened.resize(STRIP * columns.len(), 0.0);
                strip.unpack(spans.clone(), Use::Widen(widened));
                blocked::multiply_panel(widened, &input, sums);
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

/// What becomes of a strip's weights.
enum Use<'a> {
    /// They are stored here, row after row.
    Widen(&'a mut [f32]),
    /// They meet one row of inputs, and each row's sum is stored.
    Multiply(&'a [f32], &'a mut [f32]),
}

#[derive(Clone, Copy)]
struct Strip<'a> {
    layout: Layout,
    columns: usize,
    bytes: &'a [u8],
}

impl Strip<'_> {
    fn unpack(self, spans: Range<usize>, to: Use<'_>) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            #[target_feature(enable = "avx2,fma")]
            fn wide(strip: Strip<'_>, spans: Range<usize>, to: Use<'_>) {
                strip.unpack_by_layout::<true>(spans, to);
            }
            // SAFETY: the processor has AVX2 and FMA.
            return unsafe { wide(self, spans, to) };
        }
        self.unpack_by_layout::<false>(spans, to);
    }

    /// Each arm has its layout as a constant, so that it is compiled for that alone.
    #[inline(always)]
    fn unpack_by_layout<const FMA: bool>(self, spans: Range<usize>, to: Use<'_>) {
        macro_rules! arms {
            ($($kind:ident)+) => {
                match self.layout {
                    Layout::F16 => self.unpack_as::<FMA>(Layout::F16, spans, to),
                    $(Layout::Blocks(BlockType::$kind) => {
                        self.unpack_as::<FMA>(Layout::Blocks(BlockType::$kind), spans, to)
                    })+
                }
            };
        }
        arms!(Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q4_K Q5_K Q6_K);
    }

    #[inline(always)]
    fn unpack_as<const FMA: bool>(self, layout: Layout, spans: Range<usize>, to: Use<'_>) {
        match to {
            Use::Widen(widened) => {
                let mut to = widened.as_chunks_mut::<LANES>().0.chunks_exact_mut(8);
                for row in 0..STRIP {
                    for (span, to) in spans.clone().zip(&mut to) {
                        to.copy_from_slice(&self.weights::<FMA>(layout, span, row));
                    }
                }
            }
            Use::Multiply(input, sums) => {
                let mut partial = [[0.0; LANES]; STRIP];
                for (span, x) in spans.zip(input.as_chunks::<LANES>().0.as_chunks::<8>().0) {
                    for (row, partial) in partial.iter_mut().enumerate() {
                        let (weights, mut sum) = (self.weights::<FMA>(layout, span, row), *partial);
                        for (w, x) in weights.iter().zip(x) {
                            for lane in 0..LANES {
                                sum[lane] = blocked::mul_add::<FMA>(w[lane], x[lane], sum[lane]);
                            }
                        }
                        *partial = sum;
                    }
                }
                for (sum, partial) in sums.iter_mut().zip(partial) {
                    *sum = partial.iter().sum();
                }
            }
        }
    }

    #[inline(always)]
    fn words<const N: usize>(self, at: usize) -> [u32; N] {
        let words = self.bytes[at..at + 4 * N].as_chunks().0;
        from_fn(|i| u32::from_le_bytes(words[i]))
    }

    /// A row's span.
    #[inline(always)]
    fn weights<const FMA: bool>(self, layout: Layout, span: usize, row: usize) -> [Lanes; 8] {
        let (record, high_bits) = (span * layout.record_bytes(), layout.bits() % 4);
        let mut high = [0; LANES];
        if high_bits > 0 {
            let words: [u32; 8] = self.words(record + PLANE_BYTES + 16 * high_bits * row);
            for (lane, high) in high.iter_mut().enumerate() {
                let bit = lane * high_bits;
                *high = words[bit / 4] >> (bit % 4);
            }
        }
        let (scale, offset) = self.scales(layout, span, row);
        let mut weights = [[0.0; LANES]; 8];
        for (k, weights) in weights.iter_mut().enumerate() {
            let plane = k * (layout.bits() / 4) / 8;
            let words: [u32; LANES] = self.words(record + plane * PLANE_BYTES + 4 * LANES * row);
            let nibble = 4 * (k / 2 + k % 2 * 4);
            for lane in 0..LANES {
                let code = match layout.bits() {
                    16 => words[lane] >> (k % 2 * 16),
                    8 => words[lane] >> (k % 4 * 8) & 255,
                    _ => {
                        words[lane] >> nibble & 15
                            | (high[lane] >> nibble & ((1 << high_bits) - 1)) << 4
                    }
                };
                weights[lane] = match layout {
                    Layout::F16 => half(code),
                    _ => blocked::mul_add::<FMA>(code as i32 as f32, scale[lane], offset[lane]),
                };
            }
        }
        weights
    }

    /// What each lane's codes are multiplied by, and what is then added.
    #[inline(always)]
    fn scales(self, layout: Layout, span: usize, row: usize) -> (Lanes, Lanes) {
        let Layout::Blocks(kind) = layout else {
            return Default::default();
        };
        let at = span * layout.record_bytes() + layout.code_bytes() + row * layout.scale_bytes();
        let steps = || {
            let [word] = self.words(layout.steps_at(self.columns, span, row));
            [half(word), half(word >> 16)]
        };
        let short =
            |i: usize| u32::from(u16::from_le_bytes(self.bytes[at..at + 8].as_chunks().0[i]));
        let by_group = |values: [f32; 4]| -> Lanes { from_fn(|lane| values[lane % 4]) };
        let zero = -f32::from(kind.zero());
        match kind.scaling() {
            Scaling::Scale => {
                let scale = by_group(from_fn(|group| half(short(group))));
                (scale, scale.map(|it| it * zero))
            }
            Scaling::ScaleAndOffset => {
                let words: [u32; 4] = self.words(at);
                (
                    by_group(words.map(half)),
                    by_group(words.map(|it| half(it >> 16))),
                )
            }
            Scaling::Nested => {
                let (pairs, steps): ([u32; 4], _) = (from_fn(short), steps());
                let scale = pairs.map(|it| (it & 255) as i32 as f32 * steps[0]);
                let offset = pairs.map(|it| (it >> 8) as i32 as f32 * steps[1]);
                (by_group(scale), by_group(offset))
            }
            Scaling::NestedHalves => {
                let (bytes, [step, _]) = (&self.bytes[at..at + 8], steps());
                let multiple = |lane: usize| i32::from(bytes[lane / 8 * 4 + lane % 4]) - 128;
                let scale: Lanes = from_fn(|lane| multiple(lane) as f32 * step);
                (scale, scale.map(|it| it * zero))
            }
        }
    }
}

/// The f16 in the low half of `word`.
#[inline(always)]
fn half(word: u32) -> f32 {
    f16::from_bits(word as u16).widen()
}
