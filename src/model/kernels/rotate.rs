//! `kernels/rotate.hip`, and the twin of `rotate_and_store` in `kernels/prelude.hip`.

use half::f16;

use super::arguments::arguments;
use super::epilogue::rotation;
use super::matmul::add_splits;
use super::number::Number;
use super::source::{KernelSource, Recipe, hip};
use super::{PAGE_TOKENS, Row, Sizes};
use crate::cpu::Call;

const THREADS: usize = 256;

arguments! {
    rows: "const Row*",
    sums: "const float*",
    splits: "u32",
    /// May be null.
    bias: "const float*",
    /// May be null.
    gains: "const float*",
    turns: "const Pair*",
    queries: "float*",
    cache: "u16*",
}

/// The threads that share a head, up to four pairs each.
fn lanes(sizes: Sizes) -> usize {
    sizes.head_size.div_ceil(8).next_power_of_two()
}

pub(in crate::model) fn grid(sizes: Sizes, rows: usize) -> [usize; 3] {
    let threads = sizes.joined_heads() * lanes(sizes);
    [threads.div_ceil(THREADS), rows, 1]
}

pub(super) fn source(sizes: Sizes) -> KernelSource {
    let recipe = Recipe {
        threads: THREADS,
        defines: vec![("LANES", lanes(sizes))],
        ..Recipe::new("rotate", hip!("rotate"), PARAMETERS)
    };
    recipe.build(sizes, move |call| twin(sizes, call))
}

fn twin(sizes: Sizes, call: &Call) {
    let (count, size, pitch) = (call.grid().y as usize, sizes.head_size, sizes.joined_pitch);
    let splits = call.value::<u32>(AT.splits) as usize;
    // SAFETY: the launch passes buffers of the shapes that the kernel states.
    let (rows, sums, bias, gains) = unsafe {
        (
            Row::live(call.slice(AT.rows, count)),
            call.slice::<f32>(AT.sums, splits * count * pitch),
            super::optional(call, AT.bias, pitch),
            super::optional(call, AT.gains, 2 * size),
        )
    };
    let at = rotation::Named {
        turns: AT.turns,
        queries: AT.queries,
        cache: AT.cache,
    };
    for (index, &row) in rows.iter().enumerate() {
        let mut joined = vec![0.0; pitch];
        add_splits(&mut joined, bias, sums, index, count);
        if let Some(gains) = gains {
            let heads = joined.chunks_mut(size).take(sizes.heads + sizes.kv_heads);
            for (head, elements) in heads.enumerate() {
                let square = elements.iter().map(|x| x * x).sum::<f32>() / size as f32;
                let scale = (square + sizes.epsilon).sqrt().recip();
                let gains = &gains[if head < sizes.heads { 0 } else { size }..];
                for (x, gain) in elements.iter_mut().zip(gains) {
                    *x *= scale * gain;
                }
            }
        }
        // SAFETY: the launch passes turns, queries and a cache that cover its rows.
        unsafe { rotate_and_store(sizes, call, &at, index, row, &joined) };
    }
}

/// Rotates the `joined` heads of row `index`, and stores them as queries and in the cache.
///
/// # Safety
/// The call's arguments `at` those positions cover this row.
pub(super) unsafe fn rotate_and_store(
    sizes: Sizes,
    call: &Call,
    at: &rotation::Named<usize>,
    index: usize,
    row: Row,
    joined: &[f32],
) {
    let (heads, kv_heads, pitch) = (sizes.heads, sizes.kv_heads, sizes.head_pitch);
    let (pairs, place) = (sizes.head_size / 2, row.place as usize);
    let (page, offset) = (place / PAGE_TOKENS, place % PAGE_TOKENS);
    // SAFETY: the caller vouches for these three distinct buffers.
    let (turns, queries, cache) = unsafe {
        (
            &call.slice::<[f32; 2]>(at.turns, (index + 1) * pairs)[index * pairs..],
            call.slice_mut::<f32>(at.queries, (index + 1) * heads * pitch),
            call.slice_mut::<f16>(at.cache, sizes.cache_index(page + 1, 0, 0)),
        )
    };
    let each = joined.chunks(sizes.head_size).take(sizes.joined_heads());
    for (head, elements) in each.enumerate() {
        let pairs = elements.as_chunks().0.iter().zip(turns);
        let turned = pairs.flat_map(|(&[a, b], &[cos, sin])| match head < heads + kv_heads {
            true => [a * cos - b * sin, b * cos + a * sin],
            false => [a, b],
        });
        if let Some(cached) = head.checked_sub(heads) {
            let key = sizes.cache_index(page, offset, cached % kv_heads);
            let to = cache[key + cached / kv_heads * pitch..].iter_mut();
            to.zip(turned).for_each(|(to, x)| *to = f16::narrow(x));
        } else {
            let to = &mut queries[(index * heads + head) * pitch..];
            to.iter_mut().zip(turned).for_each(|(to, x)| *to = x);
        }
    }
}
