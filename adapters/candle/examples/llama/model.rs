//! A Llama whose step a graph can repeat. It reads the same weights as candle-transformers' own.

use std::f32::consts::TAU;

use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::ops::softmax_last_dim;
use candle_nn::rotary_emb::rope;
use candle_nn::{Embedding, Linear, RmsNorm, VarBuilder, embedding, linear_no_bias, rms_norm};
use candle_transformers::models::llama::{Config, Llama3RopeType};
use hipgraph_candle::{KvCache, KvShape, KvView};

pub struct Llama {
    embedding: Embedding,
    layers: Vec<Layer>,
    pub norm: RmsNorm,
    head: Linear,
    /// The rotary tables, with a row for each position.
    cos: Tensor,
    sin: Tensor,
    heads: usize,
    pub kv_shape: KvShape,
}

struct Layer {
    attention_norm: RmsNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    out: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

/// What a step's layers share.
struct Step<'a> {
    cache: KvView<'a>,
    cos: Tensor,
    sin: Tensor,
    /// `(1, heads, tokens, bucket)`.
    mask: Tensor,
}

impl Llama {
    /// Loads a model for sequences of up to `context` tokens.
    pub fn load(weights: &VarBuilder, config: &Config, context: usize) -> Result<Self> {
        let (vocab, hidden) = (config.vocab_size, config.hidden_size);
        let kv_shape = KvShape {
            layers: config.num_hidden_layers,
            batch: 1,
            kv_heads: config.num_key_value_heads,
            head_size: hidden / config.num_attention_heads,
        };
        let embedding = embedding(vocab, hidden, weights.pp("model.embed_tokens"))?;
        let head = match config.tie_word_embeddings {
            true => Linear::new(embedding.embeddings().clone(), None),
            false => linear_no_bias(hidden, vocab, weights.pp("lm_head"))?,
        };
        let layers = (0..kv_shape.layers)
            .map(|index| Layer::load(&weights.pp("model.layers").pp(index), config));
        let angles = rotary_angles(config, context, weights.device())?;
        Ok(Self {
            embedding,
            layers: layers.collect::<Result<_>>()?,
            norm: rms_norm(hidden, config.rms_norm_eps, weights.pp("model.norm"))?,
            head,
            cos: angles.cos()?.to_dtype(weights.dtype())?,
            sin: angles.sin()?.to_dtype(weights.dtype())?,
            heads: config.num_attention_heads,
            kv_shape,
        })
    }

    /// The logits that follow `tokens`, which are at the positions that `cache` was last set to.
    pub fn forward(&self, tokens: &Tensor, cache: &KvCache) -> Result<Tensor> {
        let cache = cache.view()?;
        let step = Step {
            cos: self.cos.index_select(cache.positions(), 0)?,
            sin: self.sin.index_select(cache.positions(), 0)?,
            mask: cache.mask().broadcast_left((1, self.heads))?.contiguous()?,
            cache,
        };
        let mut x = self.embedding.forward(tokens)?;
        for (index, layer) in self.layers.iter().enumerate() {
            x = (self.attention(index, &x.apply(&layer.attention_norm)?, &step)? + x)?;
            x = (layer.mlp(&x.apply(&layer.mlp_norm)?)? + x)?;
        }
        let last = x.narrow(0, x.dim(0)? - 1, 1)?;
        last.apply(&self.norm)?.apply(&self.head)?.squeeze(0)
    }

    fn attention(&self, index: usize, x: &Tensor, step: &Step) -> Result<Tensor> {
        let (layer, tokens) = (&self.layers[index], x.dim(0)?);
        let (kv_heads, head_size) = (self.kv_shape.kv_heads, self.kv_shape.head_size);
        let by_head = |projection: &Linear| {
            let projected = x.apply(projection)?.reshape((1, tokens, (), head_size))?;
            projected.transpose(1, 2)?.contiguous()
        };
        let queries = rope(&by_head(&layer.query)?, &step.cos, &step.sin)?;
        let keys = rope(&by_head(&layer.key)?, &step.cos, &step.sin)?;
        let (keys, values) = step.cache.append(index, &keys, &by_head(&layer.value)?)?;

        // Query heads that share a key head are rows of one product, so the cache is not copied.
        let grouped = |x: &Tensor| x.reshape((1, kv_heads, (), x.dim(D::Minus1)?));
        let scores = (grouped(&queries)?.matmul(&keys.t()?)? / (head_size as f64).sqrt())?;
        let attended = softmax_last_dim(&(scores + grouped(&step.mask)?)?)?.matmul(&values)?;
        let by_token = attended.reshape(queries.shape())?.transpose(1, 2)?;
        by_token.reshape((tokens, ()))?.apply(&layer.out)
    }
}

impl Layer {
    fn load(weights: &VarBuilder, config: &Config) -> Result<Self> {
        let (hidden, mlp) = (config.hidden_size, config.intermediate_size);
        let keys = hidden / config.num_attention_heads * config.num_key_value_heads;
        let norm = |name| rms_norm(hidden, config.rms_norm_eps, weights.pp(name));
        let linear = |inputs, outputs, name| linear_no_bias(inputs, outputs, weights.pp(name));
        Ok(Self {
            attention_norm: norm("input_layernorm")?,
            query: linear(hidden, hidden, "self_attn.q_proj")?,
            key: linear(hidden, keys, "self_attn.k_proj")?,
            value: linear(hidden, keys, "self_attn.v_proj")?,
            out: linear(hidden, hidden, "self_attn.o_proj")?,
            mlp_norm: norm("post_attention_layernorm")?,
            gate: linear(hidden, mlp, "mlp.gate_proj")?,
            up: linear(hidden, mlp, "mlp.up_proj")?,
            down: linear(mlp, hidden, "mlp.down_proj")?,
        })
    }

    fn mlp(&self, x: &Tensor) -> Result<Tensor> {
        (x.apply(&self.gate)?.silu()? * x.apply(&self.up)?)?.apply(&self.down)
    }
}

/// The angle of each pair of a head's elements at each position.
fn rotary_angles(config: &Config, context: usize, device: &Device) -> Result<Tensor> {
    let pairs = config.hidden_size / config.num_attention_heads / 2;
    let frequencies = (0..pairs).map(|pair| {
        let frequency = config.rope_theta.powf(-(pair as f32) / pairs as f32);
        match &config.rope_scaling {
            // Llama 3 slows the pairs that turn only a few times within its first context length.
            Some(scaling) if matches!(scaling.rope_type, Llama3RopeType::Llama3) => {
                let turns = scaling.original_max_position_embeddings as f32 * frequency / TAU;
                let (low, high) = (scaling.low_freq_factor, scaling.high_freq_factor);
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / scaling.factor)
            }
            _ => frequency,
        }
    });
    let positions = Tensor::arange(0, context as u32, device)?.to_dtype(DType::F32)?;
    (positions.unsqueeze(1)?).broadcast_mul(&Tensor::from_iter(frequencies, device)?)
}
