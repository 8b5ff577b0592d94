//! The tiling of the fused product with a quantised matrix.

use super::Target;
use super::products::{HOPPER_MULTIPROCESSORS, SHARED_BYTES};
use crate::model::kernels::choose::MOST_EXPERTS;
use crate::model::kernels::fused_linear::{Method, Tiling};
use crate::model::kernels::structs::Unit;
use crate::model::quant::blocks::BlockType;
use crate::model::quant::packing::{Layout, Packing, SPAN, STRIP};

/// With this many outputs, a matrix fills the device several times over.
pub(super) const LONG: usize = 8192;
/// Of a multiprocessor.
pub(super) const NVIDIA_REGISTERS: usize = 1 << 16;

impl Target {
    /// The unit that multiplies `rows` rows, or `None` for dot instructions. NVIDIA has none of
    /// those for f16, and takes even one row on its matrix units.
    pub(super) fn packed_unit(&self, rows: usize) -> Option<Unit> {
        self.unit
            .filter(|unit| *unit == Unit::Mma || (rows > 1 && !self.flushes_f16))
    }

    /// Matrices of one shape and one layout all get the same tile, whatever that layout is.
    pub(super) fn packed(&self, packing: Packing, rows: usize, shape: [usize; 2]) -> Tiling {
        let (unit, [outputs, columns]) = (self.packed_unit(rows), shape);
        let (spans, bits) = (columns / SPAN, packing.most_bits());
        // Two strips read the inputs half as often, but need enough outputs to fill the device. On
        // RDNA 3 a lane holds a whole row's span, so one strip is all that fits.
        let is_cdna = self.wave == 64;
        let is_wide =
            rows > 1 && (outputs >= LONG || (rows > 8 && outputs >= LONG / 2 && !is_cdna));
        let takes_two = is_wide && unit.is_some_and(|it| it != Unit::Wmma3);
        let strips = 1 + usize::from(takes_two && packing.is_aligned_to(2));
        let teams = if packing.apart { 2 } else { 1 };
        let (most_threads, mut depth, registers) = match rows {
            1 if self.unit == Some(Unit::Mma) => one_row_on_nvidia(outputs, spans, packing),
            // CDNA's waves are twice as wide, and an MI300X has 1,216 SIMDs to fill. A span of one row takes
            // few registers there, so a matrix that is not long keeps 32 in flight, as on NVIDIA.
            _ if is_cdna && outputs >= LONG => (256, 2, 128),
            _ if is_cdna => (512, if rows == 1 { 4 } else { 2 }, 128),
            _ if outputs >= LONG => (128, 2, 128),
            _ => (if outputs > 2048 { 256 } else { 512 }, 2, 128),
        };
        // A run of f16 among the others needs these, though it holds one span at a time.
        let has_halves = packing.layouts().any(|it| it == Layout::F16);
        let registers = registers.max(if has_halves { 80 } else { 0 });
        // A router has so few blocks that its time is that of one wave's turns.
        let is_router = rows == 1 && outputs <= MOST_EXPERTS && unit == Some(Unit::Mma);
        if (bits > 8 && !is_router) || rows > 16 || unit == Some(Unit::Wmma3) {
            depth = 1;
        }

        let tile = teams * strips * STRIP;
        let fitting = SHARED_BYTES / (rows * (tile + 4) * size_of::<f32>());
        let team_waves = (spans.next_power_of_two())
            .min(most_threads / self.wave / teams)
            .clamp(2, 1 << fitting.ilog2());
        let threads = teams * team_waves * self.wave;
        let wave_spans = spans.div_ceil(team_waves);
        if is_cdna {
            // A short last turn loads as much as a full one.
            depth = wave_spans.div_ceil(wave_spans.div_ceil(depth));
        }
        Tiling {
            threads,
            tile,
            depth: depth.min(wave_spans),
            resident: match self.unit {
                Some(Unit::Mma) => (NVIDIA_REGISTERS / registers / threads).clamp(1, 16),
                _ => 1,
            },
            loads_ahead: rows == 1,
            method: Method::Packed {
                unit,
                teams,
                is_long: outputs >= LONG,
            },
        }
    }
}

/// The most threads in a block, its depth, and a thread's registers. A matrix that is not long has
/// all its blocks on the device at once, so that it is on its way before the kernel ahead ends.
fn one_row_on_nvidia(outputs: usize, spans: usize, packing: Packing) -> (usize, usize, usize) {
    let (bits, is_plain) = (
        packing.most_bits(),
        packing == Packing::uniform(Layout::Blocks(BlockType::Q4_0)),
    );
    match (outputs / STRIP).div_ceil(HOPPER_MULTIPROCESSORS) {
        3 if spans >= 48 => (256, if is_plain { 3 } else { 2 }, 80),
        // In these two, a deeper block holds all its weights before the kernel ahead ends.
        2 if bits == 4 && spans <= 48 => (256, 6, 128),
        3..=7 if bits == 4 && (17..=24).contains(&spans) => (256, 3, 64),
        _ if outputs >= LONG => (128, 2, if bits == 4 { 64 } else { 80 }),
        1 => (512, 2, 128),
        2 => (256, 4, 128),
        _ if bits == 8 => (256, 2, 80),
        _ => (128, 4, 128),
    }
}
