//! The tilings of the fused and the tiled products.

use super::Target;
use crate::model::kernels::Sizes;
use crate::model::kernels::epilogue::Epilogue;
use crate::model::kernels::fused_linear::{FusedLinear, Method, Tiling};
use crate::model::kernels::gate::Activation;
use crate::model::kernels::source::Pipeline;
use crate::model::kernels::structs::Unit;
use crate::model::kernels::tiled_linear::{STEP_COLUMNS, TiledLinear};
use crate::model::quant::DType;
use crate::model::quant::packing::Packing;

/// Under the 48 KiB that a kernel can declare on every GPU.
pub(super) const SHARED_BYTES: usize = 44 << 10;
const MAX_COLUMN_SPLITS: usize = 8;
/// A split of a product's columns takes at least this many steps, to pay for adding it up.
const LEAST_SPLIT_STEPS: usize = 4;
/// An MI300X's, which tiles for CDNA are sized to fill.
const CDNA_COMPUTE_UNITS: usize = 304;
/// An H100's and an H200's.
pub(super) const HOPPER_MULTIPROCESSORS: usize = 132;
/// What a tile costs beyond its products, counted in outputs.
const TILE_OVERHEAD: usize = 12;

impl Target {
    /// Whether a decode step of `rows` rows takes the products with fused epilogues. They make five
    /// nodes a layer and not eight, which counts for more on AMD, where launches do not overlap.
    pub fn fuses(&self, sizes: Sizes, rows: usize) -> bool {
        if sizes.is_packed {
            return rows <= self.packed_unit(rows).map_or(16, |_| 32);
        }
        match self.unit_for(sizes, rows) {
            // Their inputs are not yet normalised, and may be tiny.
            Some(_) if self.flushes_f16 && sizes.weight_type == DType::F16 => false,
            Some(unit) if unit != Unit::Mma => rows <= 64,
            // There a large model takes 64 rows unfused in less time than 32 fused.
            Some(_) if self.is_hopper && sizes.hidden >= 2048 => rows <= 16,
            _ => rows <= 32,
        }
    }

    /// As [`fused_linear`](Self::fused_linear), in a tiling that suits experts too.
    pub(super) fn any_fused_linear(
        &self,
        sizes: Sizes,
        rows: usize,
        epilogue: Epilogue,
        packing: Option<Packing>,
        shape @ [outputs, columns]: [usize; 2],
    ) -> FusedLinear {
        let tiling = match (packing, self.unit_for(sizes, rows)) {
            (Some(packing), _) => self.packed(packing, rows, shape),
            (None, Some(unit)) => self.gemm(unit, rows, outputs, columns),
            (None, None) => self.gemv(sizes, columns),
        };
        FusedLinear {
            epilogue,
            rows,
            outputs,
            columns,
            routed: None,
            releases_late: false,
            packing,
            input: self.input(sizes, rows),
            bias: false,
            parts: 0,
            tiling,
        }
    }

    fn gemv(&self, sizes: Sizes, columns: usize) -> Tiling {
        let groups = columns / 8;
        let lanes = match groups {
            // A few more lanes save a second slab that would be nearly empty.
            2049..=2304 if sizes.weight_type != DType::F32 => {
                groups.div_ceil(4).next_multiple_of(self.wave)
            }
            _ => (groups / 3).next_power_of_two().clamp(self.wave, 512),
        };
        let loads = groups.div_ceil(lanes).min(4);
        let held = if sizes.weight_type == DType::F32 {
            4
        } else {
            8
        };
        let threads = lanes.max(256);
        // Outputs come in pairs, so a block takes two rows at least.
        let depth = usize::max(1 << (held / loads).clamp(1, 4).ilog2(), 2 * lanes / threads);
        Tiling {
            threads,
            tile: threads / lanes * depth,
            depth,
            resident: (1024 / threads).max(2),
            loads_ahead: true,
            method: Method::Gemv { lanes, loads },
        }
    }

