//! Writes a checkpoint of random weights, with a tokenizer in which every word is one token.
//! Its first tokens are single characters, for the structure of JSON.

use std::fs;
use std::path::Path;

use hipgraph::model::Config;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, json};

use crate::Result;

/// The tokens below this are the printable characters of ASCII.
pub const FIRST_WORD: usize = 95;

/// A token's text: one character, or a space and four letters.
pub fn word(token: u32) -> String {
    if (token as usize) < FIRST_WORD {
        return char::from(b' ' + token as u8).into();
    }
    let letter = |place| char::from(b'a' + (token / 26u32.pow(place) % 26) as u8);
    String::from_iter([' '].into_iter().chain((0..4).map(letter)))
}

pub fn write(config: &Config, folder: &Path) -> Result<()> {
    let settings = json!({
        "model_type": "llama",
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "max_position_embeddings": config.max_context_tokens,
        "eos_token_id": config.vocab_size - 1,
        "tie_word_embeddings": true,
    });
    let entry = |token| (word(token).replace(' ', "Ġ"), token.into());
    let vocab = Map::from_iter((0..config.vocab_size as u32).map(entry));
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let tokenizer = json!({
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "WordLevel", "unk_token": "?", "vocab": vocab},
    });
    fs::write(folder.join("config.json"), settings.to_string())?;
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string())?;
    let template = "{% for message in messages %}{{ message.content }}{% endfor %}";
    fs::write(folder.join("chat_template.jinja"), template)?;
    write_weights(config, &folder.join("model.safetensors"))
}

fn write_weights(config: &Config, file: &Path) -> Result<()> {
    let (hidden, mlp) = (config.hidden_size, config.intermediate_size);
    let keys = config.kv_heads * config.head_size;
    let mut shapes = vec![
        ("embed_tokens".into(), vec![config.vocab_size, hidden]),
        ("norm".into(), vec![hidden]),
    ];
    for layer in 0..config.layers {
        let parts = [
            ("self_attn.q_proj", vec![hidden, hidden]),
            ("self_attn.k_proj", vec![keys, hidden]),
            ("self_attn.v_proj", vec![keys, hidden]),
            ("self_attn.o_proj", vec![hidden, hidden]),
            ("mlp.gate_proj", vec![mlp, hidden]),
            ("mlp.up_proj", vec![mlp, hidden]),
            ("mlp.down_proj", vec![hidden, mlp]),
            ("input_layernorm", vec![hidden]),
            ("post_attention_layernorm", vec![hidden]),
        ];
        shapes.extend(parts.map(|(name, shape)| (format!("layers.{layer}.{name}"), shape)));
    }

    // Every matrix is a window on the same noise, each at an offset of its own.
    let draw = |at: usize| {
        let bits = (at as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let bits = (bits ^ bits >> 32).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 48;
        half::bf16::from_f32((bits as f32 / 32768.0 - 1.0) * 0.03)
    };
    let noise = Vec::from_iter((0..config.vocab_size * hidden + shapes.len()).map(draw));
    let ones = vec![half::bf16::ONE; hidden];
    let mut tensors = Vec::new();
    for (offset, (name, shape)) in shapes.into_iter().enumerate() {
        let values = match shape[..] {
            [rows, columns] => &noise[offset..][..rows * columns],
            _ => &ones,
        };
        let view = TensorView::new(Dtype::BF16, shape, bytemuck::cast_slice(values))?;
        tensors.push((format!("model.{name}.weight"), view));
    }
    Ok(safetensors::serialize_to_file(tensors, None, file)?)
}
