//! A strip in AVX2 registers, without which a quantised model is slower than its bf16 form.
//!
//! A vector is half of a row's span in one plane: two quarters of four groups.

mod vectors;

use std::arch::x86_64::*;
use std::ops::Range;

use bytemuck::{cast, pod_read_unaligned as read};

use self::vectors::{floats, pairs, scale_and_offset};
use super::{LANES, Strip};
use crate::model::quant::blocks::BlockType;
use crate::model::quant::packing::{Layout, SPAN, STRIP};

/// What becomes of a strip's weights.
pub(super) enum Use<'a> {
    /// They are stored here, row after row.
    Widen(&'a mut [f32]),
    /// They meet a group of input rows, and each sum is stored here as `[weight row][input row]`,
    /// with so many elements from one weight row to the next. Not for f16 or FP8 weights.
    Multiply(&'a Group, &'a mut [f32], usize),
}

/// The input rows that share one unpacking of the weights.
pub(super) const GROUP_ROWS: usize = 8;
/// With more input rows, it is faster to widen the weights once.
pub(super) const MOST_ROWS: usize = 32;

/// Up to [`GROUP_ROWS`] rows of inputs that were f16, as `[span][half][row]`.
pub(super) struct Group {
    rows: usize,
    inputs: Vec<Inputs>,
}

impl Group {
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn new(rows: &[Vec<f32>]) -> Self {
        let starts = (0..rows[0].len()).step_by(SPAN).flat_map(|at| [at, at + 8]);
        let each = starts.flat_map(|at| rows.iter().map(move |row| Inputs::new(&row[at..])));
        Self {
            rows: rows.len(),
            inputs: each.collect(),
        }
    }
}

pub(super) fn is_available() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c")
}

/// A layout as a type, so that the loops are compiled for each.
trait Fixed {
    const LAYOUT: Layout;
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn unpack(strip: Strip<'_>, spans: Range<usize>, to: Use<'_>) {
    macro_rules! fixed {
        ($layout:expr) => {{
            struct It;
            impl Fixed for It {
                const LAYOUT: Layout = $layout;
            }
            unpack_as::<It>(strip, spans, to)
        }};
    }
    macro_rules! each {
        ($($kind:ident)*) => {
            match strip.layout {
                Layout::F16 => fixed!(Layout::F16),
                $(Layout::Blocks(BlockType::$kind) => fixed!(Layout::Blocks(BlockType::$kind)),)*
            }
        };
    }
    each!(Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K MXFP4 IQ4_NL IQ4_XS IQ3_S IQ3_XXS FP8)
}

#[target_feature(enable = "avx2,fma,f16c")]
fn unpack_as<F: Fixed>(strip: Strip<'_>, spans: Range<usize>, mut to: Use<'_>) {
    let (layout, mut partial) = (F::LAYOUT, [[_mm256_setzero_ps(); STRIP]; GROUP_ROWS]);
    for (index, span) in spans.clone().enumerate() {
        let record = &strip.bytes[span * layout.record_bytes()..][..layout.record_bytes()];
        let steps = &strip.bytes[layout
            .steps_at(strip.columns, span, 0)
            .min(strip.bytes.len())..];
        // The processor does not foresee the jumps between a record's planes.
        for line in record.chunks(64) {
            let ahead = line.as_ptr().wrapping_add(2 * record.len());
            #[allow(unused_unsafe, reason = "Rust 1.89 has it as an unsafe function")]
            // SAFETY: a prefetch is only a hint, and faults on no address.
            unsafe {
                _mm_prefetch::<_MM_HINT_T0>(ahead.cast())
            };
        }
        match &mut to {
            Use::Widen(widened) => {
                for (row, half) in (0..2 * STRIP).map(|at| (at / 2, at % 2)) {
                    let to = &mut widened[(row * spans.len() + index) * SPAN..][..SPAN];
                    let (scale, offset) = scale_and_offset::<F>(record, steps, row, half);
                    for (at, pair) in pairs::<F>(record, row, half).into_iter().enumerate() {
                        for (k, codes) in (2 * at..).zip(floats::<F>(pair)) {
                            let weights: [f32; 8] = cast(_mm256_fmadd_ps(codes, scale, offset));
                            to[k * LANES + 8 * half..][..8].copy_from_slice(&weights);
                        }
                    }
                }
            }
            Use::Multiply(group, ..) => {
                for half in 0..2 {
                    let inputs = &group.inputs[(2 * index + half) * group.rows..][..group.rows];
                    let mut add = |row: usize, inputs: &[Inputs]| {
                        let (scale, offset) = scale_and_offset::<F>(record, steps, row, half);
                        let codes = pairs::<F>(record, row, half);
                        for (x, partial) in inputs.iter().zip(&mut partial) {
                            let sum = _mm256_mul_ps(offset, x.sum);
                            let sum = _mm256_fmadd_ps(scale, dot(codes, x.pairs), sum);
                            partial[row] = _mm256_fmadd_ps(sum, x.unit, partial[row]);
                        }
                    };
                    match *inputs {
                        // A single row stays in registers.
                        [x] => (0..STRIP).for_each(|row| add(row, &[x])),
                        _ => (0..STRIP).for_each(|row| add(row, inputs)),
                    }
                }
            }
        }
    }
    if let Use::Multiply(group, sums, pitch) = to {
        for (input_row, partial) in partial[..group.rows].iter().enumerate() {
            for (row, lanes) in partial.iter().enumerate() {
                sums[row * pitch + input_row] = cast::<_, [f32; 8]>(*lanes).iter().sum();
            }
        }
    }
}

/// Each lane's eight inputs as 16-bit multiples of its own unit, which halves the instructions. An
/// f16 is exact unless it is under a sixteenth of its lane's largest. A NaN makes the unit infinite.
#[derive(Clone, Copy)]
struct Inputs {
    pairs: [__m256i; 4],
    unit: __m256,
    /// Of the multiples.
    sum: __m256,
}

impl Inputs {
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn new(input: &[f32]) -> Self {
        let x = |k: usize| -> __m256 { read(bytemuck::cast_slice(&input[k * LANES..][..8])) };
        let mut power: __m256i = cast(_mm256_set1_ps(f32::EPSILON * f32::EPSILON));
        for k in 0..8 {
            power = _mm256_max_epi32(
                power,
                _mm256_and_si256(cast(x(k)), _mm256_set1_epi32(0xff << 23)),
            );
        }
        let unit = _mm256_mul_ps(cast(power), _mm256_set1_ps(1.0 / 16384.0));
        let inverse = _mm256_div_ps(_mm256_set1_ps(1.0), unit);
        let multiple = |k| _mm256_cvtps_epi32(_mm256_mul_ps(x(k), inverse));
        let pair =
            |k| _mm256_blend_epi16::<0xaa>(multiple(k), _mm256_slli_epi32::<16>(multiple(k + 1)));
        let pairs = [pair(0), pair(2), pair(4), pair(6)];
        let sum = dot(pairs, [_mm256_set1_epi16(1); 4]);
        Self { pairs, unit, sum }
    }
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn dot(a: [__m256i; 4], b: [__m256i; 4]) -> __m256 {
    let two = |at: usize| {
        _mm256_add_epi32(
            _mm256_madd_epi16(a[at], b[at]),
            _mm256_madd_epi16(a[at + 1], b[at + 1]),
        )
    };
    _mm256_cvtepi32_ps(_mm256_add_epi32(two(0), two(2)))
}
