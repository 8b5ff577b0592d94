//! The engine's own kernels, from `kernels/engine/transfer.hip`, and their Rust twins.
#![allow(unsafe_code)]

use bytemuck::{Pod, Zeroable};

use super::{Kernel, Module, Program};
use crate::Result;
use crate::backend::Dims;
use crate::backend::cpu::{Call, exclusive_transfer};

/// The longest repeating pattern that a fill takes.
pub(crate) const FILL_PATTERN_BYTES: usize = 64;
/// The most that travels as a kernel argument, with no staging.
pub(crate) const WRITE_BYTES: usize = 256;
const THREADS: usize = 256;
const MAX_BLOCKS: usize = 4096;

/// The shape of a copy, in bytes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Rows {
    pub count: usize,
    pub bytes: usize,
    pub to_pitch: usize,
    pub from_pitch: usize,
}

impl Rows {
    pub fn flat(bytes: usize) -> Self {
        Self {
            count: 1,
            bytes,
            ..Self::zeroed()
        }
    }
}

#[derive(Clone)]
pub(crate) struct Builtins {
    pub fill: Kernel,
    pub copy: Kernel,
    pub write: Kernel,
}

impl Builtins {
    pub fn program() -> Program {
        Program::new(include_str!("../../kernels/engine/transfer.hip"))
            .named("transfer")
            .define("THREADS", THREADS)
            .define("PATTERN_BYTES", FILL_PATTERN_BYTES)
            .define("WRITE_BYTES", WRITE_BYTES)
            .cpu("fill", fill)
            .cpu("copy", copy)
            .cpu("write_bytes", write_bytes)
    }

    pub fn new(module: &Module) -> Result<Self> {
        Ok(Self {
            fill: module.kernel("fill")?,
            copy: module.kernel("copy")?,
            write: module.kernel("write_bytes")?,
        })
    }

    /// The launch shape for moving `bytes`.
    pub fn dims(bytes: usize) -> Dims {
        let blocks = bytes.div_ceil(16 * THREADS).clamp(1, MAX_BLOCKS);
        Dims {
            grid: (blocks as u32).into(),
            block: (THREADS.max(WRITE_BYTES) as u32).into(),
            shared_bytes: 0,
        }
    }
}

fn fill(call: &Call) {
    let _exclusive = exclusive_transfer();
    let (period, pattern) = (call.value(2), call.value::<[u8; FILL_PATTERN_BYTES]>(3));
    // SAFETY: the stream passes the length of the buffer that it names, and the lock keeps other
    // transfers off it.
    let to = unsafe { call.slice_mut::<u8>(0, call.value(1)) };
    match period {
        1 => to.fill(pattern[0]),
        _ => {
            (to.chunks_mut(period)).for_each(|element| element.copy_from_slice(&pattern[..period]))
        }
    }
}

fn copy(call: &Call) {
    let _exclusive = exclusive_transfer();
    let rows: Rows = call.value(2);
    for row in 0..rows.count {
        let to = call.pointer::<u8>(0).wrapping_add(row * rows.to_pitch);
        let from = call.pointer::<u8>(1).wrapping_add(row * rows.from_pitch);
        // SAFETY: the stream has checked that every row lies inside its buffer, and the lock keeps
        // other transfers off it.
        unsafe { std::ptr::copy(from, to, rows.bytes) };
    }
}

fn write_bytes(call: &Call) {
    let _exclusive = exclusive_transfer();
    // SAFETY: the stream passes the length of the range that it names, and the lock keeps other
    // transfers off it.
    let to = unsafe { call.slice_mut::<u8>(0, call.value(1)) };
    to.copy_from_slice(&call.value::<[u8; WRITE_BYTES]>(2)[..to.len()]);
}
