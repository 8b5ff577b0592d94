//! The vocabulary tests in the `models` folder of llama.cpp's source.
//!
//! Each is a GGUF file with no tensors, a `.inp` file of texts and a `.out` file of their ids.

use std::path::Path;
use std::{env, fs};

use super::edit::{Edited, F32, Tensor, float, number, string, truth};
use super::tokenizer::built;

/// All that have texts, and a tokenizer that is implemented.
const NAMES: [&str; 8] = [
    "gpt-2",
    "llama-bpe",
    "llama-spm",
    "phi-3",
    "qwen2",
    "qwen35",
    "refact",
    "starcoder",
];

/// Puts the smallest possible model behind a vocabulary.
fn with_weights(vocabulary: Edited) -> Edited {
    let mut shapes = vec![
        ("token_embd".into(), vec![2, vocabulary.tokens().len()]),
        ("output_norm".into(), vec![2]),
    ];
    for name in
        "attn_norm attn_q attn_k attn_v attn_output ffn_norm ffn_gate ffn_up ffn_down".split(' ')
    {
        let dimensions = if name.ends_with("norm") { 1 } else { 2 };
        shapes.push((format!("blk.0.{name}"), vec![2; dimensions]));
    }
    let mut file = vocabulary
        .set("general.architecture", string("llama"))
        .set("llama.attention.layer_norm_rms_epsilon", float(1e-5));
    for (key, size) in [
        ("block_count", 1),
        ("context_length", 2),
        ("embedding_length", 2),
        ("feed_forward_length", 2),
        ("attention.head_count", 1),
        ("attention.head_count_kv", 1),
        ("rope.dimension_count", 2),
    ] {
        file = file.set(&format!("llama.{key}"), number(size));
    }
    file.change_tensors(|tensors| {
        for (name, shape) in shapes {
            let zeros = Tensor {
                bytes: vec![0; 4 * shape.iter().product::<usize>()],
                shape,
                type_number: F32,
            };
            tensors.insert(format!("{name}.weight"), zeros);
        }
    })
}

#[test]
#[ignore = "needs llama.cpp's source, at the path in HIPGRAPH_TEST_LLAMA_CPP"]
fn llama_cpps_vocabulary_tests_give_their_ids_and_their_texts_back() {
    let source = env::var_os("HIPGRAPH_TEST_LLAMA_CPP").expect("set HIPGRAPH_TEST_LLAMA_CPP");
    let mut wrong = Vec::new();
    for name in NAMES {
        let path = |ending| Path::new(&source).join(format!("models/ggml-vocab-{name}.{ending}"));
        let file = with_weights(Edited(fs::read(path("gguf")).unwrap()));
        // These ids are from before llama.cpp composed text, as the original tokenizers do.
        let file = file.set("tokenizer.ggml.normalizer.nfc", truth(false));
        let tokenizer = built(&file.set("tokenizer.ggml.add_bos_token", truth(false))).unwrap();
        let texts = fs::read_to_string(path("gguf.inp")).unwrap();
        let texts = Vec::from_iter(texts.split_terminator("\n__ggml_vocab_test__\n"));
        let lines = fs::read_to_string(path("gguf.out")).unwrap();
        assert_eq!(texts.len(), lines.lines().count());

        let mut right = 0;
        for (&text, line) in texts.iter().zip(lines.lines()) {
            let ids = line.split_whitespace().map(|id| id.parse().unwrap());
            let expected: Vec<u32> = ids.collect();
            let found = tokenizer.encode(text).unwrap();
            if found == expected && tokenizer.decode(&found).unwrap() == text {
                right += 1;
            } else {
                wrong.push(format!("{name}: {text:?} gave {found:?}, not {expected:?}"));
            }
        }
        println!("{name}: {right} of {}", texts.len());
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
