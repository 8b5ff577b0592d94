use hipgraph::{Foreign, Kernel, Stream};

fn misuse(stream: &Stream, kernel: &Kernel, call: Foreign) {
    let _ = stream.launch(kernel, (1, 1), &[]);
    let _ = stream.empty::<u32>(1);
    let _ = stream.foreign(call, &[]);
    let _ = stream.device().borrow_buffer(std::ptr::null_mut::<u32>(), 1, ());
}

fn main() {}
