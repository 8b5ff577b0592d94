//! Chooses each kernel's tiling from its shape and the device's architecture.
//!
//! The constants were tuned on an NVIDIA H200. AMD targets take the same rules, scaled to their
//! wave size, registers and shared memory; they have not been timed.

use super::matmul::STEP_COLUMNS;
use super::product::{Method, Tiling};
use super::source::Pipeline;
use super::{Attention, Epilogue, Matmul, Product, Sizes, Unit};
use crate::model::checkpoint::DType;

/// Under the 48 KiB that a kernel can declare on every GPU.
const SHARED_BYTES: usize = 44 << 10;
const MAX_SPLITS: usize = 64;
const MAX_COLUMN_SPLITS: usize = 8;
/// A split of a product's columns takes at least this many steps, to pay for adding it up.
const LEAST_SPLIT_STEPS: usize = 4;
/// Past this, flash attention's sums and queries do not fit in the registers.
const LARGEST_FLASH_HEAD: usize = 128;
/// An MI300X's, which tiles for CDNA are sized to fill.
const CDNA_COMPUTE_UNITS: usize = 304;

/// What of a device shapes the kernels. Their code follows from the architecture's name alone, so
/// they can be compiled where there is no GPU; the multiprocessors only size grids.
#[derive(Clone, Copy, Debug)]
pub(in crate::model) struct Target {
    wave: usize,
    unit: Option<Unit>,
    is_hopper: bool,
    /// The matrix units of gfx90a take an f16 below 2^-14 for zero.
    flushes_f16: bool,
    compute_units: usize,
}

impl Target {
    pub fn new(arch: &str, wave_size: u32, multiprocessors: u32) -> Self {
        let sm = arch
            .strip_prefix("sm_")
            .and_then(|number| number.parse::<u32>().ok());
        let unit = match arch {
            "gfx90a" | "gfx942" | "gfx950" => Some(Unit::Mfma),
            _ if arch.starts_with("gfx110") || arch.starts_with("gfx115") => Some(Unit::Wmma3),
            _ if arch.starts_with("gfx120") => Some(Unit::Wmma4),
            _ => sm.filter(|sm| *sm >= 80).map(|_| Unit::Mma),
        };
        // On RDNA, HIP counts a pair of compute units as one multiprocessor.
        let is_rdna = arch.starts_with("gfx") && wave_size == 32;
        Self {
            wave: (wave_size as usize).max(32),
            unit,
            is_hopper: sm == Some(90),
            flushes_f16: arch == "gfx90a",
            compute_units: multiprocessors as usize * if is_rdna { 2 } else { 1 },
        }
    }

    fn is_amd_with_units(&self) -> bool {
        self.unit.is_some_and(|unit| unit != Unit::Mma)
    }

    fn unit_for(&self, sizes: Sizes, rows: usize) -> Option<Unit> {
        self.unit
            .filter(|_| rows > 1 && sizes.weight_type != DType::F32)
    }

    /// Whether a decode step of `rows` rows takes the products with fused epilogues. They make five
    /// nodes a layer and not eight, which counts for more on AMD, where launches do not overlap.
    pub fn fuses(&self, sizes: Sizes, rows: usize) -> bool {
        match self.unit_for(sizes, rows) {
            // Their inputs are not yet normalised, and may be tiny.
            Some(_) if self.flushes_f16 && sizes.weight_type == DType::F16 => false,
            Some(_) if self.is_amd_with_units() => rows <= 64,
            _ => rows <= 32,
        }
    }

    /// The type in which products read the rows of a step.
    pub fn input(&self, sizes: Sizes, rows: usize) -> DType {
        self.unit_for(sizes, rows)
            .map_or(DType::F32, |_| sizes.weight_type)
    }

    /// A product of `rows` rows with an `[outputs, columns]` matrix, with no bias and no norm.
    pub fn product(
        &self,
        sizes: Sizes,
        rows: usize,
        epilogue: Epilogue,
        [outputs, columns]: [usize; 2],
    ) -> Product {
        let tiling = match self.unit_for(sizes, rows) {
            Some(unit) => self.gemm(unit, rows, outputs, columns),
            None => self.gemv(sizes, columns),
        };
        Product {
            epilogue,
            rows,
            outputs,
            columns,
            input: self.input(sizes, rows),
            bias: false,
            parts: 0,
            tiling,
        }
    }

