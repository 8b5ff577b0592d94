//! Writes a strip from the rows of stored tensors.

use half::f16;

use super::packing::{FLOAT_SCALE_GAIN, FLOAT_SCALE_PLACES, Layout, PLANE_BYTES, SPAN};
use crate::model::quant::blocks::{BlockType, Coding, GROUP, Group, Scaling};
use crate::model::quant::{Format, Tensor, fp8};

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
        for quarter in 0..4 {
            self.codes(kind, index, quarter, group);
        }
        self.scales(kind, index, group);
    }

    #[inline]
    fn codes(&mut self, kind: BlockType, index: usize, quarter: usize, group: &Group) {
        let (record, place) = (index / GROUPS * self.layout.record_bytes(), index % GROUPS);
        let (item, at) = (4 * self.row + quarter, self.word_at(index, quarter));
        let high = record + self.layout.high_at(item);
        let narrow = [record + 8 * item, record + 8 * item + 4, high];
        let bytes: [u8; 8] = group.codes.as_chunks().0[quarter];
        let codes = u64::from_le_bytes(bytes);
        match (kind.coding(), kind.bits()) {
            (Coding::Curve, _) => self.put(at, (codes | codes >> 28) as u32),
            (Coding::Float8, _) => {
                for (column, code) in bytes.into_iter().enumerate() {
                    let bits = u32::from(fp8::half_bits(code));
                    let bits = [bits, bits >> 1 & 0x4000 | bits >> 7 & 127][column / 2 % 2];
                    self.put(at + column / 4 * PLANE_BYTES, bits << (column % 2 * 16));
                }
            }
            (Coding::LargeGrid | Coding::SmallGrid, _) => {
                for last in 0..2 {
                    let [low, top] = group.points[2 * quarter + last].to_le_bytes();
                    let (bit, levels) = (2 * place + last, (codes >> (32 * last)) as u32);
                    self.strip[narrow[0] + bit] = low;
                    self.put(high, (!levels >> 7 & 0x0101_0101) << bit);
                    if kind.coding() == Coding::LargeGrid {
                        self.strip[record + self.layout.ninth_bits_at(self.row, quarter)] |=
                            top << bit;
                    }
                }
            }
            (_, 2) => self.put(narrow[place / 2], fields(bytes, 2) << (place % 2 * 8)),
            (_, 3) if place < 3 => self.put(narrow[place], fields(bytes, 3)),
            (_, 3) => {
                for (nibble, at) in narrow.into_iter().enumerate() {
                    self.put(at, fields(bytes, 3) << (12 - 4 * nibble) & 0xf000_f000);
                }
            }
            (_, 8) => {
                self.put(at, codes as u32);
                self.put(at + PLANE_BYTES, (codes >> 32) as u32);
            }
            (_, bits) => {
                self.put(at, nibbles(codes));
                if bits > 4 {
                    let bit = place * (bits - 4);
                    self.put(high + bit / 4 * 4, nibbles(codes >> 4) << (bit % 4));
                }
            }
        }
    }

    #[inline]
    fn scales(&mut self, kind: BlockType, index: usize, group: &Group) {
        let (span, place) = (index / GROUPS, index % GROUPS);
        let (at, size) = (
            self.layout.scales_at(span, self.row),
            self.layout.scale_bytes(),
        );
        let ([step, offset], [a, b]) = (group.steps, group.multiples);
        let steps = [step.to_le_bytes(), (-offset).to_le_bytes()];
        let (steps, scales) = (steps.as_flattened(), &mut self.strip[at..at + size]);
        let halves = scales.chunks_mut(4).zip([a, b]);
        match kind.scaling() {
            Scaling::PowerOfTwo => {
                let stored = f16::from_f32(step.to_f32() * FLOAT_SCALE_GAIN);
                scales[FLOAT_SCALE_PLACES[place]] = stored.to_le_bytes()[1];
            }
            Scaling::Scale => scales[2 * place..][..2].copy_from_slice(&steps[..2]),
            Scaling::ScaleAndOffset => scales[4 * place..][..4].copy_from_slice(steps),
            Scaling::Wide => scales.copy_from_slice(&(group.wide_scale * fp8::GAIN).to_le_bytes()),
            Scaling::Nested => scales[2 * place..][..2].copy_from_slice(&[a, b]),
            Scaling::NestedSigned | Scaling::NestedHalves => {
                halves.for_each(|(to, own)| to[place] = own ^ 0x80);
            }
            Scaling::NestedNibbles => halves.for_each(|(to, own)| {
                to[place / 2] |= (own & 15) << (place % 2 * 4);
                to[2 + place / 2] |= (own >> 4) << (place % 2 * 4);
            }),
            Scaling::NestedOdd => {
                halves.for_each(|(to, own)| to[place / 2] |= own << (place % 2 * 4))
            }
        }
        let (at, size) = (
            self.layout.steps_at(self.columns, span, self.row),
            self.layout.step_bytes(),
        );
        self.strip[at..at + size].copy_from_slice(&steps[..size]);
    }
}

/// Eight codes of so many bits: the even ones in the low half, and the odd in the high.
#[inline]
fn fields(codes: [u8; 8], bits: usize) -> u32 {
    let field = |at: usize| u32::from(codes[at]) << (at / 2 * bits + at % 2 * 16);
    (0..8).map(field).sum()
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
