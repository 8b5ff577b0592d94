//! The codes and the scales of one vector of a record, in each layout.

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned as read};

use super::Fixed;
use crate::model::kernels::cpu::strip::codes;
use crate::model::quant::blocks::{CURVE_LEVELS, Coding, FLOAT_LEVELS, Scaling};
use crate::model::quant::grids::{GRID, GRID_GAIN, SMALL_GRID_START};
use crate::model::quant::packing::{FLOAT_SCALE_GAIN, FLOAT_SCALE_PLACES, Layout, PLANE_BYTES};

/// The first and the second of each lane's pair.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn floats<F: Fixed>(pairs: __m256i) -> [__m256; 2] {
    let (first, second) = (
        _mm256_and_si256(pairs, _mm256_set1_epi32(0xffff)),
        _mm256_srli_epi32::<16>(pairs),
    );
    if !F::LAYOUT.has_halves() {
        return [_mm256_cvtepi32_ps(first), _mm256_cvtepi32_ps(second)];
    }
    let sorted = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(first, second));
    let [first, second]: [__m128i; 2] = cast(sorted);
    [_mm256_cvtph_ps(first), _mm256_cvtph_ps(second)]
}

/// Each lane's eight codes, in pairs of 16 bits.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn pairs<F: Fixed>(record: &[u8], row: usize, half: usize) -> [__m256i; 4] {
    let (bits, vector) = (F::LAYOUT.bits(), 2 * row + half);
    let plane =
        |plane: usize| -> __m256i { read(&record[plane * PLANE_BYTES + 32 * vector..][..32]) };
    let low_bytes = |words| _mm256_and_si256(words, _mm256_set1_epi16(0xff));
    let of_bytes = |first, last| {
        let order = _mm256_broadcastsi128_si256(cast([
            0u8, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15,
        ]));
        let (a, b) = (
            _mm256_shuffle_epi8(first, order),
            _mm256_shuffle_epi8(last, order),
        );
        [
            low_bytes(a),
            _mm256_srli_epi16::<8>(a),
            low_bytes(b),
            _mm256_srli_epi16::<8>(b),
        ]
    };
    let in_halves = |words, mask: u16| _mm256_and_si256(words, _mm256_set1_epi16(mask as i16));
    let (layout, item) = (F::LAYOUT, 2 * vector);
    match (layout.coding(), bits) {
        (_, 16) => return [plane(0), plane(1), plane(2), plane(3)],
        (Coding::Float8, _) => {
            let next = |words| {
                let sign = in_halves(_mm256_slli_epi16::<1>(words), 0x8000);
                _mm256_or_si256(sign, in_halves(_mm256_slli_epi16::<7>(words), 0x3f80))
            };
            let (a, b) = (plane(0), plane(1));
            return [in_halves(a, 0xbf80), next(a), in_halves(b, 0xbf80), next(b)];
        }
        (_, 8) => return of_bytes(plane(0), plane(1)),
        (Coding::LargeGrid | Coding::SmallGrid, _) => {
            let levels = |last| on_grid::<F>(record, item, last);
            return of_bytes(levels(0), levels(1));
        }
        (_, ..4) => {
            let of = |item| codes::narrow(layout, record, item);
            let words = cast([of(item), of(item + 1)]);
            let pair = |at: usize| {
                let shift = _mm_cvtsi32_si128((at * bits) as i32);
                in_halves(_mm256_srl_epi16(words, shift), (1 << bits) - 1)
            };
            return [pair(0), pair(1), pair(2), pair(3)];
        }
        _ => {}
    }
    let masked = |words, mask: u8| _mm256_and_si256(words, _mm256_set1_epi8(mask as i8));
    let (mut even, mut odd) = (
        masked(plane(0), 15),
        masked(_mm256_srli_epi32::<4>(plane(0)), 15),
    );
    let look_up = |levels: [u8; 16], codes| {
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(levels)), codes)
    };
    match layout.coding() {
        Coding::Curve => return of_bytes(look_up(CURVE_LEVELS, even), look_up(CURVE_LEVELS, odd)),
        Coding::Float4 => (even, odd) = (look_up(FLOAT_LEVELS, even), look_up(FLOAT_LEVELS, odd)),
        _ => {}
    }
    if bits > 4 {
        let stored = &record[PLANE_BYTES + 8 * (bits - 4) * vector..];
        let (words, spread, shifts) = match bits {
            5 => (
                cast([read::<u64>(&stored[..8]), 0]),
                [0, 0, 0, 0, 1, 1, 1, 1],
                [0, 1, 2, 3, 0, 1, 2, 3],
            ),
            _ => (
                read(&stored[..16]),
                [0, 0, 1, 1, 2, 2, 3, 3],
                [0, 2, 0, 2, 0, 2, 0, 2],
            ),
        };
        let words = _mm256_permutevar8x32_epi32(_mm256_zextsi128_si256(words), cast(spread));
        let (high, mask) = (_mm256_srlv_epi32(words, cast(shifts)), (1 << bits) - 16);
        even = _mm256_or_si256(even, masked(_mm256_slli_epi32::<4>(high), mask));
        odd = _mm256_or_si256(odd, masked(high, mask));
    }
    [
        low_bytes(even),
        low_bytes(odd),
        _mm256_srli_epi16::<8>(even),
        _mm256_srli_epi16::<8>(odd),
    ]
}

