//! Stands for a framework: tensors that are bare addresses, and operations that allocate their results.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable, bytes_of};
use hipgraph::{Buffer, ByValue, Engine, Kernel, Program, Result, StepError};

use super::{Library, Ops, is_cpu};

const SOURCE: &str = r#"
struct Operands { unsigned len, factor; unsigned* to; const unsigned* from; };

extern "C" __global__ void combine(Operands it, const unsigned* other, unsigned term) {
    for (unsigned i = threadIdx.x; i < it.len; i += blockDim.x)
        it.to[i] = it.from[i] * it.factor + other[i] + term;
}

struct Words { unsigned long long padding, a, b, mask; unsigned* to; };

extern "C" __global__ void fold_words(Words it) {
    unsigned long long difference = it.a - (it.b ^ it.mask);
    if (threadIdx.x == 0) *it.to = *it.to * 31 + (unsigned)difference + 7 * (unsigned)(difference >> 32);
}"#;

/// Two of the kernel's three addresses are fields of a struct.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Operands {
    len: u32,
    factor: u32,
    to: usize,
    from: usize,
}

fn combine(call: &hipgraph::cpu::Call) {
    let (it, other, term): (Operands, *mut u32, u32) =
        (call.value(0), call.pointer(1), call.value(2));
    let (to, from) = (it.to as *mut u32, it.from as *const u32);
    for i in 0..it.len as usize {
        // SAFETY: the launch passes three tensors of at least this length.
        unsafe {
            let sum = (*other.add(i)).wrapping_add(term);
            *to.add(i) = (*from.add(i)).wrapping_mul(it.factor).wrapping_add(sum);
        }
    }
}

/// Numbers that may look like addresses. The kernel computes with them, and never reads `padding`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Words {
    pub padding: usize,
    pub a: usize,
    pub b: usize,
    pub mask: usize,
}

impl Words {
    /// The kernel's result is `number`.
    pub fn of(number: usize) -> Self {
        Self {
            a: number,
            ..Self::default()
        }
    }

    /// The kernel's result is the tensor's size in bytes, from its end and its beginning.
    pub fn ends_of(tensor: &Tensor) -> Self {
        Self {
            b: tensor.address,
            ..Self::of(tensor.address + 4 * tensor.len)
        }
    }

    /// The kernel's result is zero, unless something has changed the one word that is `address`.
    pub fn guarding(address: usize) -> Self {
        Self {
            b: !address,
            mask: usize::MAX,
            ..Self::of(address)
        }
    }

    /// What the kernel folds into its tensor.
    pub fn result(self) -> u32 {
        let difference = self.a.wrapping_sub(self.b ^ self.mask);
        (difference as u32).wrapping_add(7u32.wrapping_mul((difference >> 32) as u32))
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct WordsTo(Words, usize);

fn fold_words(call: &hipgraph::cpu::Call) {
    let WordsTo(words, to) = call.value(0);
    let to = to as *mut u32;
    // SAFETY: the launch passes a tensor of at least one word.
    unsafe { *to = Ops::folded([*to, words.result()]) };
}

/// Where a framework's memory comes from, and how its launches reach the device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Style {
    /// The engine's pool, and the engine's stream.
    Pool,
    /// The engine's pool, and the driver.
    PoolAndRawLaunches,
    /// The driver's stream-ordered allocator, and the driver.
    Driver,
    /// The same, with the arguments of each launch in one buffer.
    DriverAndPackedLaunches,
}

#[derive(Clone)]
pub struct Framework {
    pub ops: Ops,
    pub library: Library,
    pub style: Style,
    kernel: Kernel,
    fold_words: Kernel,
}

pub struct Tensor {
    pub address: usize,
    pub len: usize,
    is_view: bool,
    framework: Framework,
}

impl Style {
    /// Those that the stream's device has.
    pub fn all(ops: &Ops) -> &'static [Self] {
        use Style::*;
        let all = &[Pool, PoolAndRawLaunches, Driver, DriverAndPackedLaunches];
        if is_cpu(ops.device()) { &all[..1] } else { all }
    }

    pub fn uses_the_pool(self) -> bool {
        matches!(self, Self::Pool | Self::PoolAndRawLaunches)
    }
}

impl Framework {
    pub fn new(ops: &Ops, style: Style) -> Result<Self> {
        let program = Program::new(SOURCE).cpu("combine", combine);
        let module = (ops.device()).compile(program.cpu("fold_words", fold_words))?;
        Ok(Self {
            ops: ops.clone(),
            library: Library::new(ops),
            style,
            kernel: module.kernel("combine")?,
            fold_words: module.kernel("fold_words")?,
        })
    }

    pub fn empty(&self, len: usize) -> Result<Tensor> {
        let address = match self.style.uses_the_pool() {
            true => self.ops.allocate(4 * len)? as usize,
            false => self.library.allocate(self.ops.as_raw(), 4 * len)?,
        };
        let mut tensor = self.view(address, len);
        tensor.is_view = false;
        Ok(tensor)
    }

    pub fn tensor(&self, words: &[u32]) -> Result<Tensor> {
        let tensor = self.empty(words.len())?;
        self.ops.write(&tensor.buffer()?, words).map(|()| tensor)
    }

