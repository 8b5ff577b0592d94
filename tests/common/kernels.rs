//! The kernels of `kernels.hip`: their Rust twins, and a safe call for each.

use std::ops::Deref;

use bytemuck::Pod;
use hipgraph::cpu::Call;
use hipgraph::{
    Arg, Buffer, Device, Kernel, Launch, Module, Param, ParamArray, Patched, Program, Result,
    Stream,
};

const THREADS: u32 = 64;

pub fn program() -> Program {
    Program::new(include_str!("kernels.hip"))
        .named("test kernels")
        .cpu("affine", |call| {
            let (factor, term): (u32, u32) = (call.value(3), call.value(4));
            each(call, 1, |_, from| {
                from.wrapping_mul(factor).wrapping_add(term)
            });
        })
        .cpu("fold", |call| each(call, 1, fold))
        .cpu("fold_word", |call| each(call, 0, fold))
        .cpu("follow", |call| {
            // SAFETY: the launch passes a word, and a table whose first entry points at one.
            unsafe { *call.pointer::<u32>(0) = **call.pointer::<*const u32>(1) };
        })
        .cpu("count_blocks", |call| {
            // SAFETY: the launch passes at least one word.
            unsafe { *call.pointer::<u32>(0) += call.grid().x };
        })
        .cpu("store_rows", store_rows)
}

/// What the `fold` kernels do to one element.
pub fn fold(old: u32, new: u32) -> u32 {
    old.wrapping_mul(31).wrapping_add(new)
}

/// Updates argument 0 from every `stride`th word of argument 1, which may be the same memory.
fn each(call: &Call, stride: usize, update: impl Fn(u32, u32) -> u32) {
    let (to, from) = (call.pointer::<u32>(0), call.pointer::<u32>(1));
    for i in 0..call.value::<u32>(2) as usize {
        // SAFETY: the launch passes a length that both arguments cover at this stride.
        unsafe { *to.add(i) = update(*to.add(i), *from.add(i * stride)) };
    }
}

fn store_rows(call: &Call) {
    let n = call.value::<u32>(5) as usize;
    // SAFETY: the launch passes `n` rows, `n` slots and a count, which no kernel writes.
    let (rows, slots, live) = unsafe {
        (
            call.slice::<f32>(2, n),
            call.slice::<u32>(3, n),
            call.slice::<u32>(4, 1),
        )
    };
    for row in 0..live[0] as usize {
        // SAFETY: the launch keeps every live slot inside the cache.
        unsafe { *call.pointer::<f32>(0).add(slots[row] as usize) = rows[row] };
    }
    // SAFETY: the launch passes one float for the sum.
    unsafe { *call.pointer::<f32>(1) = rows.iter().sum() };
}

/// An argument that a kernel takes as a `u32`.
pub trait Word: Arg {}
impl Word for u32 {}
impl Word for &Patched<u32> {}

/// A stream with the test kernels.
#[derive(Clone)]
pub struct Ops {
    stream: Stream,
    module: Module,
}

impl Ops {
    pub fn new(device: &Device) -> Result<Self> {
        Self::of(device, program())
    }

    /// `program` is [`program`], with any options.
    pub fn of(device: &Device, program: Program) -> Result<Self> {
        Ok(Self {
            stream: device.stream()?,
            module: device.compile(program)?,
        })
    }

    /// The same kernels on another stream.
    pub fn on(&self, stream: &Stream) -> Self {
        Self {
            stream: stream.clone(),
            module: self.module.clone(),
        }
    }

    pub fn kernel(&self, name: &str) -> Kernel {
        self.module.kernel(name).expect("a kernel of kernels.hip")
    }

    /// Reads a buffer and waits for it.
    pub fn get<T: Pod>(&self, buffer: &Buffer<T>) -> Result<Vec<T>> {
        self.read(buffer)?.wait()
    }

    /// A buffer of one word.
    pub fn word(&self, value: u32) -> Result<Buffer<u32>> {
        self.buffer_from(&[value])
    }

    /// `to = from * factor + term`.
    pub fn affine(
        &self,
        to: &Buffer<u32>,
        from: &Buffer<u32>,
        factor: u32,
        term: impl Word,
    ) -> Result<()> {
        let n = to.len().min(from.len()) as u32;
        // SAFETY: these are the kernel's types, and both buffers hold `n` words.
        unsafe {
            self.launch(
                &self.kernel("affine"),
                shape(n),
                &[to, from, &n, &factor, &term],
            )
        }
    }

    /// `buffer += term`.
    pub fn add(&self, buffer: &Buffer<u32>, term: impl Word) -> Result<()> {
        self.affine(buffer, buffer, 1, term)
    }

    /// A new buffer that holds `from + term`.
    pub fn plus(&self, from: &Buffer<u32>, term: u32) -> Result<Buffer<u32>> {
        let to = self.zeros(from.len())?;
        self.affine(&to, from, 1, term).map(|()| to)
    }

    /// `buffer += term`, by way of a temporary of `len` words, at least as many as `buffer` has.
    pub fn add_via(&self, buffer: &Buffer<u32>, term: u32, len: usize) -> Result<()> {
        // SAFETY: the second launch reads only the words that the first has written.
        let temporary = unsafe { self.empty(len) }?;
        self.affine(&temporary, buffer, 1, term)?;
        self.affine(buffer, &temporary, 1, 0)
    }

    /// `to = to * 31 + from`.
    pub fn fold(&self, to: &Buffer<u32>, from: &Buffer<u32>) -> Result<()> {
        let n = to.len().min(from.len()) as u32;
        // SAFETY: these are the kernel's types, and both buffers hold `n` words.
        unsafe { self.launch(&self.kernel("fold"), shape(n), &[to, from, &n]) }
    }

    /// `to = to * 31 + param`.
    pub fn fold_param(&self, to: &Buffer<u32>, param: &Param<u32>) -> Result<()> {
        let n = to.len() as u32;
        // SAFETY: these are the kernel's types, and it only reads the parameter.
        unsafe { self.launch(&self.kernel("fold_word"), shape(n), &[to, param, &n]) }
    }

    /// `to = to * 31 + array`, pad values included.
    pub fn fold_array(&self, to: &Buffer<u32>, array: &ParamArray<u32>) -> Result<()> {
        let n = to.len().min(array.capacity()) as u32;
        // SAFETY: these are the kernel's types, both hold `n` words, and it only reads the array.
        unsafe { self.launch(&self.kernel("fold"), shape(n), &[to, array, &n]) }
    }

    /// What a word that starts at zero holds after each of `values` has been folded in.
    pub fn folded(values: impl IntoIterator<Item = u32>) -> u32 {
        values.into_iter().fold(0, fold)
    }

    /// Adds the number of blocks to the first word of `total`.
    pub fn count_blocks(&self, total: &Buffer<u32>, launch: impl Into<Launch>) -> Result<()> {
        assert!(!total.is_empty());
        // SAFETY: the kernel takes one pointer, and touches one word.
        unsafe { self.launch(&self.kernel("count_blocks"), launch, &[total]) }
    }
}

fn shape(n: u32) -> (u32, u32) {
    (n.div_ceil(THREADS).clamp(1, 64), THREADS)
}

impl Deref for Ops {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.stream
    }
}
