//! Calls a step in the way that candle needs, eagerly and under capture alike.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::CudaStream;
use candle_core::cuda::cudarc::driver::sys::CUstreamCaptureStatus;
use candle_core::{CudaDevice, DType, Tensor, bail};

use crate::{Error, Result};

pub(crate) struct Runner {
    device: CudaDevice,
    stream: Arc<CudaStream>,
    /// Where steps leave their outputs, by length and type. What a step allocates cannot outlive
    /// it in a graph, so these are made by the warm-up.
    outputs: HashMap<(usize, DType), Tensor>,
}

impl Runner {
    pub fn new(device: &CudaDevice) -> Self {
        Self {
            device: device.clone(),
            stream: device.cuda_stream(),
            outputs: HashMap::new(),
        }
    }

    /// Calls `step`, and returns its output in a tensor that later steps overwrite.
    pub fn call(&mut self, step: impl FnOnce() -> candle_core::Result<Tensor>) -> Result<Tensor> {
        self.forget_failed_frees();
        // candle uploads the layout of a strided operation from a temporary. With this cache on,
        // the warm-up leaves each on the device, and the capture finds it there.
        let _uploads = self.device.enable_cuda_graph_htod_cache();
        let status = self.stream.capture_status().w()?;
        let capturing = status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;

        let kept = step().and_then(|output| self.keep(&output, capturing));
        let frees = self.stream.context().check_err();
        let result = kept.and_then(|kept| frees.w().map(|()| kept));
        result.map_err(match capturing {
            true => Error::in_capture,
            false => Error::Candle,
        })
    }

    /// cudarc cannot fail in `drop`, so it notes a failed free and fails whichever call comes next.
    /// Nothing serious is lost here: the driver repeats a device's fault at every call.
    pub fn forget_failed_frees(&self) {
        let _ = self.stream.context().check_err();
    }

    fn keep(&mut self, output: &Tensor, capturing: bool) -> candle_core::Result<Tensor> {
        let key @ (length, dtype) = (output.elem_count(), output.dtype());
        if !self.outputs.contains_key(&key) {
            if capturing {
                bail!(
                    "the step returned {dtype:?} of shape {:?}, which its warm-up did not; \
                     give each shape a bucket of its own",
                    output.dims()
                );
            }
            let device = candle_core::Device::Cuda(self.device.clone());
            let kept = Tensor::zeros(length, dtype, &device)?;
            self.outputs.insert(key, kept);
        }
        let kept = &self.outputs[&key];
        kept.slice_set(&output.contiguous()?.flatten_all()?, 0, 0)?;
        kept.reshape(output.shape())
    }
}
