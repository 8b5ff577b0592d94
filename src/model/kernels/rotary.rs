//! The twin of `rotate_and_store` in `kernels/prelude.hip`.

use half::f16;

use super::number::Number;
use super::{Row, Sizes};
use crate::cpu::Call;

/// Rotates the `joined` heads of row `index`, and stores them as queries and in the cache.
///
/// # Safety
/// From `first` on, the call's arguments are the turns, the queries, the cache and its capacity,
/// and they cover this row.
pub(super) unsafe fn rotate_and_store(
    sizes: Sizes,
    call: &Call,
    first: usize,
    index: usize,
    row: Row,
    joined: &[f32],
) {
    let Sizes {
        heads,
        kv_heads,
        head_size,
        head_pitch,
        ..
    } = sizes;
    let capacity = call.value(first + 3);
    let cached = sizes.cache_index(row.slot + 1, 0, capacity, 0);
    // SAFETY: the caller vouches for these three distinct buffers.
    let (turns, queries, cache) = unsafe {
        (
            &call.slice::<[f32; 2]>(first, (index + 1) * head_size / 2)[index * head_size / 2..],
            call.slice_mut::<f32>(first + 1, (index + 1) * heads * head_pitch),
            call.slice_mut::<f16>(first + 2, cached),
        )
    };
    for (head, elements) in joined
        .chunks(head_size)
        .take(sizes.joined_heads())
        .enumerate()
    {
        let pairs = elements.as_chunks().0.iter().zip(turns);
        let turned = pairs.flat_map(|(&[a, b], &[cos, sin])| match head < heads + kv_heads {
            true => [a * cos - b * sin, b * cos + a * sin],
            false => [a, b],
        });
        if let Some(cached) = head.checked_sub(heads) {
            let key = sizes.cache_index(row.slot, cached % kv_heads, capacity, row.position);
            let to = &mut cache[key + cached / kv_heads * head_pitch..];
            to.iter_mut()
                .zip(turned)
                .for_each(|(to, x)| *to = f16::narrow(x));
        } else {
            let to = &mut queries[(index * heads + head) * head_pitch..];
            to.iter_mut().zip(turned).for_each(|(to, x)| *to = x);
        }
    }
}
