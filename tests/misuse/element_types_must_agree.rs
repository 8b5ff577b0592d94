use hipgraph::{Buffer, Param, Patched};

fn misuse(param: Param<u32>, bound: Patched<Buffer<f32>>, words: Buffer<u32>) {
    let _: Param<f32> = param;
    let _: Buffer<f32> = words;
    let _: Patched<Buffer<u32>> = bound;
}

fn main() {}
