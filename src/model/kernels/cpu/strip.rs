//! Reads a strip on the CPU.
//!
//! A row's span comes out as `[column of eight][quarter][group]`, so that a vector's lane stays in
//! one word and has one scale. A dot product does not care, so the inputs are put in that order too.

#[cfg(target_arch = "x86_64")]
mod avx2;

use std::array::from_fn;
use std::ops::Range;

use half::f16;

use crate::model::kernels::cpu::blocked;
use crate::model::quant::blocks::{BlockType, Scaling};
use crate::model::quant::packing::{
    FLOAT_SCALE_GAIN, FLOAT_SCALE_PLACES, Layout, PLANE_BYTES, SPAN, STRIP,
};

/// The words of a row in a plane.
const LANES: usize = 16;

/// The column that comes out at `position`.
pub(super) fn column_at(position: usize) -> usize {
    let (k, quarter, group) = (position % SPAN / LANES, position / 4 % 4, position % 4);
    position - position % SPAN + 32 * group + 8 * quarter + k
}

/// Rows of inputs that were f16, made ready for all the strips of a matrix.
pub(super) struct Rows {
    floats: Vec<Vec<f32>>,
    #[cfg(target_arch = "x86_64")]
    groups: Option<Vec<avx2::Group>>,
}

impl Rows {
    /// Each row is in the order of [`column_at`].
    pub fn new(floats: Vec<Vec<f32>>) -> Self {
        Self {
            #[cfg(target_arch = "x86_64")]
            groups: (avx2::is_available() && floats.len() <= avx2::MOST_ROWS).then(|| {
                // SAFETY: the processor has what it needs.
                let group = |rows| unsafe { avx2::Group::new(rows) };
                floats.chunks(avx2::GROUP_ROWS).map(group).collect()
            }),
            floats,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Strip<'a> {
    pub layout: Layout,
    pub columns: usize,
    pub bytes: &'a [u8],
}

impl Strip<'_> {
    /// Stores the weights of some spans, row after row.
    pub fn widen(self, spans: Range<usize>, to: &mut [f32]) {
        #[cfg(target_arch = "x86_64")]
        if avx2::is_available() {
            // SAFETY: the processor has what it needs.
            return unsafe { avx2::unpack(self, spans, avx2::Use::Widen(to)) };
        }
        self.widen_anywhere(spans, to);
    }

    /// Stores the products of some spans with `input`, as `[weight row][input row]`. `scratch` saves
    /// an allocation.
    pub fn multiply(
        self,
        spans: Range<usize>,
        input: &Rows,
        scratch: &mut Vec<f32>,
        sums: &mut [f32],
    ) {
        #[cfg(target_arch = "x86_64")]
        if let Some(groups) = input.groups.as_ref().filter(|_| self.layout != Layout::F16) {
            for (first, group) in (0..).step_by(avx2::GROUP_ROWS).zip(groups) {
                let to = avx2::Use::Multiply(group, &mut sums[first..], input.floats.len());
                // SAFETY: there are groups only if the processor has what it needs.
                unsafe { avx2::unpack(self, spans.clone(), to) };
            }
            return;
        }
        scratch.resize(STRIP * spans.len() * SPAN, 0.0);
        self.widen(spans, scratch);
        blocked::multiply_panel(scratch, &input.floats, sums);
    }

    pub fn widen_anywhere(self, spans: Range<usize>, to: &mut [f32]) {
        let places = (0..STRIP).flat_map(|row| spans.clone().map(move |span| (row, span)));
        for ((row, span), to) in places.zip(to.as_chunks_mut::<SPAN>().0) {
            let record = span * self.layout.record_bytes();
            let plane = |plane: usize| -> [u32; LANES] {
                from_fn(|lane| self.word(record + plane * PLANE_BYTES + 4 * (LANES * row + lane)))
            };
            let to = to.as_chunks_mut::<LANES>().0.iter_mut().enumerate();
            let Layout::Blocks(kind) = self.layout else {
                to.for_each(|(k, to)| *to = plane(k / 2).map(|word| half(word >> (k % 2 * 16))));
                continue;
            };
            let (planes, high_bits) = ([0, kind.bits() / 8].map(plane), kind.bits() % 4);
            let high: [u32; LANES] = from_fn(|lane| {
                let bit = (LANES * row + lane) * high_bits;
                self.word(record + PLANE_BYTES + bit / 4 * 4) >> (bit % 4)
            });
            let scales: [_; LANES] = from_fn(|lane| self.scale_and_offset(kind, span, row, lane));
            for (k, to) in to {
                let (nibble, high_mask) = (4 * (k / 2 + k % 2 * 4), (1 << high_bits) - 1);
                let code = |lane: usize| match kind.bits() {
                    8 => planes[k / 4][lane] >> (k % 4 * 8) & 255,
                    _ => planes[0][lane] >> nibble & 15 | (high[lane] >> nibble & high_mask) << 4,
                };
                *to = from_fn(|lane| {
                    f32::from(kind.level(code(lane) as u8)) * scales[lane].0 + scales[lane].1
                });
            }
        }
    }

    /// What a lane's codes are multiplied by, and what is then added.
    fn scale_and_offset(self, kind: BlockType, span: usize, row: usize, lane: usize) -> (f32, f32) {
        let (at, group) = (self.layout.scales_at(span, row), lane % 4);
        let steps = || self.word(self.layout.steps_at(self.columns, span, row));
        let short = || self.word(at + group / 2 * 4) >> (group % 2 * 16);
        let around_zero = |scale: f32| (scale, -f32::from(kind.zero()) * scale);
        match kind.scaling() {
            Scaling::FloatCodes => {
                let high_byte = u32::from(self.bytes[at + FLOAT_SCALE_PLACES[group]]);
                around_zero(half(high_byte << 8) / FLOAT_SCALE_GAIN)
            }
            Scaling::Scale => around_zero(half(short())),
            Scaling::ScaleAndOffset => {
                let word = self.word(at + 4 * group);
                (half(word), half(word >> 16))
            }
            Scaling::Nested => {
                let [a, b, ..] = short().to_le_bytes().map(f32::from);
                (a * half(steps()), b * half(steps() >> 16))
            }
            Scaling::NestedHalves => around_zero(
                (f32::from(self.bytes[at + lane / 8 * 4 + group]) - 128.0) * half(steps()),
            ),
        }
    }

    #[inline(always)]
    fn word(self, at: usize) -> u32 {
        u32::from_le(bytemuck::pod_read_unaligned(&self.bytes[at..at + 4]))
    }
}

/// The f16 in the low half of `word`.
fn half(word: u32) -> f32 {
    f16::from_bits(word as u16).to_f32()
}