    /// `to = from * factor + other + term`, over the shortest of the three.
    pub fn combine_into(
        &self,
        to: &Tensor,
        (from, factor): (&Tensor, u32),
        other: &Tensor,
        term: u32,
    ) -> Result<()> {
        let operands = Operands {
            len: to.len.min(from.len).min(other.len) as u32,
            factor,
            to: to.address,
            from: from.address,
        };
        let (kernel, other) = (&self.kernel, other.address);
        if self.style == Style::Pool {
            // SAFETY: these are the kernel's types, and all three tensors have that length.
            return unsafe {
                (self.ops).launch(kernel, (1, 64), &[&ByValue(operands), &other, &term])
            };
        }
        let args = [bytes_of(&operands), bytes_of(&other), bytes_of(&term)];
        let packed = self.style == Style::DriverAndPackedLaunches;
        // SAFETY: as above.
        unsafe { (self.library).launch(self.ops.as_raw(), kernel, &args, packed) }
    }

    /// `to[0] = to[0] * 31 + words.result()`.
    pub fn fold_words(&self, to: &Tensor, words: Words) -> Result<()> {
        let (kernel, argument) = (&self.fold_words, WordsTo(words, to.address));
        let packed = self.style == Style::DriverAndPackedLaunches;
        // SAFETY: this is the kernel's type, and it writes one word of `to`.
        unsafe {
            match self.style {
                Style::Pool => self.ops.launch(kernel, (1, 1), &[&ByValue(argument)]),
                _ => {
                    (self.library).launch(self.ops.as_raw(), kernel, &[bytes_of(&argument)], packed)
                }
            }
        }
    }

    /// A tensor in memory that something else owns, and keeps for as long as this is used.
    pub fn view(&self, address: usize, len: usize) -> Tensor {
        Tensor {
            address,
            len,
            is_view: true,
            framework: self.clone(),
        }
    }

    /// A new tensor that holds `a + b + term`.
    pub fn sum(&self, a: &Tensor, b: &Tensor, term: u32) -> Result<Tensor> {
        let to = self.empty(a.len.min(b.len))?;
        self.combine_into(&to, (a, 1), b, term).map(|()| to)
    }

    /// `state = state * 31 + 3 * weight + term`, by way of two temporaries.
    pub fn advance(&self, state: &Tensor, weight: &Tensor, term: u32) -> Result<()> {
        let tripled = self.sum(&self.sum(weight, weight, 0)?, weight, term)?;
        self.combine_into(state, (state, 31), &tripled, 0)
    }
}

impl Tensor {
    /// For use while the tensor lives.
    pub fn buffer(&self) -> Result<Buffer<u32>> {
        let (device, pointer) = (self.framework.ops.device(), self.address as *mut u32);
        // SAFETY: the tensor has these words, and its free comes later on the same stream.
        unsafe { device.borrow_buffer(pointer, self.len, ()) }
    }

    pub fn get(&self) -> Result<Vec<u32>> {
        self.framework.ops.get(&self.buffer()?)
    }
}

impl Drop for Tensor {
    /// A free can fail after a refused capture, which a framework cannot report either.
    fn drop(&mut self) {
        if self.is_view {
            return;
        }
        let Framework { ops, library, .. } = &self.framework;
        // SAFETY: all work on the tensor was queued on this stream.
        let _ = unsafe {
            match self.framework.style.uses_the_pool() {
                true => ops.free(self.address as *mut _),
                false => library.free(ops.as_raw(), self.address),
            }
        };
    }
}

/// The engine's calls for a framework's step, safe for the steps of these tests, with one error type.
pub trait Wrap {
    fn wrap<T: Send + Sync + 'static>(
        &self,
        bucket: u32,
        step: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>>;
    fn step<T: Send + Sync + 'static>(
        &self,
        bucket: u32,
        step: impl FnMut() -> Result<T>,
    ) -> Result<Arc<T>>;
    fn compare<T: Send + Sync + 'static>(
        &self,
        bucket: u32,
        step: impl FnOnce() -> Result<T>,
    ) -> Result<()>;
}

fn either(error: StepError<hipgraph::Error>) -> hipgraph::Error {
    let (StepError::Step(error) | StepError::Engine(error)) = error;
    error
}

impl Wrap for Engine<u32> {
    fn wrap<T: Send + Sync + 'static>(
        &self,
        bucket: u32,
        step: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        // SAFETY: tensors are reached through arguments, and the tests keep their kernels loaded.
        unsafe { self.capture_framework(bucket, step) }.map_err(either)
    }

    fn step<T: Send + Sync + 'static>(
        &self,
        bucket: u32,
        step: impl FnMut() -> Result<T>,
    ) -> Result<Arc<T>> {
        // SAFETY: as for `wrap`.
        unsafe { self.step_framework(bucket, step) }.map_err(either)
    }

    fn compare<T: Send + Sync + 'static>(
        &self,
        bucket: u32,
        step: impl FnOnce() -> Result<T>,
    ) -> Result<()> {
        // SAFETY: as for `wrap`.
        unsafe { self.check_framework(bucket, step) }.map_err(either)
    }
}
