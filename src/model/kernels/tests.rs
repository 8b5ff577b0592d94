//! Each kernel against its Rust twin, on random inputs. They need a GPU, and fail without one:
//! `HIPGRAPH_TEST_BACKEND=hip cargo test --lib -- --ignored`.

mod attending;
mod delta;
mod drafts;
mod experts;
mod packed;
mod products;
pub(super) mod rig;
mod rowwise;
mod sampling;

use bytemuck::Zeroable;

use self::rig::{Value, given};
use super::{Heads, PAGE_TOKENS, Row, Sizes};
use crate::model::quant::DType;

const VOCAB: usize = 2100;

/// With no type, those of a quantised model.
fn sizes(weight_type: impl Into<Option<DType>>) -> Sizes {
    Sizes {
        rope_pairs: 70,
        ..Sizes::new(weight_type.into(), 120, VOCAB, 1e-5)
    }
}

fn rotation(sizes: Sizes, head_size: usize) -> super::rotate::Rotation {
    let heads = Heads::new(sizes, 4, 1, head_size, false);
    super::rotate::Rotation {
        heads,
        first_pair: 2,
        norms_values: head_size > 256,
    }
}

const GREEDY: super::Sequence = super::Sequence {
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
fn rows(count: usize, live: usize) -> Value {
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
fn cache(heads: Heads, live: usize) -> Value {
    let len = heads.cache_index(live / PAGE_TOKENS + 1, 0, 0);
    rig::output(DType::F16, len, len)
}
