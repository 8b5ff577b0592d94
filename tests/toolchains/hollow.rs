//! Writes GGUF files of full size whose weights are a hole, and so take no room on the disk.

use std::io::Write;

use hipgraph::model::Config;
use tempfile::NamedTempFile;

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
pub const Q4_K: Type = Type(12, 144);
pub const Q5_K: Type = Type(13, 176);
pub const Q6_K: Type = Type(14, 210);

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
