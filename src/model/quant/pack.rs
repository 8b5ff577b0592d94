//! Writes a strip from the rows of stored tensors.

use half::f16;

use super::packing::{FLOAT_SCALE_GAIN, FLOAT_SCALE_PLACES, Layout, PLANE_BYTES, SPAN};
use crate::model::quant::blocks::{BlockType, GROUP, Group, Scaling};
use crate::model::quant::{Format, Tensor};

const GROUPS: usize = SPAN / GROUP;

/// Writes row number `row` of a strip that began as zeros. If `stored` is not yet in the layout's
/// type, it is converted. What nothing writes stands for weights of zero.
pub(crate) fn pack_row(
    layout: Layout,
    columns: usize,
    row: usize,
    stored: Tensor<'_>,
    strip: &mut [u8],
) {
    let mut writer = RowWriter {
        layout,
        columns,
        row,
        strip,
    };
    match layout {
        Layout::F16 => writer.halves(&stored.to_f32()),
        Layout::Blocks(kind) if stored.format == Format::Blocks(kind) => {
            for at in 0..kind.groups_in(stored.bytes) {
                writer.group(kind, at, &kind.group(stored.bytes, at));
            }
        }
        Layout::Blocks(kind) => {
            for (at, values) in stored.to_f32().chunks(GROUP).enumerate() {
                writer.group(kind, at, &kind.quantize(values));
            }
        }
    }
}

struct RowWriter<'a> {
    layout: Layout,
    columns: usize,
    row: usize,
    strip: &'a mut [u8],
}

impl RowWriter<'_> {
    /// Adds the bits of `value` to the word at byte `at`.
    #[inline]
    fn put(&mut self, at: usize, value: u32) {
        let word = &mut self.strip[at..at + 4].as_chunks_mut().0[0];
        *word = (u32::from_le_bytes(*word) | value).to_le_bytes();
    }

    /// Where a quarter of group number `index` is in the first plane.
    #[inline]
    fn word_at(&self, index: usize, quarter: usize) -> usize {
        let record = index / GROUPS * self.layout.record_bytes();
        record + 16 * (4 * self.row + quarter) + 4 * (index % GROUPS)
    }

    fn halves(&mut self, values: &[f32]) {
        for (column, value) in values.iter().enumerate() {
            let at = self.word_at(column / GROUP, column / 8 % 4) + column % 8 / 2 * PLANE_BYTES;
            let bits = u32::from(f16::from_f32(*value).to_bits());
            self.put(at, bits << (column % 2 * 16));
        }
    }

    #[inline]
    fn group(&mut self, kind: BlockType, index: usize, group: &Group) {
        let (span, place) = (index / GROUPS, index % GROUPS);
        let (record, high_bits) = (span * self.layout.record_bytes(), kind.bits() % 4);
        for (quarter, codes) in group.codes.as_chunks().0.iter().enumerate() {
            let (codes, at) = (u64::from_le_bytes(*codes), self.word_at(index, quarter));
            if kind.bits() == 8 {
                self.put(at, codes as u32);
                self.put(at + PLANE_BYTES, (codes >> 32) as u32);
                continue;
            }
            self.put(at, nibbles(codes));
            if high_bits > 0 {
                let item = record + PLANE_BYTES + 4 * high_bits * (4 * self.row + quarter);
                let bit = place * high_bits;
                self.put(item + bit / 4 * 4, nibbles(codes >> 4) << (bit % 4));
            }
        }

        let scales = self.layout.scales_at(span, self.row);
        let pair = |a: f16, b: f16| u32::from(a.to_bits()) | u32::from(b.to_bits()) << 16;
        let ([step, offset], [a, b]) = (group.steps, group.multiples);
        let steps_at = self.layout.steps_at(self.columns, span, self.row);
        match kind.scaling() {
            Scaling::FloatCodes => {
                let stored = f16::from_f32(step.to_f32() * FLOAT_SCALE_GAIN);
                self.strip[scales + FLOAT_SCALE_PLACES[place]] = stored.to_le_bytes()[1];
            }
            Scaling::Scale => {
                self.strip[scales + 2 * place..][..2].copy_from_slice(&step.to_le_bytes());
            }
            Scaling::ScaleAndOffset => self.put(scales + 4 * place, pair(step, -offset)),
            Scaling::Nested => {
                self.strip[scales + 2 * place..][..2].copy_from_slice(&[a, b]);
                self.put(steps_at, pair(step, -offset));
            }
            Scaling::NestedHalves => {
                self.strip[scales + place] = a ^ 0x80;
                self.strip[scales + GROUPS + place] = b ^ 0x80;
                self.put(steps_at, pair(step, step));
            }
        }
    }
}

/// The low nibbles of eight bytes: those of the even bytes, and then those of the odd.
#[inline]
fn nibbles(bytes: u64) -> u32 {
    let of_even = |bytes: u64| {
        let spread = bytes & 0x000f_000f_000f_000f;
        let pairs = spread | spread >> 12;
        (pairs & 0xff | pairs >> 24 & 0xff00) as u32
    };
    of_even(bytes) | of_even(bytes >> 8) << 16
}
