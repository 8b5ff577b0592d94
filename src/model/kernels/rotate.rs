//! `kernels/attention/rotate.hip` and `head.hip`, and the twin of `rotate_and_store` in `cache.hip`.

use half::f16;

use super::arguments::{arguments, optional};
use super::source::{KernelSource, Recipe};
use super::tiled_linear::add_splits;
use super::{Heads, PAGE_TOKENS, Row, Sizes};
use crate::cpu::Call;
use crate::model::quant::number::Number;

const THREADS: usize = 256;

arguments! {
    rows: "const Row*",
    sums: "const float*",
    splits: "u32",
    /// May be null.
    bias: "const float*",
    /// May be null.
    gains: "const float*",
    rope: "const Pair*",
    queries: "float*",
    cache: "u16*",
}

/// A layer's heads, and where its rope starts among a row's cosines and sines.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rotation {
    pub heads: Heads,
    pub first_pair: usize,
    /// Whether values are normalised along with queries and keys.
    pub norms_values: bool,
}

impl Rotation {
    /// The threads that share a head. They are in one wave.
    fn lanes(self) -> usize {
        self.heads.size.div_ceil(8).next_power_of_two().min(32)
    }

    pub fn grid(self, rows: usize) -> [usize; 3] {
        let threads = self.heads.joined() * self.lanes();
        [threads.div_ceil(THREADS), rows, 1]
    }

    pub(super) fn defines(self) -> Vec<(&'static str, usize)> {
        [&self.heads.defines()[..], &self.own_defines()].concat()
    }

    /// Those that are not the heads'.
    pub(super) fn own_defines(self) -> [(&'static str, usize); 2] {
        [
            ("FIRST_PAIR", self.first_pair),
            ("NORMS_VALUES", self.norms_values.into()),
        ]
    }

    pub(super) fn source(self, sizes: Sizes) -> KernelSource {
        let recipe = Recipe {
            threads: THREADS,
            // Or the gains take a few registers too many. Only a huge head needs more.
            resident: if self.heads.size <= 256 { 4 } else { 1 },
            defines: [self.defines(), vec![("LANES", self.lanes())]].concat(),
            ..Recipe::new("rotate", "attention/rotate.hip", PARAMETERS)
        };
        recipe.build(sizes, move |call| {
            let at = [
                AT.rows, AT.sums, AT.bias, AT.gains, AT.rope, AT.queries, AT.cache,
            ];
            let (count, splits) = (call.grid().y as usize, call.value::<u32>(AT.splits));
            // SAFETY: the launch passes buffers of the shapes that the kernel states.
            unsafe { self.apply(sizes, call, at, count, splits as usize) }
        })
    }

    /// Does the kernel's work for `count` rows.
    ///
    /// # Safety
    /// The call has this kernel's buffers `at` those positions, in their order.
    pub(super) unsafe fn apply(
        self,
        sizes: Sizes,
        call: &Call,
        at: [usize; 7],
        count: usize,
        splits: usize,
    ) {
        let heads = self.heads;
        let (size, pitch) = (heads.size, heads.joined_pitch);
        let [rows, sums, bias, gains, at @ ..] = at;
        // SAFETY: the caller vouches for the buffers.
        let (rows, sums, bias, gains) = unsafe {
            (
                Row::live(call.slice(rows, count)),
                call.slice::<f32>(sums, splits * count * pitch),
                optional(call, bias, pitch),
                optional(call, gains, 2 * size),
            )
        };
        for (index, &row) in rows.iter().enumerate() {
            let mut joined = vec![0.0; pitch];
            add_splits(&mut joined, bias, sums, index, count);
            for head in 0..heads.joined() {
                let column = heads.joined_column(head);
                joined.copy_within(column..column + size, head * size);
            }
            if let Some(gains) = gains {
                let each = joined
                    .chunks_mut(size)
                    .take(heads.joined() - usize::from(!self.norms_values) * heads.kv);
                for (head, elements) in each.enumerate() {
                    let square = elements.iter().map(|x| x * x).sum::<f32>() / size as f32;
                    let scale = (square + sizes.epsilon).sqrt().recip();
                    let kind = usize::from(head >= heads.queries)
                        + usize::from(head >= heads.queries + heads.kv);
                    for (at, x) in elements.iter_mut().enumerate() {
                        *x *= scale * gains.get(kind * size + at).unwrap_or(&1.0);
                    }
                }
            }
            // SAFETY: the launch passes rope, queries and a cache that cover its rows.
            unsafe { rotate_and_store(self, sizes, call, at, index, row, &joined) };
        }
    }
}

/// Rotates the `joined` heads of row `index`, and stores them as queries and in the cache.
///
/// # Safety
/// The call's rope, queries and cache are `at` those positions, and cover this row.
pub(super) unsafe fn rotate_and_store(
    Rotation {
        heads, first_pair, ..
    }: Rotation,
    sizes: Sizes,
    call: &Call,
    at: [usize; 3],
    index: usize,
    row: Row,
    joined: &[f32],
) {
    let (pairs, place) = (sizes.rope_pairs, row.place as usize);
    let (page, offset) = (place / PAGE_TOKENS, place % PAGE_TOKENS);
    // SAFETY: the caller vouches for these three distinct buffers.
    let (rope, queries, cache) = unsafe {
        (
            &call.slice::<[f32; 2]>(at[0], (index + 1) * pairs)[index * pairs + first_pair..],
            call.slice_mut::<f32>(at[1], (index + 1) * heads.queries * heads.pitch),
            call.slice_mut::<f16>(at[2], heads.cache_index(page + 1, 0, 0)),
        )
    };
    for (head, elements) in joined.chunks(heads.size).take(heads.joined()).enumerate() {
        let pairs = elements.as_chunks().0.iter().zip(rope);
        let turned =
            pairs.flat_map(
                |(&[a, b], &[cos, sin])| match head < heads.queries + heads.kv {
                    true => [a * cos - b * sin, b * cos + a * sin],
                    false => [a, b],
                },
            );
        if let Some(cached) = head.checked_sub(heads.queries) {
            let key = heads.cache_index(page, offset, cached % heads.kv);
            let to = cache[key + cached / heads.kv * heads.pitch..].iter_mut();
            to.zip(turned).for_each(|(to, x)| *to = f16::narrow(x));
        } else {
            let to = &mut queries[(index * heads.queries + head) * heads.pitch..];
            to.iter_mut().zip(turned).for_each(|(to, x)| *to = x);
        }
    }
}
