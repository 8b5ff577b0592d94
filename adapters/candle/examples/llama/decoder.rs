//! Greedy decoding of one sequence. The same step runs eagerly or through [`Graphs`].

use candle_core::{DType, Result, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::Config;
use hipgraph::Ladder;
use hipgraph_candle::{Graphs, KvCache};

use crate::model::Llama;

pub struct Decoder {
    pub model: Llama,
    pub cache: KvCache,
    /// The step's input, which is written in place.
    pub token: Tensor,
    /// The prompt and all that has followed it.
    pub tokens: Vec<u32>,
}

impl Decoder {
    pub fn new(weights: &VarBuilder, config: &Config, buckets: Ladder) -> Result<Self> {
        let context = buckets.rungs().last().unwrap_or(0);
        let model = Llama::load(weights, config, context as usize)?;
        Ok(Self {
            cache: KvCache::new(model.kv_shape, buckets, weights.dtype(), weights.device())?,
            model,
            token: Tensor::zeros(1, DType::U32, weights.device())?,
            tokens: Vec::new(),
        })
    }

    /// Starts a new sequence: reads `prompt` in one eager step, and adds the token that follows.
    pub fn prefill(&mut self, prompt: &[u32]) -> Result<()> {
        self.cache.seek(0..prompt.len())?;
        let input = Tensor::new(prompt, self.token.device())?;
        let next = self.model.forward(&input, &self.cache)?.argmax(0)?;
        self.tokens = [prompt, &[next.to_scalar()?]].concat();
        Ok(())
    }

    /// Writes the latest token and its position to the device, and returns the step's bucket.
    pub fn write_inputs(&mut self) -> Result<u32> {
        let position = self.tokens.len() - 1;
        let latest = Tensor::new(&self.tokens[position..], self.token.device())?;
        self.token.slice_set(&latest, 0, 0)?;
        self.cache.seek(position..position + 1)
    }

    /// The step.
    pub fn next_token(&self) -> Result<Tensor> {
        self.model.forward(&self.token, &self.cache)?.argmax(0)
    }

    /// Adds one token, eagerly if there are no `graphs`.
    pub fn decode(&mut self, graphs: Option<&mut Graphs>) -> hipgraph_candle::Result<()> {
        let bucket = self.write_inputs()?;
        let next = match graphs {
            None => self.next_token()?,
            // SAFETY: the step is made of candle's operations and keeps no tensor that it makes.
            // One thread uses the device.
            Some(graphs) => unsafe { graphs.step(bucket, || self.next_token()) }?,
        };
        self.tokens.push(next.to_scalar()?);
        Ok(())
    }
}
