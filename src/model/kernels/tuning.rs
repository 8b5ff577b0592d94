//! Chooses each kernel's tiling from its shape and the device's architecture.
//!
//! The constants were tuned on an NVIDIA H200. AMD targets take the same rules, scaled to their
//! wave size and registers; they have not been timed.

use super::product::{Method, Tiling, Unit};
use super::{Attention, Epilogue, Product, Sizes};
use crate::model::checkpoint::DType;

/// Under the 48 KiB that a kernel can declare on every GPU.
const SHARED_BYTES: usize = 44 << 10;
const MAX_SPLITS: usize = 64;

/// What of a device shapes the code. It follows from the architecture's name alone, so kernels can
/// be compiled where there is no GPU.
#[derive(Clone, Copy, Debug)]
pub(in crate::model) struct Target {
    wave: usize,
    unit: Option<Unit>,
}

impl Target {
    pub fn new(arch: &str, wave_size: u32) -> Self {
        let sm = arch
            .strip_prefix("sm_")
            .and_then(|number| number.parse::<u32>().ok());
        let unit = match arch {
            "gfx90a" | "gfx942" | "gfx950" => Some(Unit::Mfma),
            _ if arch.starts_with("gfx110") || arch.starts_with("gfx115") => Some(Unit::Wmma3),
            _ if arch.starts_with("gfx120") => Some(Unit::Wmma4),
            _ => sm.filter(|sm| *sm >= 80).map(|_| Unit::Mma),
        };
        let wave = (wave_size as usize).max(32);
        Self { wave, unit }
    }

    /// Matrix units take bf16 only: the inputs are not yet normalised, and could overflow an f16.
    fn unit_for(&self, sizes: Sizes, rows: usize) -> Option<Unit> {
        self.unit
            .filter(|_| rows > 1 && sizes.weight_type == DType::Bf16)
    }

    /// The type in which products read the rows of a step.
    pub fn input(&self, sizes: Sizes, rows: usize) -> DType {
        self.unit_for(sizes, rows)
            .map_or(DType::F32, |_| DType::Bf16)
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
        let tile = if wide { 32 } else { 16 };
        let depth = if unit == Unit::Wmma3 { 1 } else { 64 / tile };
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

    /// Attention for `rows` rows of up to `context` tokens.
    pub fn attention(&self, sizes: Sizes, rows: usize, context: usize) -> Attention {
        let group = sizes.heads / sizes.kv_heads;
        // With little to read, more blocks beat sharing each key among the heads of its group.
        let (most_heads, keys) = match rows {
            _ if rows * context <= 1024 => (1, 4),
            1 => (2, 8),
            _ => (4, 2),
        };
        let heads = (1..=most_heads).rfind(|heads| group.is_multiple_of(*heads));
        Attention {
            input: self.input(sizes, rows),
            heads: heads.unwrap_or(1),
            keys,
            threads: 256,
            resident: 2,
            merges: context > 256 && Attention::max_splits(rows) > 1,
        }
    }
}

impl Attention {
    /// Into how many parts to cut a context of up to `context` tokens, to fill the device.
    pub fn splits(
        &self,
        sizes: Sizes,
        rows: usize,
        context: usize,
        multiprocessors: usize,
    ) -> usize {
        let blocks = rows * sizes.heads / self.heads;
        let filling = (self.resident * multiprocessors / blocks).clamp(1, Self::max_splits(rows));
        if self.merges {
            context.div_ceil(self.span(sizes)).min(filling)
        } else {
            1
        }
    }

    pub fn max_splits(rows: usize) -> usize {
        (4 * MAX_SPLITS / rows).min(MAX_SPLITS)
    }
}
