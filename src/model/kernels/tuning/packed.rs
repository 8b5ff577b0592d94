//! The tiling of the fused product with a quantised matrix.

use super::Target;
use super::products::SHARED_BYTES;
use crate::model::kernels::packing::{SPAN, STRIP};
use crate::model::kernels::product::{Method, Tiling};
use crate::model::kernels::{Packing, Unit};

impl Target {
    /// The unit that multiplies `rows` rows, or `None` for dot instructions. NVIDIA has none of
    /// those for f16, and takes even one row on its matrix units.
    pub(super) fn packed_unit(&self, rows: usize) -> Option<Unit> {
        self.unit
            .filter(|unit| *unit == Unit::Mma || (rows > 1 && !self.flushes_f16))
    }

    /// Of matrices with one layout and one shape, it gives all the same tile, whatever that layout.
    pub(super) fn packed(&self, packing: Packing, rows: usize, shape: [usize; 2]) -> Tiling {
        let (unit, [outputs, columns]) = (self.packed_unit(rows), shape);
        let (spans, bits) = (columns / SPAN, packing.most_bits());
        let is_long = outputs >= 8192;
        // Two strips read the inputs half as often, but need enough outputs to fill the device.
        let wants_two = unit.is_some()
            && unit != Some(Unit::Wmma3)
            && rows > 1
            && (is_long || outputs >= 4096 && rows > 8);
        let mut strips = if wants_two && packing.is_aligned_to(2) {
            2
        } else {
            1
        };
        let mut teams = if packing.apart { 2 } else { 1 };
        let mut most = if is_long {
            128
        } else if outputs > 2048 {
            256
        } else {
            512
        };
        let mut depth = if bits > 8 || unit == Some(Unit::Wmma3) || rows > 16 {
            1
        } else {
            2
        };
        let mut registers = if rows == 1 && bits <= 6 { 64 } else { 128 };
        let mut prefetch = 0;
        // KNOBS
        let role = if outputs > 65536 {
            "H"
        } else if is_long {
            "G"
        } else if outputs > columns {
            "Q"
        } else if outputs == columns {
            "O"
        } else {
            "D"
        };
        if let Ok(text) = std::env::var(format!("K{role}")) {
            let v: Vec<usize> = text.split(',').map(|it| it.parse().unwrap()).collect();
            (most, teams, strips, depth, registers, prefetch) =
                (v[0], v[1], v[2], v[3], v[4], v[5]);
        }
        let tile = teams * strips * STRIP;
        let fitting = SHARED_BYTES / (rows * (tile + 4) * size_of::<f32>());
        let team_waves = (spans.next_power_of_two())
            .min(most / self.wave / teams)
            .clamp(1, 1 << fitting.ilog2());
        let threads = teams * team_waves * self.wave;
        Tiling {
            threads,
            tile,
            depth: depth.min(spans.div_ceil(team_waves)),
            resident: if self.unit == Some(Unit::Mma) {
                (65536 / registers / threads).clamp(1, 16)
            } else {
                1
            },
            method: Method::Packed {
                unit,
                teams,
                prefetch,
            },
        }
    }
}
