//! The sizes that kernels are compiled for. A *pitch* is a size with its padding.

use super::structs::PAGE_TOKENS;
use crate::model::quant::DType;
use crate::model::quant::packing::{Packing, SPAN};

/// Matrices are padded with zeros to a multiple of this both ways, so every tile is whole.
const MATRIX_MULTIPLE: usize = 64;

/// The sizes that all layers of a model have in common.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sizes {
    /// In a quantised model, what the weights are unpacked to.
    pub weight_type: DType,
    /// Whether the model is quantised, so that each matrix has a [`Packing`].
    pub is_packed: bool,
    pub hidden: usize,
    pub hidden_pitch: usize,
    pub vocab: usize,
    pub vocab_pitch: usize,
    /// The cosines and sines of a row, for all of the model's ropes.
    pub rope_pairs: usize,
    pub epsilon: f32,
}

impl Sizes {
    /// With no `weight_type`, the model is quantised. There is no rope yet.
    pub fn new(weight_type: Option<DType>, hidden: usize, vocab: usize, epsilon: f32) -> Self {
        let is_packed = weight_type.is_none();
        Self {
            weight_type: weight_type.unwrap_or(DType::F16),
            is_packed,
            hidden,
            hidden_pitch: padded(hidden, is_packed),
            vocab,
            vocab_pitch: padded(vocab, is_packed),
            rope_pairs: 0,
            epsilon,
        }
    }

    /// Pads a side of a matrix.
    pub fn pitch(&self, size: usize) -> usize {
        padded(size, self.is_packed)
    }

    pub fn matrix_bytes(&self, packing: Option<Packing>, shape: [usize; 2]) -> usize {
        let plain = shape[0] * shape[1] * self.weight_type.bytes();
        packing.map_or(plain, |packing| packing.bytes(shape))
    }

    /// What RMSNorm multiplies a row of the residual by.
    pub(super) fn norm_scale(&self, sum_of_squares: f32) -> f32 {
        (sum_of_squares / self.hidden as f32 + self.epsilon)
            .sqrt()
            .recip()
    }
}

fn padded(size: usize, is_packed: bool) -> usize {
    size.next_multiple_of(if is_packed { SPAN } else { MATRIX_MULTIPLE })
}

/// The heads of one layer's attention, or those of them that a rank holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Heads {
    pub queries: usize,
    pub kv: usize,
    pub size: usize,
    pub pitch: usize,
    /// Whether each query is followed by a gate for its output.
    pub is_gated: bool,
    /// Of the query, key and value heads side by side.
    pub joined_pitch: usize,
    /// Of attention's output.
    pub attended_pitch: usize,
}

impl Heads {
    pub fn new(sizes: Sizes, queries: usize, kv: usize, size: usize, is_gated: bool) -> Self {
        Self {
            queries,
            kv,
            size,
            pitch: size.next_multiple_of(8),
            is_gated,
            joined_pitch: sizes.pitch(((1 + usize::from(is_gated)) * queries + 2 * kv) * size),
            attended_pitch: sizes.pitch(queries * size),
        }
    }

    /// The query, key and value heads together.
    pub fn joined(&self) -> usize {
        self.queries + 2 * self.kv
    }

    /// Where one of those begins in a row of their product.
    pub(super) fn joined_column(&self, head: usize) -> usize {
        (head + usize::from(self.is_gated) * head.min(self.queries)) * self.size
    }

    /// Where a key is in a layer's cache. Its value follows it.
    pub fn cache_index(&self, page: usize, offset: usize, kv_head: usize) -> usize {
        ((page * self.kv + kv_head) * PAGE_TOKENS + offset) * 2 * self.pitch
    }

    pub(super) fn defines(&self) -> Vec<(&'static str, usize)> {
        vec![
            ("HEADS", self.queries),
            ("KV_HEADS", self.kv),
            ("HEAD_SIZE", self.size),
            ("HEAD_PITCH", self.pitch),
            ("IS_GATED", self.is_gated.into()),
            ("JOINED_PITCH", self.joined_pitch),
            ("ATTENDED_PITCH", self.attended_pitch),
        ]
    }
}