/// The levels of each lane's first or last four weights, as bytes, in `item` and the next.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn on_grid<F: Fixed>(record: &[u8], item: usize, last: i32) -> __m256i {
    let field = |words, shifts: [i32; 8], mask| {
        _mm256_and_si256(
            _mm256_srlv_epi32(words, cast(shifts)),
            _mm256_set1_epi32(mask),
        )
    };
    let low = _mm256_cvtepu16_epi32(read(&record[8 * item..][..16]));
    let start = match F::LAYOUT.coding() {
        Coding::LargeGrid => {
            let ninth: u16 = read(&record[F::LAYOUT.ninth_bits_at(item / 4, item % 4)..][..2]);
            let ninth = _mm256_set1_epi32(i32::from(ninth) << 8 >> last);
            field(ninth, [0, 2, 4, 6, 8, 10, 12, 14], 256)
        }
        _ => _mm256_set1_epi32(SMALL_GRID_START as i32),
    };
    let numbers = _mm256_add_epi32(start, field(low, [8 * last; 8], 255));
    // SAFETY: each number is at most 255 more than 0, 256 or 512, and the grid has 768 points.
    let points = unsafe { _mm256_i32gather_epi32::<4>(GRID.as_ptr().cast(), numbers) };
    let [a, b] = read::<[u32; 2]>(&record[F::LAYOUT.high_at(item)..][..8]).map(|it| it >> last);
    let negative = field(
        cast([[a; 4], [b; 4]]),
        [0, 2, 4, 6, 0, 2, 4, 6],
        0x0101_0101,
    );
    let signs = _mm256_or_si256(_mm256_slli_epi32::<7>(negative), _mm256_set1_epi8(1));
    _mm256_xor_si256(_mm256_sign_epi8(points, signs), _mm256_set1_epi8(i8::MIN))
}

/// What each lane's codes are multiplied by, and what is then added.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn scale_and_offset<F: Fixed>(
    record: &[u8],
    steps: &[u8],
    row: usize,
    half: usize,
) -> (__m256, __m256) {
    let Layout::Blocks(kind) = F::LAYOUT else {
        return (_mm256_set1_ps(1.0), _mm256_setzero_ps());
    };
    let stored = &record[F::LAYOUT.scales_at(0, row)..];
    let step = || _mm256_cvtph_ps(_mm_set1_epi16(read(&steps[2 * row..][..2])));
    let steps = || _mm256_cvtph_ps(_mm_set1_epi32(read(&steps[4 * row..][..4])));
    let nibbles = |word, shifts: [i32; 8]| {
        let shifted = _mm256_srlv_epi32(_mm256_set1_epi32(word), cast(shifts));
        _mm256_cvtepi32_ps(_mm256_and_si256(shifted, _mm256_set1_epi32(15)))
    };
    let widened = |bytes| _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(bytes));
    let around_zero = |scale| {
        (
            scale,
            _mm256_mul_ps(scale, _mm256_set1_ps(-f32::from(kind.zero()))),
        )
    };
    let apart = |pairs| {
        let scales = _mm256_permutevar8x32_ps(pairs, cast([0, 2, 4, 6, 0, 2, 4, 6]));
        (
            scales,
            _mm256_permutevar8x32_ps(pairs, cast([1, 3, 5, 7, 1, 3, 5, 7])),
        )
    };
    match kind.scaling() {
        Scaling::PowerOfTwo => {
            // A place of 128 gives zero.
            let places = [FLOAT_SCALE_PLACES.map(|it| [128, it as u8]); 2];
            let halves = _mm_shuffle_epi8(_mm_set1_epi32(read(&stored[..4])), cast(places));
            around_zero(_mm256_mul_ps(
                _mm256_cvtph_ps(halves),
                _mm256_set1_ps(1.0 / FLOAT_SCALE_GAIN),
            ))
        }
        Scaling::Scale => around_zero(_mm256_cvtph_ps(_mm_set1_epi64x(read(&stored[..8])))),
        Scaling::ScaleAndOffset => apart(_mm256_cvtph_ps(read(&stored[..16]))),
        Scaling::Nested => apart(_mm256_mul_ps(
            widened(_mm_set1_epi64x(read(&stored[..8]))),
            steps(),
        )),
        Scaling::Wide => (_mm256_set1_ps(read(&stored[..4])), _mm256_setzero_ps()),
        Scaling::NestedNibbles => {
            let multiples = nibbles(
                read(&stored[4 * half..][..4]),
                [0, 16, 4, 20, 8, 24, 12, 28],
            );
            apart(_mm256_mul_ps(multiples, steps()))
        }
        Scaling::NestedSigned | Scaling::NestedHalves => {
            let own = 4 * half % F::LAYOUT.scale_bytes();
            let multiples = widened(_mm_set1_epi32(read(&stored[own..][..4])));
            let signed = _mm256_sub_ps(multiples, _mm256_set1_ps(128.0));
            around_zero(_mm256_mul_ps(signed, step()))
        }
        Scaling::NestedOdd => {
            let multiples = nibbles(read::<u16>(&stored[..2]).into(), [0, 4, 8, 12, 0, 4, 8, 12]);
            let (two, one) = (
                _mm256_set1_ps(2.0 / GRID_GAIN),
                _mm256_set1_ps(1.0 / GRID_GAIN),
            );
            around_zero(_mm256_mul_ps(_mm256_fmadd_ps(multiples, two, one), step()))
        }
    }
}
