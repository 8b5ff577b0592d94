//! The tilings of dense products of a few rows on NVIDIA, which are to take little longer than one row.
//!
//! A few rows leave registers for loading their inputs ahead. Beyond that, what counts is that a
//! short matrix has all its blocks on the device at once, and a long one many waves.

use super::Target;
use super::packed::{LONG, NVIDIA_REGISTERS};
use super::products::HOPPER_MULTIPROCESSORS;
use crate::model::kernels::Sizes;
use crate::model::kernels::epilogue::Epilogue;
use crate::model::kernels::fused_linear::{FusedLinear, Method, Tiling};
use crate::model::kernels::structs::Unit;
use crate::model::quant::packing::{Layout, Packing, SPAN, STRIP};

const WAVE: usize = 32;

impl Target {
    /// A product of `rows` rows with an `[outputs, columns]` matrix, with no bias and no norm.
    pub fn fused_linear(
        &self,
        sizes: Sizes,
        rows: usize,
        epilogue: Epilogue,
        packing: Option<Packing>,
        shape: [usize; 2],
    ) -> FusedLinear {
        let mut product = self.any_fused_linear(sizes, rows, epilogue, packing, shape);
        let few_rows = match packing {
            _ if self.unit_for(sizes, rows) != Some(Unit::Mma) => None,
            Some(packing) => few_rows_packed(packing, rows, shape),
            None => few_rows_gemm(rows, shape),
        };
        product.tiling = few_rows.unwrap_or(product.tiling);
        product
    }
}

/// How many tiles the busiest multiprocessor gets.
fn share(outputs: usize, tile: usize) -> usize {
    (outputs / tile).div_ceil(HOPPER_MULTIPROCESSORS)
}

/// Whether a multiprocessor would get two strips. As one block, they read the inputs once.
fn pairs_strips(outputs: usize) -> bool {
    share(outputs, STRIP) == 2
}

fn few_rows_gemm(rows: usize, [outputs, columns]: [usize; 2]) -> Option<Tiling> {
    let (tile, depth) = (STRIP << usize::from(pairs_strips(outputs)), 4);
    let most_waves = match share(outputs, tile) == 1 || columns > 8192 {
        true => 16,
        false => 8,
    };
    let waves = (columns / 32).div_ceil(depth).next_power_of_two();
    let waves = waves.clamp(2, most_waves);
    (rows == 8).then_some(Tiling {
        threads: waves * WAVE,
        tile,
        depth,
        resident: 16 / waves,
        loads_ahead: true,
        method: Method::Gemm {
            unit: Unit::Mma,
            pass_rows: rows,
        },
    })
}

fn few_rows_packed(packing: Packing, rows: usize, shape: [usize; 2]) -> Option<Tiling> {
    let [outputs, columns] = shape;
    let (spans, bits) = (columns / SPAN, packing.most_bits());
    let is_pair = pairs_strips(outputs) && !packing.apart && packing.is_aligned_to(2);
    let teams = 1 + usize::from(packing.apart);
    let tile = (teams + usize::from(is_pair)) * STRIP;
    let (most_waves, depth, registers) = match share(outputs, tile) {
        // A second span is worth its registers only if the block then holds all its weights.
        1 if is_pair && (rows > 8 || spans > 32) => (16, 1, 128),
        1 => (16, 2, 128),
        2 => (8, 2, 128),
        3 => (8, if bits == 4 { 2 } else { 1 }, 80),
        _ if spans > 32 => (8, 1, if bits == 4 { 64 } else { 80 }),
        _ => (4 * teams, 1, 72),
    };
    // A span of f16 fills the registers that several quantised ones do.
    let (depth, registers) = match packing.layouts().any(|it| it == Layout::F16) {
        true => (1, registers.max(80)),
        false => (depth, registers),
    };
    let team_waves = spans.next_power_of_two().clamp(2, most_waves / teams);
    let threads = teams * team_waves * WAVE;
    (rows == 8 || (rows == 16 && is_pair)).then_some(Tiling {
        threads,
        tile,
        depth: depth.min(spans.div_ceil(team_waves)),
        resident: NVIDIA_REGISTERS / registers / threads,
        loads_ahead: true,
        method: Method::Packed {
            unit: Some(Unit::Mma),
            teams,
            is_long: outputs >= LONG,
        },
    })
}
