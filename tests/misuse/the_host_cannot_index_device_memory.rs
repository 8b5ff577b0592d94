use hipgraph::{Buffer, PinnedBuffer};

fn misuse(buffer: Buffer<u32>, pinned: PinnedBuffer<u32>) {
    let _ = buffer[0];
    let _ = pinned[0];
}

fn main() {}
