//! The codes of one lane, in the layouts that do not give each lane a word of its own.

use crate::model::quant::blocks::Coding;
use crate::model::quant::grids::{GRID, SMALL_GRID_START};
use crate::model::quant::packing::Layout;

/// The words of an item with two or three bits to a code.
#[inline(always)]
fn words(layout: Layout, record: &[u8], item: usize) -> [u32; 3] {
    let word = |at: usize| u32::from_le(bytemuck::pod_read_unaligned(&record[at..at + 4]));
    let third = match layout.high_words() {
        0 => 0,
        _ => word(layout.high_at(item)),
    };
    [word(8 * item), word(8 * item + 4), third]
}

/// For each group of such an item, a word whose halves have its even and its odd codes in order.
#[inline(always)]
pub(super) fn narrow(layout: Layout, record: &[u8], item: usize) -> [u32; 4] {
    let [a, b, c] = words(layout, record, item);
    let top = |word: u32| word >> 12 & 0x000f_000f;
    match layout.bits() {
        2 => [a, a >> 8, b, b >> 8],
        _ => [a, b, c, top(a) | top(b) << 4 | top(c) << 8],
    }
}

/// For each group of an item on a grid, the levels of its first or its last four weights, as bytes.
#[inline(always)]
pub(super) fn on_grid(layout: Layout, record: &[u8], item: usize, last: usize) -> [u32; 4] {
    let [a, b, signs] = words(layout, record, item);
    std::array::from_fn(|group| {
        let at = 2 * group + last;
        let start = match layout.coding() {
            Coding::LargeGrid => {
                usize::from(record[layout.ninth_bits_at(item / 4, item % 4)] >> at & 1) << 8
            }
            _ => SMALL_GRID_START,
        };
        let point = GRID[start + usize::from([a, b][at / 4].to_le_bytes()[at % 4])];
        let negative = signs >> at & 0x0101_0101;
        ((point | 0x8080_8080) ^ (negative * 255)) + negative
    })
}
