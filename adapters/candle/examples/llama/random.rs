//! Random weights, for timing and testing a model that has no checkpoint.

use std::collections::HashMap;

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::Config;

/// Every weight of `config`, scaled so that a layer's outputs are about as large as its inputs.
pub fn weights(config: &Config, dtype: DType, device: &Device) -> Result<VarBuilder<'static>> {
    let (vocab, hidden, mlp) = (
        config.vocab_size,
        config.hidden_size,
        config.intermediate_size,
    );
    let keys = hidden / config.num_attention_heads * config.num_key_value_heads;
    let mut tensors = HashMap::new();
    let mut add = |name: &str, dims: &[usize]| -> Result<()> {
        let (mean, deviation) = match dims {
            [_, inputs] => (0.0, (*inputs as f32).sqrt().recip()),
            _ => (1.0, 0.1),
        };
        let tensor = Tensor::randn(mean, deviation, dims, device)?.to_dtype(dtype)?;
        tensors.insert(format!("{name}.weight"), tensor);
        Ok(())
    };
    add("model.embed_tokens", &[vocab, hidden])?;
    add("model.norm", &[hidden])?;
    if !config.tie_word_embeddings {
        add("lm_head", &[vocab, hidden])?;
    }
    for layer in 0..config.num_hidden_layers {
        let mut add = |name, dims: &[usize]| add(&format!("model.layers.{layer}.{name}"), dims);
        add("input_layernorm", &[hidden])?;
        add("self_attn.q_proj", &[hidden, hidden])?;
        add("self_attn.k_proj", &[keys, hidden])?;
        add("self_attn.v_proj", &[keys, hidden])?;
        add("self_attn.o_proj", &[hidden, hidden])?;
        add("post_attention_layernorm", &[hidden])?;
        add("mlp.gate_proj", &[mlp, hidden])?;
        add("mlp.up_proj", &[mlp, hidden])?;
        add("mlp.down_proj", &[hidden, mlp])?;
    }
    Ok(VarBuilder::from_tensors(tensors, dtype, device))
}
