//! `kernels/head_norm.hip`.

use super::rotary::rotate_and_store;
use super::{KernelSource, Row, Sizes};
use crate::cpu::Call;
use crate::model::checkpoint::DType;

pub(super) fn source(sizes: Sizes) -> KernelSource {
    KernelSource {
        entry: "head_norm",
        files: &[include_str!("../../../kernels/head_norm.hip")],
        threads: (sizes.head_size / 2).next_multiple_of(64),
        input: DType::F32,
        defines: Vec::new(),
        overlap: true,
        twin: Box::new(move |call| twin(sizes, call)),
    }
}

fn twin(sizes: Sizes, call: &Call) {
    let (count, size) = (call.grid().y as usize, sizes.head_size);
    // SAFETY: the launch passes buffers of the shapes that the kernel states.
    let (rows, joined, gains) = unsafe {
        (
            call.slice::<Row>(0, count),
            call.slice::<f32>(1, count * sizes.joined_pitch),
            call.slice::<f32>(2, 2 * size),
        )
    };
    for (index, &row) in rows.iter().enumerate().filter(|(_, row)| row.length > 0) {
        let mut joined = joined[index * sizes.joined_pitch..][..sizes.joined_pitch].to_vec();
        for (head, elements) in joined
            .chunks_mut(size)
            .take(sizes.heads + sizes.kv_heads)
            .enumerate()
        {
            let square = elements.iter().map(|x| x * x).sum::<f32>() / size as f32;
            let scale = (square + sizes.epsilon).sqrt().recip();
            let gains = &gains[if head < sizes.heads { 0 } else { size }..];
            elements
                .iter_mut()
                .zip(gains)
                .for_each(|(x, gain)| *x *= scale * gain);
        }
        // SAFETY: the kernel's arguments from the fourth on are those that this needs.
        unsafe { rotate_and_store(sizes, call, 3, index, row, &joined) };
    }
}
