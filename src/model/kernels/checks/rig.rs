//! Launches a kernel on a device and its twin on the CPU, with the same arguments, and compares them.

use std::sync::mpsc;

use smallvec::SmallVec;

use super::values::Value;
use crate::model::kernels::{Catalog, Kernels, Sizes, Spec, Target};
use crate::model::quant::DType;
use crate::model::quant::number::widened;
use crate::{Arg, Buffer, Device, Error, Program};

/// Why a case did not pass.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// With how the kernel differs from its twin.
    #[error("{0}")]
    Disagrees(String),
    /// The case did not get as far as a result.
    #[error(transparent)]
    Engine(#[from] Error),
}

pub type Outcome<T = ()> = Result<T, Failure>;

pub(super) fn expect(holds: bool, difference: impl FnOnce() -> String) -> Outcome {
    match holds {
        true => Ok(()),
        false => Err(Failure::Disagrees(difference())),
    }
}

/// `Some` difference from the twin, or none.
pub(super) fn verdict(outcome: Outcome) -> crate::Result<Option<String>> {
    match outcome {
        Ok(()) => Ok(None),
        Err(Failure::Disagrees(difference)) => Ok(Some(difference)),
        Err(Failure::Engine(error)) => Err(error),
    }
}

/// The targets whose kernels a card can run.
pub struct Card {
    pub own: Target,
    /// That of another card with matrix units.
    pub other: Option<Target>,
    /// That of a card without them.
    pub plain: Target,
}

impl Card {
    pub fn new(arch: &str, wave_size: u32) -> Self {
        Self {
            own: Target::new(arch, wave_size, 1),
            other: None,
            plain: Target::new("", wave_size, 1),
        }
    }

    pub(super) fn targets(&self) -> impl Iterator<Item = Target> {
        [self.own].into_iter().chain(self.other)
    }

    pub(super) fn with_and_without_units(&self) -> impl Iterator<Item = Target> {
        self.targets().chain([self.plain])
    }
}

type Check = dyn Fn(&Rig) -> Outcome + Send + Sync;

/// A comparison of a kernel with its twin, or of a few that work together.
pub struct Case {
    pub sizes: Sizes,
    pub specs: Vec<Spec>,
    pub(super) check: Box<Check>,
}

impl Case {
    pub(super) fn new(
        sizes: Sizes,
        specs: impl Into<Vec<Spec>>,
        check: impl Fn(&Rig) -> Outcome + Send + Sync + 'static,
    ) -> Self {
        let (specs, check) = (specs.into(), Box::new(check));
        Self {
            sizes,
            specs,
            check,
        }
    }

    /// One launch, whose values are cheap to make.
    pub(super) fn comparing(
        sizes: Sizes,
        spec: Spec,
        grid: [usize; 3],
        values: SmallVec<[Value; 16]>,
    ) -> Self {
        Self::new(sizes, [spec], move |rig| rig.compare(spec, grid, &values))
    }

    pub fn programs(&self) -> Vec<Program> {
        self.specs.iter().map(|it| it.program(self.sizes)).collect()
    }

    pub(super) fn name(&self) -> String {
        Vec::from_iter(self.programs().iter().map(Program::name)).join(" + ")
    }

    /// Compiles its kernels, and checks them.
    pub fn run(&self, device: &Device) -> Outcome {
        Rig::on(device, self.sizes, &self.specs, &self.check)
    }
}

/// Some kernels on a device.
#[derive(Clone, Copy)]
pub struct Rig<'a> {
    pub(super) device: &'a Device,
    pub(super) sizes: Sizes,
    pub(super) kernels: &'a Kernels,
    /// What the tolerances are multiplied by.
    pub(super) slack: f32,
}

impl Rig<'_> {
    fn on<T>(
        device: &Device,
        sizes: Sizes,
        specs: &[Spec],
        work: impl FnOnce(&Rig) -> Outcome<T>,
    ) -> Outcome<T> {
        let mut catalog = Catalog::new(sizes);
        catalog.specs.extend(specs);
        work(&Rig {
            device,
            sizes,
            kernels: &catalog.load(device, mpsc::channel().0)?,
            slack: 1.0,
        })
    }

    /// Does `work` with the twins of `specs`.
    pub fn on_cpu<T>(
        sizes: Sizes,
        specs: &[Spec],
        work: impl FnOnce(&Rig) -> Outcome<T>,
    ) -> Outcome<T> {
        Self::on(&Device::cpu(), sizes, specs, work)
    }

    /// Returns every buffer as the kernel leaves it. One that counts arrivals is launched twice over.
    /// Only scratch that starts as zeros is carried between the two, so a counter must reset itself.
    pub(super) fn launch(
        &self,
        spec: Spec,
        grid: [usize; 3],
        values: &[Value],
    ) -> Outcome<Vec<Vec<u8>>> {
        let stream = self.device.stream()?;
        let buffers = values.iter().map(|it| stream.buffer_from(it.bytes()));
        let buffers: Vec<_> = buffers.collect::<crate::Result<_>>()?;
        let args = Vec::from_iter(
            values
                .iter()
                .zip(&buffers)
                .map(|(value, buffer)| match value {
                    Value::Scalar(scalar) => scalar as &dyn Arg,
                    Value::Wide(scalar) => scalar,
                    Value::Null => &None::<&Buffer<u8>>,
                    _ => buffer,
                }),
        );
        let planned = self.kernels.plan(spec, grid);
        // SAFETY: each case builds the arguments that its kernel states.
        let launch = || unsafe { self.kernels.launch(&stream, planned, &args) };
        launch()?;
        if matches!(spec, Spec::Attention(_) | Spec::Pick) {
            for (value, buffer) in values.iter().zip(&buffers) {
                if matches!(value, Value::Buffer(_, Some(_)) | Value::Record(_)) {
                    stream.write(buffer, value.bytes())?;
                }
            }
            launch()?;
        }
        let read = |(value, buffer): (&Value, &Buffer<u8>)| match value {
            Value::Weights(_) => Ok(Vec::new()),
            _ => Ok(stream.read(buffer)?.wait()?),
        };
        values.iter().zip(&buffers).map(read).collect()
    }

    pub(super) fn launch_twin(
        &self,
        spec: Spec,
        grid: [usize; 3],
        values: &[Value],
    ) -> Outcome<Vec<Vec<u8>>> {
        Self::on_cpu(self.sizes, &[spec], |rig| rig.launch(spec, grid, values))
    }

    pub(super) fn compare(&self, spec: Spec, grid: [usize; 3], values: &[Value]) -> Outcome {
        let ours = self.launch(spec, grid, values)?;
        self.compare_results(spec, values, [ours, self.launch_twin(spec, grid, values)?])
    }

    /// Takes what the kernel left in the buffers of `values`, and then what its twin did.
    pub(super) fn compare_results(
        &self,
        spec: Spec,
        values: &[Value],
        results: [Vec<Vec<u8>>; 2],
    ) -> Outcome {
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
            for (at, (&a, &b)) in ours.iter().zip(&twin).take(len).enumerate() {
                let is_integer = exact_words && !b.is_normal();
                let agree =
                    a.to_bits() == b.to_bits() || (!is_integer && self.is_close(a, b, tolerance));
                expect(agree, || {
                    format!("element {at} of argument {position} is {a:e}, not {b:e}\nin {spec:?}")
                })?;
            }
        }
        Ok(())
    }

    pub(super) fn is_close(&self, ours: f32, twins: f32, tolerance: f32) -> bool {
        (ours - twins).abs() <= self.slack * tolerance * twins.abs().max(1.0)
    }
}
