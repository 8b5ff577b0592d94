//! The arguments that the cases give their kernels.

use bytemuck::{Pod, Zeroable, cast_slice};

use crate::model::kernels::random::random_bits;
use crate::model::kernels::rotate::Rotation;
use crate::model::kernels::{Heads, PAGE_TOKENS, Row, Sequence, Sizes};
use crate::model::quant::DType;
use crate::model::quant::number::narrowed;

const VOCAB: usize = 2100;

/// An argument, and for an output the type and the number of the elements to compare.
#[derive(Clone)]
pub(super) enum Value {
    Scalar(u32),
    Wide(usize),
    Null,
    /// An input that is too large to read back.
    Weights(Vec<u8>),
    Buffer(Vec<u8>, Option<(DType, usize)>),
    /// An output whose 32-bit words are equal, or floats that are close.
    Record(Vec<u8>),
}

impl Value {
    pub fn only_if(self, is_passed: bool) -> Self {
        if is_passed { self } else { Self::Null }
    }

    /// What its buffer starts with.
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Weights(bytes) | Self::Buffer(bytes, _) | Self::Record(bytes) => bytes,
            _ => &[],
        }
    }
}

pub(super) fn given<T: Pod>(values: &[T]) -> Value {
    Value::Buffer(cast_slice(values).to_vec(), None)
}

/// A long run repeats, which is faster than drawing it. The period is prime, so rows still differ.
pub(super) fn noise(dtype: DType, len: usize, (low, high): (f32, f32)) -> Vec<u8> {
    const PERIOD: usize = 65_521;
    let draw =
        |at| low + (high - low) * random_bits(len as u64, at as u64) as f32 / u32::MAX as f32;
    let mut bytes = narrowed(dtype, (0..len.min(PERIOD)).map(draw)).repeat(len.div_ceil(PERIOD));
    bytes.truncate(len * dtype.bytes());
    bytes
}

pub(super) fn record<T: Pod>(values: &[T]) -> Value {
    Value::Record(cast_slice(values).to_vec())
}

pub(super) fn input(dtype: DType, len: usize) -> Value {
    Value::Buffer(noise(dtype, len, (-1.0, 1.0)), None)
}

/// It starts as noise too, so that a stray or missing write shows.
pub(super) fn output(dtype: DType, len: usize, compared: usize) -> Value {
    Value::Buffer(noise(dtype, len, (-1.0, 1.0)), Some((dtype, compared)))
}

/// With no type, those of a quantised model.
pub fn sizes(weight_type: impl Into<Option<DType>>) -> Sizes {
    Sizes {
        rope_pairs: 70,
        ..Sizes::new(weight_type.into(), 120, VOCAB, 1e-5)
    }
}

pub(super) fn rotation(sizes: Sizes, head_size: usize) -> Rotation {
    let heads = Heads::new(sizes, 4, 1, head_size, false);
    Rotation {
        heads,
        first_pair: 2,
        norms_values: head_size > 256,
    }
}

pub(super) const GREEDY: Sequence = Sequence {
    token: 17,
    position: 992,
    start: 991,
    drafted: 0,
    seed: 99,
    temperature: 0.0,
    top_p: 1.0,
    top_k: 0,
    min_p_key: u32::MAX,
    repetition_penalty: 1.0,
    presence_penalty: 0.0,
    frequency_penalty: 0.0,
    top_logprobs: 0,
    is_biased: 0,
    is_masked: 0,
};

/// `live` rows of slot 1, whose places run backwards, and pad rows up to `count`.
pub(super) fn rows(count: usize, live: usize) -> Value {
    let row = |index: usize| Row {
        slot: 1,
        length: 9 + index as u32,
        place: (live - index) as u32,
        settled: 0,
    };
    let mut rows: Vec<_> = (0..live).map(row).collect();
    rows.resize(count, Row::zeroed());
    given(&rows)
}

/// A cache with room for the places of [`rows`].
pub(super) fn cache(heads: Heads, live: usize) -> Value {
    let len = heads.cache_index(live / PAGE_TOKENS + 1, 0, 0);
    output(DType::F16, len, len)
}
