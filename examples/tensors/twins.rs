//! The kernels of `kernels.hip`, in Rust for the CPU back end.

use hipgraph::Program;
use hipgraph::cpu::Call;

pub fn program() -> Program {
    Program::new(include_str!("kernels.hip"))
        .named("tensors")
        .cpu("add", |call| {
            write_row(call, 0, |i| element(call, 2, i) + element(call, 3, i));
        })
        .cpu("matmul", |call| {
            let [inner, k_stride, i_stride] = [4, 5, 6].map(|arg| number(call, arg));
            let term = |k, i| element(call, 2, k) * element(call, 3, k * k_stride + i * i_stride);
            write_row(call, 0, |i| (0..inner).map(|k| term(k, i)).sum());
        })
        .cpu("softmax", |call| {
            let last = index(call).min(number(call, 1) - 1);
            let term = |k, i| (element(call, 2, k) - element(call, 2, i)).exp();
            write_row(call, 0, |i| match i <= last {
                true => 1.0 / (0..=last).map(|k| term(k, i)).sum::<f32>(),
                false => 0.0,
            });
        })
        .cpu("get_row", |call| {
            let start = index(call).min(number(call, 4)) * number(call, 1);
            write_row(call, 0, |i| element(call, 2, start + i));
        })
        .cpu("set_row", |call| {
            let row = index(call).min(number(call, 4));
            write_row(call, row, |i| element(call, 2, i));
        })
}

fn number(call: &Call, arg: usize) -> usize {
    call.value::<u32>(arg) as usize
}

fn index(call: &Call) -> usize {
    // SAFETY: the kernels that have an index take it as argument 3, a parameter of one `u32`.
    unsafe { *call.pointer::<u32>(3) as usize }
}

fn element(call: &Call, arg: usize, i: usize) -> f32 {
    // SAFETY: each operation checks that its tensors have the elements that its kernel reads.
    unsafe { *call.pointer::<f32>(arg).add(i) }
}

fn write_row(call: &Call, row: usize, value: impl Fn(usize) -> f32) {
    let len = number(call, 1);
    for i in 0..len {
        // SAFETY: argument 0 has rows of `len`, and `row` is 0 or was clamped to the last of them.
        unsafe { *call.pointer::<f32>(0).add(row * len + i) = value(i) };
    }
}
