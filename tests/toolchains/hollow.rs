//! Writes models of full size whose weights are a hole, and so take no room on the disk.

use std::fs::{self, File};
use std::io::Write;

use hipgraph::model::Config;
use serde_json::{Map, json};
use tempfile::{NamedTempFile, TempDir};

use crate::edit::{Value, float, number, string};

/// A tensor type's number in GGUF, and the bytes that 256 weights take.
#[derive(Clone, Copy)]
pub struct Type(u32, usize);

const F32: Type = Type(0, 1024);
pub const F16: Type = Type(1, 512);
pub const Q4_0: Type = Type(2, 144);
pub const Q4_1: Type = Type(3, 160);
pub const Q5_0: Type = Type(6, 176);
pub const Q5_1: Type = Type(7, 192);
pub const Q8_0: Type = Type(8, 272);
pub const Q2_K: Type = Type(10, 84);
pub const Q3_K: Type = Type(11, 110);
pub const Q4_K: Type = Type(12, 144);
pub const Q5_K: Type = Type(13, 176);
pub const Q6_K: Type = Type(14, 210);
pub const IQ3_XXS: Type = Type(18, 98);
pub const IQ4_NL: Type = Type(20, 144);
pub const IQ3_S: Type = Type(21, 110);
pub const IQ4_XS: Type = Type(23, 136);

/// A Llama with a tied head of type `head`. Each of `layers` has the types of its query, key, value,
/// output, gate, up and down matrices. With `experts`, of which a row chooses 8, it is a sparse Granite.
pub fn model(
    sizes: &Config,
    experts: Option<usize>,
    head: Type,
    layers: &[[Type; 7]],
) -> NamedTempFile {
    let (hidden, mlp) = (sizes.hidden_size, sizes.intermediate_size);
    let [queries, kv] = [sizes.heads, sizes.kv_heads].map(|it| it * sizes.head_size);
    let family = experts.map_or("llama", |_| "granitemoe");
    let count = |value: usize| number(value as u32);
    let keys = [
        ("block_count", count(layers.len())),
        ("context_length", count(sizes.max_context_tokens)),
        ("embedding_length", count(hidden)),
        ("feed_forward_length", count(mlp)),
        ("attention.head_count", count(sizes.heads)),
        ("attention.head_count_kv", count(sizes.kv_heads)),
        ("attention.layer_norm_rms_epsilon", float(1e-5)),
        ("attention.key_length", count(sizes.head_size)),
        ("expert_count", count(experts.unwrap_or(0))),
        ("expert_used_count", count(experts.map_or(0, |_| 8))),
    ];
    let mut keys = Vec::from(keys.map(|(key, value)| (format!("{family}.{key}"), value)));
    keys.push(("general.architecture".into(), string(family)));
    let mut tensors = vec![
        ("token_embd".into(), vec![hidden, sizes.vocab_size], head),
        ("output_norm".into(), vec![hidden], F32),
    ];
    for (index, &[query, key, value, output, gate, up, down]) in layers.iter().enumerate() {
        let mut layer = vec![
            ("attn_norm", vec![hidden], F32),
            ("attn_q", vec![hidden, queries], query),
            ("attn_k", vec![hidden, kv], key),
            ("attn_v", vec![hidden, kv], value),
            ("attn_output", vec![queries, hidden], output),
            ("ffn_norm", vec![hidden], F32),
        ];
        match experts {
            None => layer.extend([
                ("ffn_gate", vec![hidden, mlp], gate),
                ("ffn_up", vec![hidden, mlp], up),
                ("ffn_down", vec![mlp, hidden], down),
            ]),
            Some(experts) => layer.extend([
                ("ffn_gate_inp", vec![hidden, experts], F32),
                ("ffn_gate_exps", vec![hidden, mlp, experts], gate),
                ("ffn_up_exps", vec![hidden, mlp, experts], up),
                ("ffn_down_exps", vec![mlp, hidden, experts], down),
            ]),
        }
        tensors.extend(
            layer
                .into_iter()
                .map(|(name, shape, it)| (format!("blk.{index}.{name}"), shape, it)),
        );
    }

    let mut header = b"GGUF\x03\0\0\0".to_vec();
    header.extend([tensors.len(), keys.len()].map(usize::to_le_bytes).concat());
    for (key, Value(kind, bytes)) in keys {
        header.extend([string(&key).1, kind.to_le_bytes().into(), bytes].concat());
    }
    let mut offset = 0usize;
    for (name, shape, Type(kind, bytes)) in tensors {
        header.extend(string(&format!("{name}.weight")).1);
        header.extend((shape.len() as u32).to_le_bytes());
        header.extend(shape.iter().flat_map(|len| len.to_le_bytes()));
        header.extend(kind.to_le_bytes());
        header.extend(offset.to_le_bytes());
        offset += (shape.iter().product::<usize>() / 256 * bytes).next_multiple_of(32);
    }
    let mut file = NamedTempFile::with_suffix(".gguf").unwrap();
    file.write_all(&header).unwrap();
    let len = header.len().next_multiple_of(32) + offset;
    file.as_file().set_len(len as u64).unwrap();
    file
}

/// One layer of Llama 3.1 8B in block-scaled FP8, with its tied head in FP8 too.
pub fn fp8_model() -> TempDir {
    let (hidden, kv, mlp, vocab) = (4096, 1024, 14336, 128_256);
    let config = json!({
        "model_type": "llama", "hidden_size": hidden, "intermediate_size": mlp, "vocab_size": vocab,
        "num_hidden_layers": 1, "num_attention_heads": 32, "num_key_value_heads": 8,
        "tie_word_embeddings": true,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    });
    let (mut header, mut end) = (Map::new(), 0);
    let mut add = |name: String, dtype, shape: &[usize], size: usize| {
        let start = end;
        end += size * shape.iter().product::<usize>();
        header.insert(
            name,
            json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]}),
        );
    };
    for name in [
        "norm",
        "layers.0.input_layernorm",
        "layers.0.post_attention_layernorm",
    ] {
        add(format!("{name}.weight"), "F32", &[hidden], 4);
    }
    for (name, shape) in [
        ("embed_tokens", [vocab, hidden]),
        ("layers.0.self_attn.q_proj", [hidden, hidden]),
        ("layers.0.self_attn.k_proj", [kv, hidden]),
        ("layers.0.self_attn.v_proj", [kv, hidden]),
        ("layers.0.self_attn.o_proj", [hidden, hidden]),
        ("layers.0.mlp.gate_proj", [mlp, hidden]),
        ("layers.0.mlp.up_proj", [mlp, hidden]),
        ("layers.0.mlp.down_proj", [hidden, mlp]),
    ] {
        add(format!("{name}.weight"), "F8_E4M3", &shape, 1);
        add(
            format!("{name}.weight_scale_inv"),
            "F32",
            &shape.map(|it| it / 128),
            4,
        );
    }
    let (folder, header) = (TempDir::new().unwrap(), json!(header).to_string());
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let mut file = File::create(folder.path().join("model.safetensors")).unwrap();
    file.write_all(&[&header.len().to_le_bytes(), header.as_bytes()].concat())
        .unwrap();
    file.set_len((8 + header.len() + end) as u64).unwrap();
    folder
}
