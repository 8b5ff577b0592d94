//! Large products by cuBLAS or rocBLAS, as foreign calls that a graph can hold.
#![allow(unsafe_code)]

mod library;

use std::sync::{Arc, mpsc};

use bytemuck::Zeroable;
use parking_lot::Mutex;

use self::library::Handle;
use crate::model::kernels::{Arguments, Kernels, Row, Sizes, Spec, Target, tiled_linear};
use crate::model::layers::Gemm;
use crate::model::quant::DType;
use crate::model::quant::number::{narrowed, widened};
use crate::{Arg, Buffer, Error, Foreign, ForeignCall, Result, Stream};

pub(crate) struct Blas {
    name: &'static str,
    /// Tells this installation from others.
    pub identity: String,
    /// Of the weights too.
    input_type: DType,
    /// Each call shares it, so that it outlives every graph which holds its kernels.
    handle: Arc<Mutex<Handle>>,
    /// Left to itself, the library would allocate one that no graph pins.
    workspace: Buffer<u8>,
}

impl Blas {
    /// The vendor's library, checked against our own kernel, or `None` if it is not installed.
    pub(super) fn open(stream: &Stream, sizes: Sizes, target: Target) -> Result<Option<Self>> {
        let Some((name, file)) = library::find(stream.device().info())? else {
            return Ok(None);
        };
        let identity = library::identity(&file);
        let workspace_bytes = library::workspace_bytes(&stream.device().info().arch);
        // A handle belongs to the current device, and in a foreign call that is the stream's.
        let (backend, (sender, receiver)) = (stream.device().info().backend, mpsc::channel());
        let create = move |_: &ForeignCall| {
            let handle = Arc::new(Mutex::new(Handle::new(backend, &file, workspace_bytes)?));
            sender.send(handle).map_err(Error::other)
        };
        // SAFETY: it queues nothing, and outside a step it runs once.
        unsafe { stream.foreign(Foreign::new(name, create), &[]) }?;
        let blas = Self {
            name,
            identity,
            input_type: sizes.weight_type,
            handle: receiver.try_recv().map_err(Error::other)?,
            workspace: stream.zeros(workspace_bytes)?.labelled("BLAS workspace"),
        };
        blas.check(stream, sizes, target)?;
        Ok(Some(blas))
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Queues a product. `output` holds it in the type that `gemm` names, and lies apart from the
    /// other two. The first product of a shape must come outside a capture.
    pub(super) fn multiply(
        &self,
        stream: &Stream,
        gemm: Gemm,
        [weights, input, output]: [&Buffer<u8>; 3],
    ) -> Result<()> {
        let (input_type, handle) = (self.input_type, self.handle.clone());
        let row_bytes = gemm.columns * input_type.bytes();
        let weights = weights.view(..gemm.outputs * row_bytes)?;
        let input = input.view(..gemm.rows * row_bytes)?;
        let output = output.view(..gemm.rows * gemm.outputs * gemm.output_type.bytes())?;
        // SAFETY: the call declares these four buffers, in the order and sizes that `queue` needs.
        let queue =
            move |call: &ForeignCall| unsafe { handle.lock().queue(call, gemm, input_type) };
        let call = Foreign::new(self.name, queue).key(gemm);
        // SAFETY: the product goes on the stream that it is handed. It stays inside these buffers,
        // and depends on nothing else.
        unsafe { stream.foreign(call, &[&weights, &input, &output, &self.workspace]) }
    }

    /// Multiplies small whole numbers both ways. Every sum is exact in any order and in any of the
    /// types, so the results must be equal.
    fn check(&self, stream: &Stream, sizes: Sizes, target: Target) -> Result<()> {
        let (rows, outputs, columns) = (64, 128, 64);
        let matrix = |lines: usize| {
            let element = |at: usize| (at * (at + lines) % 1009 % 5) as f32 - 2.0;
            stream.buffer_from(&narrowed(
                self.input_type,
                (0..lines * columns).map(element),
            ))
        };
        let (weights, input) = (matrix(outputs)?, matrix(rows)?);
        let result = |output: &Buffer<u8>, dtype| -> Result<Vec<f32>> {
            let sums = widened(dtype, &stream.read(output)?.wait()?);
            Ok(sums[..rows * outputs].to_vec())
        };

        let ours = stream.zeros(rows * outputs * size_of::<f32>())?;
        let kernel = target.tiled_linear(sizes, rows, None, outputs, None);
        let grid = kernel.grid(rows, outputs, 1);
        let (kernels, planned) =
            Kernels::single(stream.device(), sizes, Spec::TiledLinear(kernel), grid)?;
        let none = None::<&Buffer<u8>>;
        let args = tiled_linear::Named::<&dyn Arg> {
            rows: &stream.buffer_from(&vec![
                Row {
                    length: 1,
                    ..Row::zeroed()
                };
                rows
            ])?,
            weights: &weights,
            input: &input,
            output: &ours,
            outputs: &(outputs as u32),
            columns: &(columns as u32),
            bias: &none,
            tiles: &none,
            members: &none,
        };
        // SAFETY: each buffer was made above for this shape.
        unsafe { kernels.launch(stream, planned, &args.into_list()) }?;
        let expected = result(&ours, DType::F32)?;

        for output_type in [DType::F32, self.input_type] {
            let theirs = stream.zeros(rows * outputs * size_of::<f32>())?;
            let gemm = Gemm {
                rows,
                outputs,
                columns,
                output_type,
            };
            self.multiply(stream, gemm, [&weights, &input, &theirs])?;
            if result(&theirs, output_type)? != expected {
                let name = self.name;
                return Err(Error::other(format!(
                    "{name} gave wrong sums in a test product"
                )));
            }
        }
        Ok(())
    }
}
