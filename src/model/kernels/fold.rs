//! `kernels/rowwise/fold.hip`.

use super::Sizes;
use super::arguments::arguments;
use super::source::{KernelSource, Recipe};

arguments! {
    sums: "float*",
    splits: "u32",
}

pub(super) fn source(sizes: Sizes) -> KernelSource {
    Recipe::new("fold", "rowwise/fold.hip", PARAMETERS).build(sizes, move |call| {
        let len = call.grid().x as usize * sizes.hidden_pitch;
        let splits = call.value::<u32>(AT.splits) as usize;
        // SAFETY: the launch passes so many splits of its rows.
        let sums = unsafe { call.slice_mut::<f32>(AT.sums, splits * len) };
        let (first, others) = sums.split_at_mut(len);
        for split in others.chunks(len) {
            first.iter_mut().zip(split).for_each(|(to, x)| *to += x);
        }
    })
}
