//! The self-test's kernels, and the host functions that say what they must compute.
#![allow(unsafe_code)]

use crate::cpu::Call;
use crate::{Device, Kernel, Program, Result};

/// Threads in a block. An array this long is too large to be written through kernel arguments, so
/// the test covers both ways of writing a parameter.
pub(super) const THREADS: u32 = 128;

pub(super) struct Kernels {
    pub fold_params: Kernel,
    pub fold_value: Kernel,
}

impl Kernels {
    pub fn load(device: &Device) -> Result<Self> {
        let program = Program::new(include_str!("../../kernels/engine/self_test.hip"))
            .named("self_test")
            .cpu("fold_params", fold_params_twin)
            .cpu("fold_value", fold_value_twin);
        let module = device.compile(program)?;
        Ok(Self {
            fold_params: module.kernel("fold_params")?,
            fold_value: module.kernel("fold_value")?,
        })
    }
}

fn fold(state: u32, input: u32) -> u32 {
    let scrambled = state.rotate_left(5).wrapping_mul(2_654_435_761);
    scrambled.wrapping_add(input)
}

pub(super) fn fold_params(state: &mut [u32], scalar: u32, array: &[u32], node: u32) {
    for (element, input) in state.iter_mut().zip(array) {
        *element = fold(*element, (scalar ^ input).wrapping_add(node));
    }
}

pub(super) fn fold_value(state: &mut [u32], value: u32) {
    for element in state {
        *element = fold(*element, value);
    }
}

fn fold_params_twin(call: &Call) {
    let len = call.block().x as usize;
    // SAFETY: the launch gives a buffer with an element for each thread, and two parameters that
    // lie apart from it: a scalar, and an array as long as the buffer.
    let (state, scalar, array) =
        unsafe { (call.slice_mut(0, len), call.slice(1, 1), call.slice(2, len)) };
    fold_params(state, scalar[0], array, call.value(3));
}

fn fold_value_twin(call: &Call) {
    let len = (call.grid().x * call.block().x) as usize;
    // SAFETY: the launch gives one buffer, with an element for each thread of the grid.
    fold_value(unsafe { call.slice_mut(0, len) }, call.value(1));
}