    fn gemm(&self, unit: Unit, rows: usize, outputs: usize, columns: usize) -> Tiling {
        let slices = columns / 32;
        // A wider tile reads the inputs less often, but needs enough outputs to fill the device.
        let wide = outputs >= 8192 || (outputs >= 3072 && rows >= 32);
        let narrow = unit == Unit::Mfma && outputs / 8 <= CDNA_COMPUTE_UNITS;
        // On RDNA, a wide tile of 64 rows has no registers left for a last turn that is short.
        let spills = rows > 32
            && match unit {
                Unit::Wmma3 => !columns.is_multiple_of(512),
                Unit::Wmma4 => {
                    columns > 1024
                        && !columns.is_multiple_of(if outputs < 8192 { 1024 } else { 512 })
                }
                _ => false,
            };
        let tile = match (wide && !spills, narrow) {
            (true, _) => 32,
            (_, true) => 8,
            _ => 16,
        };
        let depth = match unit {
            Unit::Wmma3 => 1,
            Unit::Wmma4 if rows > 32 => 2,
            _ => 64 / tile.max(16),
        };
        let most = if outputs >= 8192 { 256 } else { 512 };
        let waves = slices
            .div_ceil(depth)
            .next_power_of_two()
            .clamp(2, most / self.wave);
        let resident = (16 / waves).max(1);
        let fitting = SHARED_BYTES / (waves * (tile + 4) * size_of::<f32>());
        let pass_rows = rows.min(1 << fitting.ilog2());
        Tiling {
            threads: waves * self.wave,
            tile,
            depth,
            resident,
            loads_ahead: false,
            method: Method::Gemm { unit, pass_rows },
        }
    }

    /// A product of `rows` rows, a multiple of 64 and past that of 128, with `outputs` weight rows.
    pub fn tiled_linear(
        &self,
        sizes: Sizes,
        rows: usize,
        packing: Option<Packing>,
        outputs: usize,
        gate: Option<Activation>,
    ) -> TiledLinear {
        let plain = TiledLinear {
            packing,
            input: self.input(sizes, rows),
            gate,
            routed: None,
            tile_rows: 64,
            tile_outputs: 64,
            threads: 256,
            waves_down: 1,
            resident: 2,
            pipeline: None,
        };
        let Some(unit) = self.unit_for(sizes, rows) else {
            return plain;
        };
        let tile_rows = rows.min(128);
        let (tile_outputs, waves_down, waves, stages) = if self.is_hopper {
            // The time that the last multiprocessor takes, in units of one output of a tile.
            let cost = |width: usize| {
                let tiles = rows / tile_rows * outputs.div_ceil(width);
                let splits = if gate.is_some() {
                    1
                } else {
                    (HOPPER_MULTIPROCESSORS / tiles).max(1)
                };
                (tiles * splits).div_ceil(HOPPER_MULTIPROCESSORS) * (width + TILE_OVERHEAD) / splits
            };
            // A wider tile reads less for each sum, but needs enough outputs to fill the device.
            // Up to 128, a tile leaves shared memory for two blocks.
            let (width, stages) = match rows / tile_rows * outputs {
                2048.. if rows == 64 && packing.is_some() => (128, 4),
                _ if rows == 64 => (64, 6),
                ..8192 => (64, 4),
                8192..16384 => (128, 3),
                _ if cost(192) < cost(256) => (192, 5),
                _ => (256, 4),
            };
            (width, tile_rows / 16, tile_rows / 16, stages)
        } else if unit == Unit::Mma {
            (128, tile_rows / 32, tile_rows / 16, 3)
        } else {
            (128, 4, 8, 1)
        };
        TiledLinear {
            tile_rows,
            tile_outputs,
            threads: waves * self.wave,
            waves_down,
            resident: if tile_outputs > 128 { 1 } else { 2 },
            pipeline: Some(Pipeline {
                unit,
                wgmma: self.is_hopper,
                stages,
            }),
            ..plain
        }
    }

    /// Into how many parts to cut the columns of a product, to fill the device.
    pub fn column_splits(&self, matmul: &TiledLinear, rows: usize, shape: [usize; 2]) -> usize {
        let [tiles, ..] = matmul.grid(rows, shape[0], 1);
        let most = (shape[1] / STEP_COLUMNS / LEAST_SPLIT_STEPS).clamp(1, MAX_COLUMN_SPLITS);
        (matmul.resident * self.compute_units / tiles).clamp(1, most)
    }
}
