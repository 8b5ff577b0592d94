//! The twins' matrix product. For several rows it is blocked, so that a weight is widened once and
//! each load serves several sums.

use rayon::prelude::*;

use crate::model::quant::number::Number;

/// A thread takes at least this many multiplications at a time.
pub(super) const WORK_PER_TASK: usize = 1 << 16;
/// A block's sums fill 12 of AVX2's 16 registers, and its operands the rest.
const BLOCK_OUTPUTS: usize = 4;
const BLOCK_ROWS: usize = 3;
const LANES: usize = 8;
/// The weight rows that are widened together, and stay in the cache while the input passes.
const PANEL_OUTPUTS: usize = 16;

/// The dot product of each of `weights` with each of `input`, as `[output][row]`. Both yield
/// slices of one length, a multiple of 8. There is a row, and the outputs are a multiple of 16.
pub(super) fn multiply<'a, W: Number, I: Number>(
    weights: &[&[W]],
    input: impl Iterator<Item = &'a [I]>,
) -> Vec<f32> {
    let widen = |row: &[I]| Vec::from_iter(row.iter().map(|x| x.widen()));
    let input: Vec<Vec<f32>> = input.map(widen).collect();
    let (rows, columns) = (input.len(), input[0].len());
    let mut sums = vec![0.0; weights.len() * rows];
    (sums.par_chunks_mut(PANEL_OUTPUTS * rows))
        .zip(weights.par_chunks(PANEL_OUTPUTS))
        .with_min_len(WORK_PER_TASK.div_ceil(PANEL_OUTPUTS * rows * columns.max(1)))
        .for_each_init(Vec::new, |widened, (sums, weights)| match &input[..] {
            [row] => (sums.iter_mut().zip(weights)).for_each(|(sum, it)| *sum = dot(it, row)),
            _ => {
                widen_panel(weights, widened);
                multiply_panel(widened, &input, sums);
            }
        });
    sums
}

fn widen_panel<W: Number>(weights: &[&[W]], widened: &mut Vec<f32>) {
    widened.clear();
    for row in weights {
        widened.extend(row.iter().map(|x| x.widen()));
    }
}

/// As [`multiply`], for 16 rows of weights that lie end to end.
pub(super) fn multiply_panel(widened: &[f32], input: &[Vec<f32>], sums: &mut [f32]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn wide(widened: &[f32], input: &[Vec<f32>], sums: &mut [f32]) {
            panel_in_blocks::<true>(widened, input, sums);
        }
        // SAFETY: the processor has AVX2 and FMA.
        return unsafe { wide(widened, input, sums) };
    }
    panel_in_blocks::<false>(widened, input, sums);
}

/// Without `FMA`, a fused product would be a slow library call.
#[inline(always)]
fn mul_add<const FMA: bool>(a: f32, b: f32, c: f32) -> f32 {
    if FMA { a.mul_add(b, c) } else { a * b + c }
}

#[inline(always)]
fn panel_in_blocks<const FMA: bool>(widened: &[f32], input: &[Vec<f32>], sums: &mut [f32]) {
    let (rows, columns) = (input.len(), input[0].len());
    for top in (0..rows).step_by(BLOCK_ROWS) {
        // A last block that is short repeats the last row.
        let row = |r: usize| (top + r).min(rows - 1);
        let x = std::array::from_fn(|r| input[row(r)].as_chunks().0);
        for first in (0..PANEL_OUTPUTS).step_by(BLOCK_OUTPUTS) {
            let w = std::array::from_fn(|n| widened[(first + n) * columns..].as_chunks().0);
            for (n, lanes) in block::<FMA>(w, x).iter().enumerate() {
                for (r, lanes) in lanes.iter().enumerate() {
                    sums[(first + n) * rows + row(r)] = lanes.iter().sum();
                }
            }
        }
    }
}

#[inline(always)]
fn block<const FMA: bool>(
    w: [&[[f32; LANES]]; BLOCK_OUTPUTS],
    x: [&[[f32; LANES]]; BLOCK_ROWS],
) -> [[[f32; LANES]; BLOCK_ROWS]; BLOCK_OUTPUTS] {
    let len = x[0].len();
    let (w, x) = (w.map(|it| &it[..len]), x.map(|it| &it[..len]));
    let mut sums = [[[0.0; LANES]; BLOCK_ROWS]; BLOCK_OUTPUTS];
    for k in 0..len {
        for (sums, w) in sums.iter_mut().zip(w) {
            for (sums, x) in sums.iter_mut().zip(x) {
                let (a, b) = (w[k], x[k]);
                for lane in 0..LANES {
                    sums[lane] = mul_add::<FMA>(a[lane], b[lane], sums[lane]);
                }
            }
        }
    }
    sums
}

/// The dot product of two slices whose length is a multiple of 8, summed in a fixed order.
fn dot<N: Number>(stored: &[N], x: &[f32]) -> f32 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide<N: Number>(stored: &[N], x: &[f32]) -> f32 {
            dot_in_lanes(stored, x)
        }
        // SAFETY: the processor has AVX2.
        return unsafe { wide(stored, x) };
    }
    dot_in_lanes(stored, x)
}

#[inline(always)]
fn dot_in_lanes<N: Number>(stored: &[N], x: &[f32]) -> f32 {
    const LANES: usize = 32;
    let ((blocks, rest), (x_blocks, x_rest)) =
        (stored.as_chunks::<LANES>(), x.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (block, x) in blocks.iter().zip(x_blocks) {
        for lane in 0..LANES {
            sums[lane] += block[lane].widen() * x[lane];
        }
    }
    let tail = rest.iter().zip(x_rest).map(|(a, b)| a.widen() * b);
    sums.iter().sum::<f32>() + tail.sum::<f32>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_numbers_multiply_exactly_for_any_count_of_rows() {
        let matrix = |rows: usize, seed: usize| -> Vec<Vec<f32>> {
            let element = |at: usize| ((at * at + seed) % 13) as f32 - 6.0;
            let row = |row: usize| (40 * row..40 * (row + 1)).map(element).collect();
            (0..rows).map(row).collect()
        };
        let weights = matrix(32, 1);
        let slices: Vec<&[f32]> = weights.iter().map(Vec::as_slice).collect();
        for input in (1..=7).map(|rows| matrix(rows, 5)) {
            let exact = |w: &Vec<f32>, x: &Vec<f32>| w.iter().zip(x).map(|(a, b)| a * b).sum();
            let each = weights
                .iter()
                .flat_map(|w| input.iter().map(move |x| exact(w, x)));
            let expected: Vec<f32> = each.collect();
            assert_eq!(multiply(&slices, input.iter().map(Vec::as_slice)), expected);
        }
    }
}