    fn gemv(&self, sizes: Sizes, columns: usize) -> Tiling {
        let groups = columns / 8;
        let lanes = (groups / 3).next_power_of_two().clamp(self.wave, 512);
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
            resident: 1024 / threads,
            method: Method::Gemv { lanes, loads },
        }
    }

    fn gemm(&self, unit: Unit, rows: usize, outputs: usize, columns: usize) -> Tiling {
        let slices = columns / 32;
        // A wider tile reads the inputs less often, but needs enough outputs to fill the device.
        let wide = outputs >= 8192 || (outputs >= 3072 && rows >= 32);
        let narrow = unit == Unit::Mfma && outputs / 8 <= CDNA_COMPUTE_UNITS;
        let tile = match (wide, narrow) {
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
            method: Method::Gemm { unit, pass_rows },
        }
    }

    /// A product of `rows` rows, a multiple of 64 and past that of 128, with `outputs` weight rows.
    pub fn matmul(&self, sizes: Sizes, rows: usize, outputs: usize, gated: bool) -> Matmul {
        let plain = Matmul {
            input: self.input(sizes, rows),
            gated,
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
            // A wider tile reads less for each sum, but needs enough outputs to fill the device.
            // All but the widest leave shared memory for two blocks.
            let (width, stages) = match rows / tile_rows * outputs {
                _ if rows == 64 => (64, 6),
                ..8192 => (64, 4),
                8192..16384 => (128, 3),
                _ => (256, 4),
            };
            (width, tile_rows / 16, tile_rows / 16, stages)
        } else if unit == Unit::Mma {
            (128, tile_rows / 32, tile_rows / 16, 3)
        } else {
            (128, 4, 8, 1)
        };
        Matmul {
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
    pub fn column_splits(&self, matmul: &Matmul, rows: usize, shape: [usize; 2]) -> usize {
        let [down, across, _] = matmul.grid(rows, shape[0], 1);
        let most = (shape[1] / STEP_COLUMNS / LEAST_SPLIT_STEPS).clamp(1, MAX_COLUMN_SPLITS);
        (matmul.resident * self.compute_units / (down * across)).clamp(1, most)
    }

    /// Attention for `rows` rows of different sequences, of up to `context` tokens.
    pub fn decode_attention(&self, sizes: Sizes, rows: usize, context: usize) -> Attention {
        let plain = self.plain_attention(sizes, rows, context);
        let Some(unit) = self.flash_unit(sizes).filter(|_| rows >= 64) else {
            return plain;
        };
        // One wave has all the queries, and the others only bring keys and values.
        let (threads, stages) = if unit == Unit::Mma { (64, 3) } else { (256, 1) };
        Attention {
            heads: Self::heads_per_block(sizes, 16),
            keys: 32,
            threads,
            resident: 2,
            merges: context > 1024,
            pipeline: Some(Pipeline {
                unit,
                wgmma: false,
                stages,
            }),
            ..plain
        }
    }

    /// Attention for a step that reads prompts.
    pub fn prefill_attention(&self, sizes: Sizes, rows: usize) -> Attention {
        let plain = Attention {
            merges: false,
            ..self.plain_attention(sizes, rows, usize::MAX)
        };
        let Some(unit) = self.flash_unit(sizes) else {
            return plain;
        };
        let is_small = sizes.head_pitch <= 64;
        let (waves, keys, stages, resident) = match unit {
            Unit::Mma if is_small => (8, 64, 3, 2),
            Unit::Mma => (4, 64, 2, 2),
            _ => (8, 32, 1, 1),
        };
        let heads = Self::heads_per_block(sizes, 16);
        Attention {
            heads,
            tokens: 16 * waves / heads,
            keys,
            threads: waves * self.wave,
            resident,
            pipeline: Some(Pipeline {
                unit,
                wgmma: self.is_hopper,
                stages,
            }),
            ..plain
        }
    }

    fn flash_unit(&self, sizes: Sizes) -> Option<Unit> {
        self.unit.filter(|_| sizes.head_pitch <= LARGEST_FLASH_HEAD)
    }

    /// The most query heads of one KV head, up to `most`, that share out evenly.
    fn heads_per_block(sizes: Sizes, most: usize) -> usize {
        let group = sizes.heads / sizes.kv_heads;
        let heads = (1..=most).rfind(|heads| group.is_multiple_of(*heads));
        heads.unwrap_or(1)
    }

    fn plain_attention(&self, sizes: Sizes, rows: usize, context: usize) -> Attention {
        // With little to read, more blocks beat sharing each key among the heads of its group.
        let (most_heads, keys) = match rows {
            _ if rows.saturating_mul(context) <= 1024 => (1, 4),
            1 => (2, 8),
            _ => (4, 2),
        };
        Attention {
            input: self.input(sizes, rows),
            heads: Self::heads_per_block(sizes, most_heads),
            tokens: 1,
            keys,
            threads: 256,
            resident: 2,
            merges: context > 256 && rows <= 2 * MAX_SPLITS,
            pipeline: None,
        }
    }

    /// Into how many parts to cut a context of up to `context` tokens, to fill the device.
    pub fn context_splits(
        &self,
        attention: &Attention,
        sizes: Sizes,
        rows: usize,
        context: usize,
    ) -> usize {
        if !attention.merges {
            return 1;
        }
        if attention.pipeline.is_some() {
            // The rows fill the device, but one long sequence must not hold up the rest.
            return context.div_ceil(1024).min(8);
        }
        let blocks = rows * sizes.heads / attention.heads;
        let most = (4 * MAX_SPLITS / rows).min(MAX_SPLITS);
        let filling = (attention.resident * self.compute_units / blocks).clamp(1, most);
        let span = attention.threads / Attention::lanes(sizes) * attention.keys;
        context.div_ceil(span).min(filling)
    }
}
