//! Reads a strip on the CPU.
//!
//! A row's span comes out as `[column of eight][quarter][group]`, so that a vector's lane stays in
//! one word and has one scale. A dot product does not care, so the inputs are put in that order too.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod codes;

use std::array::from_fn;
use std::ops::Range;

use half::f16;

use crate::model::kernels::cpu::blocked;
use crate::model::quant::blocks::{BlockType, Coding, Scaling};
use crate::model::quant::grids::GRID_GAIN;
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
        if let Some(groups) = input.groups.as_ref().filter(|_| !self.layout.has_halves()) {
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
            let scales: [_; LANES] = from_fn(|lane| self.scale_and_offset(kind, span, row, lane));
            let numbers = self.numbers(kind, record, row);
            for (k, to) in to {
                *to = from_fn(|lane| numbers[k][lane] * scales[lane].0 + scales[lane].1);
            }
        }
    }

    /// What the codes of a row stand for, in the record that begins at `start`.
    #[inline(always)]
    fn numbers(self, kind: BlockType, start: usize, row: usize) -> [[f32; LANES]; 8] {
        let (layout, record, bits) = (self.layout, &self.bytes[start..], kind.bits());
        let plane = |plane: usize| -> [u32; LANES] {
            from_fn(|lane| self.word(start + plane * PLANE_BYTES + 4 * (LANES * row + lane)))
        };
        let items = |of: &dyn Fn(usize) -> [u32; 4]| -> [u32; LANES] {
            bytemuck::cast(from_fn::<_, 4, _>(|quarter| of(4 * row + quarter)))
        };
        let on_grid = |last| items(&|item| codes::on_grid(layout, record, item, last));
        let high = |lane: usize| {
            let bit = (LANES * row + lane) * (bits - 4);
            self.word(start + PLANE_BYTES + bit / 4 * 4) >> (bit % 4)
        };
        let words = match (kind.coding(), bits) {
            (Coding::LargeGrid | Coding::SmallGrid, _) => [0, 1].map(on_grid),
            (_, ..4) => [items(&|item| codes::narrow(layout, record, item)); 2],
            (_, 4) => [plane(0), [0; LANES]],
            (_, 8) => [plane(0), plane(1)],
            _ => [plane(0), from_fn(high)],
        };
        let number = |k: usize, lane: usize| {
            let (first, second, own) = (words[0][lane], words[1][lane], words[k / 4][lane]);
            let place = k / 2 * bits.min(4) + k % 2 * 16;
            let code = match (kind.coding(), bits) {
                (Coding::Float8, _) => {
                    let word = own >> (k % 2 * 16);
                    return half(
                        [word & 0xbf80, word << 1 & 0x8000 | word << 7 & 0x3f80][k / 2 % 2],
                    );
                }
                (Coding::Curve, _) => first >> (k % 4 * 8 + k / 4 * 4) & 15,
                (Coding::LargeGrid | Coding::SmallGrid, _) | (_, 8) => own >> (k % 4 * 8),
                (_, ..4) => first >> place & ((1 << bits) - 1),
                _ => first >> place & 15 | (second >> place << 4) & ((1 << bits) - 1),
            };
            f32::from(kind.level(code as u8))
        };
        from_fn(|k| from_fn(|lane| number(k, lane)))
    }

    /// What a lane's codes are multiplied by, and what is then added.
    fn scale_and_offset(self, kind: BlockType, span: usize, row: usize, lane: usize) -> (f32, f32) {
        let (at, group) = (self.layout.scales_at(span, row), lane % 4);
        let of_half = at + lane / 8 * 4;
        let half_at = |at: usize| f16::from_le_bytes([self.bytes[at], self.bytes[at + 1]]).to_f32();
        let step =
            |which: usize| half_at(self.layout.steps_at(self.columns, span, row) + 2 * which);
        let byte = |at: usize| f32::from(self.bytes[at]);
        let nibble = |at: usize| f32::from(self.bytes[at + group / 2] >> (group % 2 * 4) & 15);
        let around_zero = |scale: f32| (scale, -f32::from(kind.zero()) * scale);
        match kind.scaling() {
            Scaling::PowerOfTwo => {
                let high_byte = u32::from(self.bytes[at + FLOAT_SCALE_PLACES[group]]);
                around_zero(half(high_byte << 8) / FLOAT_SCALE_GAIN)
            }
            Scaling::Scale => around_zero(half_at(at + 2 * group)),
            Scaling::ScaleAndOffset => (half_at(at + 4 * group), half_at(at + 4 * group + 2)),
            Scaling::Wide => (f32::from_bits(self.word(at)), 0.0),
            Scaling::Nested => (
                byte(at + 2 * group) * step(0),
                byte(at + 2 * group + 1) * step(1),
            ),
            Scaling::NestedNibbles => (nibble(of_half) * step(0), nibble(of_half + 2) * step(1)),
            Scaling::NestedSigned => around_zero((byte(at + group) - 128.0) * step(0)),
            Scaling::NestedHalves => around_zero((byte(of_half + group) - 128.0) * step(0)),
            Scaling::NestedOdd => around_zero((2.0 * nibble(at) + 1.0) * step(0) / GRID_GAIN),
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
