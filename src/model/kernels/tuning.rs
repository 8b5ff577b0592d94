//! Chooses each kernel's tiling from its shape and the device's architecture.
//!
//! The constants were tuned on an NVIDIA H200. AMD targets take the same rules, scaled to their
//! wave size, registers and shared memory. They were checked against the machine code, and never timed.

mod attention;
mod delta;
mod experts;
mod few_rows;
mod packed;
mod products;

use super::Sizes;
use super::structs::Unit;
use crate::model::quant::DType;

/// The kernels that take to the matrix units together, or do without them together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Family {
    Products,
    Attention,
    Delta,
}

/// What of a device shapes the kernels. Their code follows from the architecture's name alone, so
/// they can be compiled where there is no GPU; the multiprocessors only size grids.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub wave: usize,
    unit: Option<Unit>,
    is_hopper: bool,
    /// The matrix units of gfx90a take an f16 below 2^-14 for zero.
    flushes_f16: bool,
    compute_units: usize,
    /// For each [`Family`], whether it must keep off the matrix units.
    is_barred: [bool; 3],
}

impl Target {
    pub fn new(arch: &str, wave_size: u32, multiprocessors: u32) -> Self {
        let sm = arch
            .strip_prefix("sm_")
            .and_then(|number| number.parse::<u32>().ok());
        // gfx908 has matrix units too, but not the bf16 instruction that the kernels use.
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
            is_barred: [false; 3],
        }
    }

    /// Keeps `family` off the matrix units. The products take the others with them, since they
    /// decide the type of a step's rows.
    pub fn barring(mut self, family: Family) -> Self {
        self.is_barred[family as usize] = true;
        self.for_family(Family::Products)
    }

    /// What chooses the kernels of `family`.
    pub fn for_family(mut self, family: Family) -> Self {
        if self.is_barred[family as usize] {
            (self.unit, self.is_hopper) = (None, false);
        }
        self
    }

    fn unit_for(&self, sizes: Sizes, rows: usize) -> Option<Unit> {
        self.unit
            .filter(|_| rows > 1 && sizes.weight_type != DType::F32)
    }

    pub fn has_matrix_units(&self, sizes: Sizes) -> bool {
        self.unit_for(sizes, 2).is_some()
    }

    /// Whether its steps of a few rows have tilings of their own.
    pub fn has_few_rows_tilings(&self) -> bool {
        self.unit == Some(Unit::Mma)
    }

    /// The type in which products read the rows of a step.
    pub fn input(&self, sizes: Sizes, rows: usize) -> DType {
        match sizes.is_packed || self.unit_for(sizes, rows).is_some() {
            true => sizes.weight_type,
            false => DType::F32,
        }
    }
}
