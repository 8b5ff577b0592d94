//! One layer of attention, in tensor operations.
//!
//! Its shapes depend on the bucket alone: the KV cache has a fixed size, the token and the position
//! are on the device, and a mask hides the rest of the bucket.

use hipgraph::{Engine, Param, Result};

use crate::tensor::{Context, Tensor};

pub const MAX_CONTEXT: u32 = 16;
const VOCAB: u32 = 16;
const WIDTH: u32 = 8;

pub struct Model {
    embeddings: Tensor,
    positions: Tensor,
    /// For queries, keys and values.
    projections: [Tensor; 3],
    head: Tensor,
    keys: Tensor,
    values: Tensor,
    token: Param<u32>,
    position: Param<u32>,
}

impl Model {
    pub fn new(engine: &Engine<u32>) -> Result<Self> {
        let context = Context::new(engine.stream())?;
        let weights = |seed: u32, rows: u32| {
            Tensor::from_fn(&context, (rows, WIDTH), |i| {
                ((seed + i * i) as f32).sin() / 2.0
            })
        };
        let cache = || Tensor::from_fn(&context, (MAX_CONTEXT, WIDTH), |_| 0.0);
        Ok(Self {
            embeddings: weights(1, VOCAB)?,
            positions: weights(2, MAX_CONTEXT)?,
            projections: [weights(3, WIDTH)?, weights(4, WIDTH)?, weights(5, WIDTH)?],
            head: weights(6, VOCAB)?,
            keys: cache()?,
            values: cache()?,
            token: engine.param(0)?.within(0..VOCAB)?,
            position: engine.param(0)?.within(0..MAX_CONTEXT)?,
        })
    }

    /// Empties the KV cache, in place.
    pub fn reset(&mut self) -> Result<()> {
        self.keys.clear()?;
        self.values.clear()
    }

    pub fn set_inputs(&self, token: u32, position: u32) -> Result<()> {
        self.token.set(token)?;
        self.position.set(position)
    }

    /// The logits of the next token. `context` is the bucket, and is more than the position.
    pub fn forward(&mut self, context: u32) -> Result<Tensor> {
        let position = &self.position;
        let x = (self.embeddings.get_row(&self.token)?).add(&self.positions.get_row(position)?)?;
        let [to_query, to_key, to_value] = &self.projections;
        self.keys.set_row(position, &x.matmul(to_key)?)?;
        self.values.set_row(position, &x.matmul(to_value)?)?;

        let keys = self.keys.first_rows(context)?;
        let values = self.values.first_rows(context)?;
        let scores = x.matmul(to_query)?.matmul_transposed(&keys)?;
        let attended = scores.softmax(position)?.matmul(&values)?;
        x.add(&attended)?.matmul_transposed(&self.head)
    }
}
