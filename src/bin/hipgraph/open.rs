//! Opens the device and the model that the flags name.

use std::cell::Cell;

use hipgraph::model::{Checkpoint, Config, Decoder, DecoderOptions, Quantization, Source, locate};
use hipgraph::{Backend, Device};

use crate::Result;
use crate::args::{DeviceChoice, Quantize, ResidentModel, Weights};
use crate::console::progress_bar;
use crate::output::notice;
use crate::ranks::Ranks;

/// The device that `--device` names, or else the strongest.
pub fn device(choice: &DeviceChoice) -> hipgraph::Result<Device> {
    let backend = match choice.backend.named() {
        Some(backend) => backend,
        None => {
            let best = Device::best()?;
            if best.info().backend == Backend::Cpu {
                notice!(
                    "No usable GPU was found, so this runs on the CPU back end. `hipgraph doctor` says why."
                );
            }
            if choice.device.is_none() {
                return Ok(best);
            }
            best.info().backend
        }
    };
    let ordinal = choice
        .device
        .map_or_else(|| backend.strongest_device(), Ok)?;
    Device::open(backend, ordinal)
}

pub fn checkpoint(id_or_dir: &str) -> Result<Checkpoint> {
    let (bar, announced) = (progress_bar("Downloading"), Cell::new(false));
    let path = locate(id_or_dir, move |progress| {
        if !announced.replace(true) {
            notice!("Downloading {id_or_dir} into the Hugging Face cache.");
        }
        bar(progress);
    })?;
    Ok(Checkpoint::open(path)?)
}

/// `source`, or what `--quantize` makes of it.
pub fn quantized<'a>(source: &'a Source<'a>, choice: Option<Quantize>) -> Source<'a> {
    match choice {
        None => *source,
        Some(Quantize::Q8_0) => Source::Quantized(source, Quantization::Q8_0),
        Some(Quantize::Q4_0) => Source::Quantized(source, Quantization::Q4_0),
    }
}

pub fn decoder(
    device: &Device,
    ranks: &Ranks,
    source: Source<'_>,
    options: &DecoderOptions,
) -> Result<Decoder> {
    let decoder = Decoder::lead(
        &ranks.join(device, source)?,
        source,
        options,
        progress_bar("Loading"),
    )?;
    if let Some(fault) = decoder.kernel_fault() {
        notice!(
            "warning: on this card, {fault}. Using plain kernels, which are slower. Please report this, with the file from `hipgraph doctor --report FILE`."
        );
    }
    if let Some(fault) = decoder.blas_fault() {
        notice!("Using hipgraph's own kernel in place of the installed BLAS: {fault}.");
    }
    if let Some(fault) = decoder.speculation_fault() {
        notice!("Decoding may be slower, since {fault}.");
    }
    if decoder.max_batch() < options.max_batch {
        notice!(
            "The batch is cut to {}, since each request's recurrent state takes {:.1} MiB of the KV cache.",
            decoder.max_batch(),
            decoder.recurrent_state_bytes() as f64 / f64::from(1 << 20)
        );
    }
    Ok(decoder)
}

/// A decoder for up to `batch` requests of any length, which keeps every graph that it captures.
pub fn resident_decoder(
    device: &Device,
    ranks: &Ranks,
    checkpoint: &Checkpoint,
    choice: &ResidentModel,
    batch: usize,
) -> Result<Decoder> {
    let mut options = DecoderOptions::default();
    (options.max_batch, options.max_graphs) = (batch, usize::MAX);
    options.max_context_tokens = choice.context.unwrap_or(usize::MAX);
    options.kv_cache_bytes = choice.kv_cache.map(|mebibytes| mebibytes << 20);
    // The CPU's memory is everybody's.
    let is_cpu = device.info().backend == Backend::Cpu;
    let share = if is_cpu { 0.25 } else { 0.8 };
    options.max_kv_cache_share = Some(share / ranks.sharing(&choice.device) as f64);
    options.blas = !choice.no_blas;
    let drafting = choice.drafting.on_ranks(ranks.count());
    let load = |source: Source<'_>, options: &_| decoder(device, ranks, source, options);
    let decoder =
        drafting.with_source(checkpoint.into(), choice.weights.quantize, options, load)?;
    notice!(
        "The KV cache has room for {} tokens in {:.1} MiB.",
        decoder.kv_cache_tokens(),
        decoder.kv_cache_bytes() as f64 / f64::from(1 << 20)
    );
    let tokens = decoder.context_tokens();
    if choice.context.is_some_and(|wanted| wanted > tokens) {
        notice!(
            "The context is cut to {tokens} tokens, which is all that the model or the KV cache holds."
        );
    }
    Ok(decoder)
}

/// A real model or a shape.
pub enum Model {
    Checkpoint(Box<Checkpoint>),
    Shape(Config),
}

impl Model {
    pub fn open(weights: &Weights, shape: Option<&str>) -> Result<Self> {
        Ok(match shape {
            Some(name) => Self::Shape(Config::shape(name)?),
            None => Self::Checkpoint(checkpoint(&weights.model)?.into()),
        })
    }

    pub fn source(&self) -> Source<'_> {
        match self {
            Self::Checkpoint(checkpoint) => Source::Checkpoint(checkpoint),
            Self::Shape(config) => Source::Random(config),
        }
    }
}
