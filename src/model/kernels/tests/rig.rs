//! Launches a kernel on a GPU and its twin on the CPU, with the same arguments, and compares them.

use bytemuck::{Pod, cast_slice};
use smallvec::SmallVec;

use crate::model::kernels::random::random_bits;
use crate::model::kernels::{Kernels, Sizes, Spec, Target};
use crate::model::quant::DType;
use crate::model::quant::number::{narrowed, widened};
use crate::{Arg, Backend, Buffer, Device};

/// A GPU of the back end that `HIPGRAPH_TEST_BACKEND` names, or else the best.
pub(crate) fn gpu() -> (Device, Target) {
    let device = match std::env::var("HIPGRAPH_TEST_BACKEND") {
        Ok(name) => {
            let backend = Backend::ALL.iter().find(|it| it.to_string() == name);
            let backend = *backend.expect("HIPGRAPH_TEST_BACKEND is cpu, cuda or hip");
            (backend.strongest_device()).and_then(|ordinal| Device::open(backend, ordinal))
        }
        Err(_) => Device::best(),
    };
    let device = device.unwrap_or_else(|error| panic!("{error}"));
    assert_ne!(device.info().backend, Backend::Cpu, "this test needs a GPU");
    let target = Target::new(&device.info().arch, device.info().wave_size, 1);
    (device, target)
}

/// As [`gpu`], but on Hopper also with the tilings of the other NVIDIA cards, which it can run.
pub(super) fn targets() -> (Device, Vec<Target>) {
    let (device, own) = gpu();
    let others = (device.info().arch == "sm_90").then(|| Target::new("sm_80", 32, 1));
    (device, [own].into_iter().chain(others).collect())
}

/// As [`targets`], and also as a card without matrix units, whose kernels any card can run.
pub(super) fn with_and_without_units() -> (Device, Vec<Target>) {
    let (device, mut targets) = targets();
    targets.push(Target::new("", device.info().wave_size, 1));
    (device, targets)
}

/// An argument, and for an output the type and the number of the elements to compare.
pub(super) enum Value {
    Scalar(u32),
    Wide(usize),
    Null,
    Buffer(Vec<u8>, Option<(DType, usize)>),
    /// An output whose 32-bit words are equal, or floats that are close.
    Record(Vec<u8>),
}

impl Value {
    pub fn only_if(self, is_passed: bool) -> Self {
        if is_passed { self } else { Self::Null }
    }
}

pub(super) fn given<T: Pod>(values: &[T]) -> Value {
    Value::Buffer(cast_slice(values).to_vec(), None)
}

pub(super) fn noise(dtype: DType, len: usize, (low, high): (f32, f32)) -> Vec<u8> {
    let draw =
        |at| low + (high - low) * random_bits(len as u64, at as u64) as f32 / u32::MAX as f32;
    narrowed(dtype, (0..len).map(draw))
}

pub(super) fn input(dtype: DType, len: usize) -> Value {
    Value::Buffer(noise(dtype, len, (-1.0, 1.0)), None)
}

/// It starts as noise too, so that a stray or missing write shows.
pub(super) fn output(dtype: DType, len: usize, compared: usize) -> Value {
    Value::Buffer(noise(dtype, len, (-1.0, 1.0)), Some((dtype, compared)))
}

/// Launches a kernel twice over, from the same values, and returns the buffers after the second.
/// Only scratch that starts as zeros is carried between the two, so a counter must reset itself.
pub(super) fn launch(
    device: &Device,
    sizes: Sizes,
    spec: Spec,
    grid: [usize; 3],
    values: &[Value],
) -> Vec<Vec<u8>> {
    let stream = device.stream().unwrap();
    let (kernels, planned) = Kernels::single(device, sizes, spec, grid).unwrap();
    let bytes_of = |value: &'_ Value| match value {
        Value::Buffer(bytes, _) | Value::Record(bytes) => bytes.clone(),
        _ => Vec::new(),
    };
    let buffers: Vec<_> = values
        .iter()
        .map(|it| stream.buffer_from(&bytes_of(it)).unwrap())
        .collect();
    let args = values
        .iter()
        .zip(&buffers)
        .map(|(value, buffer)| match value {
            Value::Scalar(scalar) => scalar as &dyn Arg,
            Value::Wide(scalar) => scalar,
            Value::Null => &None::<&Buffer<u8>>,
            _ => buffer,
        });
    let args: Vec<_> = args.collect();
    for _ in 0..if matches!(spec, Spec::Attention(_) | Spec::Pick) {
        2
    } else {
        1
    } {
        for (value, buffer) in values.iter().zip(&buffers) {
            if matches!(value, Value::Buffer(_, Some(_)) | Value::Record(_)) {
                stream.write(buffer, &bytes_of(value)).unwrap();
            }
        }
        // SAFETY: each test builds the arguments that its kernel states.
        unsafe { kernels.launch(&stream, planned, &args[..]) }.unwrap();
    }
    buffers
        .iter()
        .map(|it| stream.read(it).unwrap().wait().unwrap())
        .collect()
}

pub(super) fn compare(
    device: &Device,
    sizes: Sizes,
    spec: Spec,
    grid: [usize; 3],
    values: SmallVec<[Value; 16]>,
) {
    let results = [device, &Device::cpu()].map(|device| launch(device, sizes, spec, grid, &values));
    for (position, value) in values.iter().enumerate() {
        let (dtype, len, exact_words) = match value {
            Value::Buffer(_, Some((dtype, len))) => (*dtype, *len, false),
            Value::Record(bytes) => (DType::F32, bytes.len() / 4, true),
            _ => continue,
        };
        // The order of the sums differs, which may move a narrow result by one step.
        let tolerance = match dtype {
            DType::F32 => 2e-4,
            DType::F16 => 2e-3,
            DType::Bf16 => 1e-2,
        };
        let [ours, twin] = results.each_ref().map(|it| widened(dtype, &it[position]));
        for (at, (a, b)) in ours.iter().zip(&twin).take(len).enumerate() {
            let is_integer = exact_words && !b.is_normal();
            let agree = a.to_bits() == b.to_bits()
                || (!is_integer && (a - b).abs() <= tolerance * b.abs().max(1.0));
            assert!(
                agree,
                "{spec:?}: argument {position}, element {at} is {a:e}, not {b:e}"
            );
        }
    }
}
