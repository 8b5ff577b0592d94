//! Where a decoder's weights come from.

use crate::model::checkpoint::Checkpoint;
use crate::model::config::Config;
use crate::model::error::{Error, Result};
use crate::model::layers::{Share, Storage};
use crate::model::quant::DType;
use crate::model::quant::blocks::BlockType;

/// The weights of a [`Decoder`](crate::model::Decoder). A `&Checkpoint` converts into one.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Source<'a> {
    /// A model's own. They keep the type that they are stored in. A mix of unquantised types
    /// becomes f32 in safetensors, and f16 in GGUF.
    Checkpoint(&'a Checkpoint),
    /// Random bf16 weights of a model's shape, for timing. They are the same every time. Experts are
    /// MXFP4 if the model's own are.
    Random(&'a Config),
    /// Those of an unquantised source, quantised as they load. The head is always Q8_0. Routers,
    /// and experts in MXFP4, stay as they are.
    ///
    /// ```
    /// use hipgraph::Device;
    /// use hipgraph::model::{Checkpoint, Decoder, DecoderOptions, Quantization, Source};
    ///
    /// let checkpoint = Checkpoint::open("tests/fixtures/llama")?;
    /// let source = Source::Quantized(&Source::Checkpoint(&checkpoint), Quantization::Q8_0);
    /// let decoder = Decoder::new(&Device::best()?, source, &DecoderOptions::default(), |_| ())?;
    /// # Ok::<(), hipgraph::model::Error>(())
    /// ```
    Quantized(&'a Source<'a>, Quantization),
    /// Those of a model, and of a smaller one with the same vocabulary that drafts for it. To
    /// quantise the draft too, give it as `Quantized` itself.
    WithDraft(&'a Source<'a>, &'a Source<'a>),
}

/// A type that weights can be quantised to as they load. Each is GGUF's type of that name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantization {
    /// 8.5 bits a weight.
    Q8_0,
    /// 4.5 bits a weight.
    Q4_0,
}

impl<'a> From<&'a Checkpoint> for Source<'a> {
    fn from(checkpoint: &'a Checkpoint) -> Self {
        Self::Checkpoint(checkpoint)
    }
}

impl<'a> Source<'a> {
    /// The model's sizes and settings.
    pub fn config(self) -> &'a Config {
        match self {
            Self::Checkpoint(checkpoint) => checkpoint.config(),
            Self::Random(config) => config,
            Self::Quantized(source, _) | Self::WithDraft(source, _) => source.config(),
        }
    }

    /// Checks that the model can be split over `ranks`, before any has started.
    ///
    /// # Errors
    /// [`Error::CannotSplit`], and those of sizes or a quantisation
    /// that no decoder takes.
    pub fn check_split(self, ranks: usize) -> Result<()> {
        self.share(0, ranks, false).map(drop)
    }

    /// `None` if the weights are random.
    pub(crate) fn checkpoint(self) -> Option<&'a Checkpoint> {
        match self {
            Self::Checkpoint(checkpoint) => Some(checkpoint),
            Self::Random(_) => None,
            Self::Quantized(source, _) | Self::WithDraft(source, _) => source.checkpoint(),
        }
    }

    /// Whether a kernel makes the weights. Random ones that are to be quantised are made on the host.
    pub(super) fn is_made_on_device(self, share: &Share) -> bool {
        self.checkpoint().is_none() && !share.needs.sizes.is_packed
    }

    pub(super) fn draft(self) -> Option<Self> {
        match self {
            Self::Checkpoint(_) | Self::Random(_) => None,
            Self::Quantized(source, _) => source.draft(),
            Self::WithDraft(_, draft) => Some(*draft),
        }
    }

    pub(crate) fn share(self, rank: usize, ranks: usize, with_draft_head: bool) -> Result<Share> {
        let mut model = self.config().architecture()?;
        model.draft_head = model.draft_head.filter(|_| with_draft_head);
        Share::new(&model, &self.storage()?, rank, ranks)
    }

    pub(crate) fn storage(self) -> Result<Storage> {
        let (mut storage, quantization) = match self {
            Self::Checkpoint(checkpoint) => return checkpoint.storage(),
            Self::WithDraft(source, _) => return source.storage(),
            Self::Random(config) => return random_storage(config),
            Self::Quantized(source, quantization) => (source.storage()?, quantization),
        };
        // Experts in MXFP4 stay so. They are published beside other weights that are not quantised.
        let is_quantized = storage.blocks.values().any(|it| *it != BlockType::MXFP4);
        if is_quantized || storage.quantize_to.is_some() {
            return Err(Error::AlreadyQuantized);
        }
        storage.weight_type = None;
        storage.quantize_to = Some(match quantization {
            Quantization::Q8_0 => BlockType::Q8_0,
            Quantization::Q4_0 => BlockType::Q4_0,
        });
        Ok(storage)
    }
}

fn random_storage(config: &Config) -> Result<Storage> {
    let mut storage = Storage::default();
    if config.has_mxfp4_experts() {
        let tensors = Share::tensors(&config.architecture()?)?.into_iter();
        let experts = tensors.filter(|it| it.experts.is_some() && it.is_typical());
        storage.blocks = experts.map(|it| (it.name, BlockType::MXFP4)).collect();
    }
    storage.weight_type = storage.blocks.is_empty().then_some(DType::Bf16);
    Ok(storage)
}
