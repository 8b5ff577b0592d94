//! `kernels/rowwise/randomise.hip`, and the counter-based generator of `kernels/common/random.hip`.

use rayon::prelude::*;

use super::Sizes;
use super::arguments::arguments;
use super::source::{KernelSource, Recipe};
use crate::cpu::Call;
use crate::model::quant::number::{Number, with_number};

/// SplitMix64's finaliser.
fn scramble(x: u64) -> u64 {
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

/// The value at `counter` of the stream that `seed` names.
pub(crate) fn random_bits(seed: u64, counter: u64) -> u32 {
    let step = counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (scramble(scramble(seed).wrapping_add(step)) >> 32) as u32
}

/// A row of the matrix that the kernel makes, before it is rounded.
pub(crate) fn row(seed: u64, bound: f32, row: usize, columns: usize) -> impl Iterator<Item = f32> {
    (row * columns..(row + 1) * columns)
        .map(move |at| random_bits(seed, at as u64) as i32 as f32 / (1u32 << 31) as f32 * bound)
}

arguments! {
    weights: "Weight::Stored*",
    rows: "u64",
    columns: "u64",
    pitch: "u64",
    seed: "u64",
    bound: "float",
}

pub(super) fn source(sizes: Sizes) -> KernelSource {
    let recipe = Recipe {
        overlap: false,
        ..Recipe::new("randomise", "rowwise/randomise.hip", PARAMETERS)
    };
    recipe.build(
        sizes,
        move |call| with_number!(sizes.weight_type, W => twin::<W>(call)),
    )
}

fn twin<W: Number>(call: &Call) {
    let [rows, columns, pitch]: [usize; 3] =
        [AT.rows, AT.columns, AT.pitch].map(|at| call.value(at));
    let (seed, bound): (u64, f32) = (call.value(AT.seed), call.value(AT.bound));
    // SAFETY: the launch passes the shape of the matrix that it names.
    let weights = unsafe { call.slice_mut::<W>(AT.weights, rows * pitch) };
    weights
        .par_chunks_mut(pitch)
        .enumerate()
        .for_each(|(index, weights)| {
            for (weight, value) in weights.iter_mut().zip(row(seed, bound, index, columns)) {
                *weight = W::narrow(value);
            }
        });
}
