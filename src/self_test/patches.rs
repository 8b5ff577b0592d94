//! Each kind of patch, applied between replays that are not waited for.
#![allow(unsafe_code)]

use super::kernels::{Kernels, THREADS, fold_value};
use super::{expect_contents, expect_replays};
use crate::{Buffer, Device, Engine, Launch, Patched, Result};

const REPLAYS: u32 = 6;
const MOST_BLOCKS: u32 = 4;
const LEN: usize = (MOST_BLOCKS * THREADS) as usize;

/// The launch of one replay. The default is what gets captured.
#[derive(Clone, Copy, Default)]
struct Setting {
    value: u32,
    second_buffer: bool,
    idle_blocks: u32,
}

pub(super) fn scalar(device: &Device, kernels: &Kernels) -> Result<()> {
    check(device, kernels, |setting| setting.value += 0x0101_0101)
}

pub(super) fn buffer(device: &Device, kernels: &Kernels) -> Result<()> {
    check(device, kernels, |setting| setting.second_buffer ^= true)
}

pub(super) fn grid(device: &Device, kernels: &Kernels) -> Result<()> {
    check(device, kernels, |setting| {
        setting.idle_blocks = (setting.idle_blocks + 1) % MOST_BLOCKS;
    })
}

fn check(device: &Device, kernels: &Kernels, change: impl Fn(&mut Setting)) -> Result<()> {
    let engine = Engine::new(device)?;
    let stream = engine.stream();
    let mut expected = [[1; LEN], [2; LEN]];
    let buffers: [Buffer<u32>; 2] = [
        stream.buffer_from(&expected[0])?,
        stream.buffer_from(&expected[1])?,
    ];
    let mut setting = Setting::default();
    let value = Patched::scalar(setting.value);
    let state = Patched::buffer(&buffers[0]);
    let grid = Patched::grid(MOST_BLOCKS);
    engine.capture((), || {
        let launch = Launch::patched(&grid, THREADS);
        // SAFETY: the types are the kernel's. The grid is never set above `MOST_BLOCKS`, and both
        // buffers have an element for each thread of that many.
        unsafe { stream.launch(&kernels.fold_value, launch, &[&state, &value]) }
    })?;

    for _ in 0..REPLAYS {
        change(&mut setting);
        let which = usize::from(setting.second_buffer);
        let blocks = MOST_BLOCKS - setting.idle_blocks;
        value.set(setting.value)?;
        state.set(&buffers[which])?;
        grid.set(blocks)?;
        engine.replay(())?;
        let reached = &mut expected[which][..(blocks * THREADS) as usize];
        fold_value(reached, setting.value);
    }
    for (buffer, expected) in buffers.iter().zip(&expected) {
        expect_contents(&engine, "patched replays", buffer, expected)?;
    }
    expect_replays(&engine, REPLAYS.into())
}
