//! A view of one stored tensor, and the number types it may have.

use half::{bf16, f16};

use super::blocks::BlockType;

/// The number types that weights may be stored in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum DType {
    Bf16,
    F16,
    F32,
}

impl DType {
    pub(crate) fn of(stored: safetensors::Dtype) -> Option<Self> {
        match stored {
            safetensors::Dtype::BF16 => Some(Self::Bf16),
            safetensors::Dtype::F16 => Some(Self::F16),
            safetensors::Dtype::F32 => Some(Self::F32),
            _ => None,
        }
    }

    /// The size of one element.
    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }
}

/// How a tensor's elements are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Format {
    Plain(DType),
    Blocks(BlockType),
}

impl Format {
    /// The size of `len` elements, which are a whole number of blocks.
    pub(crate) fn bytes(self, len: usize) -> usize {
        match self {
            Self::Plain(dtype) => len * dtype.bytes(),
            Self::Blocks(kind) => len / kind.block_len() * kind.block_bytes(),
        }
    }
}

/// A tensor's elements, row-major and little-endian. The bytes may have any alignment.
#[derive(Clone, Copy)]
pub(crate) struct Tensor<'a> {
    pub format: Format,
    pub bytes: &'a [u8],
}

impl Tensor<'_> {
    /// One row of a matrix.
    pub(crate) fn row(self, index: usize, columns: usize) -> Self {
        let len = self.format.bytes(columns);
        let bytes = &self.bytes[index * len..][..len];
        Self { bytes, ..self }
    }

    pub(crate) fn to_f32(self) -> Vec<f32> {
        match self.format {
            Format::Plain(DType::Bf16) => self.convert(|bytes| bf16::from_le_bytes(bytes).to_f32()),
            Format::Plain(DType::F16) => self.convert(|bytes| f16::from_le_bytes(bytes).to_f32()),
            Format::Plain(DType::F32) => self.convert(f32::from_le_bytes),
            Format::Blocks(kind) => {
                let values = |index| kind.values(&kind.group(self.bytes, index));
                (0..kind.groups_in(self.bytes)).flat_map(values).collect()
            }
        }
    }

    fn convert<const N: usize>(self, element: impl Fn([u8; N]) -> f32) -> Vec<f32> {
        self.bytes
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(element)
            .collect()
    }
}
