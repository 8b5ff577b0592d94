//! `config.json`: what is read from it, and what is refused.

use std::fs;

use hipgraph::model::{Checkpoint, Config};
use serde_json::{Value, json};

use crate::fixture::{self, Scratch, assert_refused};

fn sizes(c: &Config) -> [usize; 7] {
    [
        c.vocab_size,
        c.hidden_size,
        c.intermediate_size,
        c.layers,
        c.heads,
        c.kv_heads,
        c.head_size,
    ]
}

fn described(scratch: &Scratch) -> String {
    format!("{:?}", scratch.open().unwrap().config())
}

#[test]
fn each_family_opens_with_its_sizes() {
    for (name, expected) in [
        ("llama", [320, 64, 128, 2, 4, 2, 16]),
        ("llama3", [331, 60, 100, 2, 6, 2, 10]),
        ("mistral", [352, 64, 96, 2, 4, 4, 16]),
        ("qwen2", [328, 56, 120, 2, 7, 1, 8]),
        ("qwen3", [336, 48, 112, 2, 4, 2, 32]),
    ] {
        let checkpoint = Checkpoint::open(fixture::path(name)).unwrap();
        assert_eq!(sizes(checkpoint.config()), expected, "{name}");
        assert_eq!(checkpoint.config().max_context_tokens, 1024);
    }
}

#[test]
fn named_shapes_have_the_published_sizes() {
    let shapes = Config::SHAPES.map(|name| sizes(&Config::shape(name).unwrap()));

    assert_eq!(shapes[0], [49_152, 576, 1536, 30, 9, 3, 64]);
    assert_eq!(shapes[1], [128_256, 2048, 8192, 16, 32, 8, 64]);
    assert_eq!(shapes[2], [128_256, 4096, 14_336, 32, 32, 8, 128]);
    assert_eq!(shapes[3], [151_936, 2048, 6144, 48, 32, 4, 128]);
    assert_eq!(shapes[4], [262_144, 2816, 2112, 30, 16, 8, 256]);
    assert_eq!(shapes[5], [201_088, 2880, 2880, 24, 64, 8, 64]);
    assert_refused(Config::shape("gpt2"), &["gpt2", "llama-3.2-1b"]);
}

#[test]
fn both_spellings_of_rope_mean_the_same() {
    let old = Scratch::of("llama3");
    let new = Scratch::of("llama3").edit("config.json", |json| {
        json["rope_parameters"] = json["rope_scaling"].take();
        json["rope_parameters"]["rope_theta"] = json["rope_theta"].take();
    });

    assert_eq!(described(&new), described(&old));
}

#[test]
fn an_absent_key_takes_its_own_family_s_default() {
    for (name, tokens) in [("llama", 2048), ("mistral", 131_072), ("qwen2", 32_768)] {
        let scratch = Scratch::of(name).unset("config.json", "max_position_embeddings");
        assert_eq!(scratch.open().unwrap().config().max_context_tokens, tokens);
    }
    // Qwen3's heads are 128 wide unless stated, which these weights are not.
    assert_refused(
        Scratch::of("qwen3").unset("config.json", "head_dim").open(),
        &["[128]"],
    );
}

#[test]
fn end_tokens_are_the_union_of_both_files() {
    for (model, generation, expected) in [
        (json!(2), json!([7, 2]), &[2, 7][..]),
        (json!([5, 3]), json!(null), &[3, 5]),
        (json!(null), json!(4), &[4]),
        (json!(null), json!(null), &[]),
    ] {
        let generation = json!({"eos_token_id": generation}).to_string();
        let scratch = Scratch::of("llama")
            .remove("tokenizer_config.json")
            .set("eos_token_id", model)
            .write("generation_config.json", generation);
        assert_eq!(scratch.open().unwrap().config().end_tokens, expected);
    }
    for (name, expected) in [("llama", &[2][..]), ("qwen2", &[])] {
        let scratch = Scratch::of(name)
            .unset("config.json", "eos_token_id")
            .remove("generation_config.json")
            .remove("tokenizer_config.json");
        assert_eq!(scratch.open().unwrap().config().end_tokens, expected);
    }
}

fn end_tokens(scratch: Scratch) -> Vec<u32> {
    scratch.open().unwrap().config().end_tokens.clone()
}

#[test]
fn an_end_token_outside_the_vocabulary_is_left_out() {
    let llama = || Scratch::of("llama");
    let generation = r#"{"eos_token_id": [-1, 7, 4294967301]}"#;

    assert_eq!(end_tokens(llama().set("eos_token_id", json!(320))), [2]);
    assert_eq!(
        end_tokens(llama().set("eos_token_id", json!([5, 320]))),
        [2, 5]
    );
    assert_eq!(
        end_tokens(llama().write("generation_config.json", generation)),
        [2, 7]
    );
}

#[test]
fn an_end_token_that_only_the_tokenizer_names_counts() {
    let letter = Scratch::of("llama")
        .tokenizer()
        .unwrap()
        .encode("a")
        .unwrap()[0];
    for file in ["tokenizer_config.json", "special_tokens_map.json"] {
        for (token, expected) in [
            (json!("<|endoftext|>"), &[0, 2][..]),
            (json!({"content": "<|endoftext|>"}), &[0, 2]),
            (json!("a"), &[2, letter]),
            (json!("<in no vocabulary>"), &[2]),
        ] {
            let settings = json!({"eos_token": token}).to_string();
            let scratch = Scratch::of("llama").write(file, settings);
            assert_eq!(end_tokens(scratch), expected, "{file} {token}");
        }
    }
}

#[test]
fn the_family_s_end_token_gives_way_to_the_tokenizer_s() {
    let scratch = Scratch::of("llama")
        .unset("config.json", "eos_token_id")
        .remove("generation_config.json")
        .write("tokenizer_config.json", r#"{"eos_token": "<|endoftext|>"}"#);

    assert_eq!(end_tokens(scratch), [0]);
}

#[test]
fn a_setting_of_the_wrong_type_is_shown_with_what_it_should_be() {
    for (key, value, words) in [
        (
            "hidden_size",
            json!("64"),
            [
                "`hidden_size`",
                "is \"64\"; set it to a positive whole number",
            ],
        ),
        (
            "tie_word_embeddings",
            json!(1),
            ["`tie_word_embeddings`", "is 1; set it to true or false"],
        ),
        (
            "architectures",
            json!("Llama"),
            ["`architectures`", "is \"Llama\"; set it to a list"],
        ),
        (
            "rope_scaling",
            json!(2),
            ["`rope_scaling`", "is 2; set it to an object"],
        ),
        (
            "rope_scaling",
            json!({"type": "linear", "factor": "2"}),
            [
                "`rope_scaling.factor`",
                "is \"2\"; set it to a positive number",
            ],
        ),
        (
            "rope_scaling",
            json!({"type": "linear"}),
            [
                "`rope_scaling.factor`",
                "is missing; set it to a positive number",
            ],
        ),
    ] {
        assert_refused(Scratch::of("llama").set(key, value).open(), &words);
    }
}

#[test]
fn a_config_saved_by_a_windows_editor_reads_the_same() {
    let text = fs::read_to_string(fixture::path("llama/config.json")).unwrap();
    let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();

    for bytes in [
        text.as_bytes().to_vec(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] {
        let saved = Scratch::of("llama").write("config.json", bytes);
        assert_eq!(described(&saved), described(&Scratch::of("llama")));
    }
}

#[test]
fn what_would_change_the_result_is_refused_by_name() {
    let cases: [(&str, Value, &str); 12] = [
        ("quantization_config", json!({"quant_method": "awq"}), "awq"),
        ("num_local_experts", json!(8), "experts"),
        (
            "rope_scaling",
            json!({"type": "dynamic", "factor": 2}),
            "dynamic",
        ),
        (
            "rope_parameters",
            json!({"rope_type": "longrope"}),
            "longrope",
        ),
        (
            "rope_parameters",
            json!({"partial_rotary_factor": 0.5}),
            "partial",
        ),
        (
            "rope_parameters",
            json!({"full_attention": {}}),
            "full_attention",
        ),
        ("partial_rotary_factor", json!(0.5), "0.5"),
        ("hidden_act", json!("gelu"), "gelu"),
        ("mlp_bias", json!(true), "true"),
        ("model_type", json!("gemma"), "gemma"),
        (
            "architectures",
            json!(["LlamaForSequenceClassification"]),
            "Sequence",
        ),
        (
            "layer_types",
            json!(["linear_attention"]),
            "linear_attention",
        ),
    ];
    for (key, value, word) in cases {
        let opened = Scratch::of("llama").set(key, value).open();
        assert_refused(opened, &["config.json", key, word, "does not implement"]);
    }
}

#[test]
fn what_would_change_gemma_s_result_is_refused_by_its_whole_name() {
    for (key, value) in [
        ("final_logit_softcapping", json!(30.0)),
        ("use_bidirectional_attention", json!(true)),
        ("hidden_activation", json!("relu")),
        ("rope_scaling", json!({"rope_type": "dynamic"})),
        ("rope_parameters", json!({"rope_type": "default"})),
        (
            "layer_types",
            json!(["sliding_attention", "full_attention"]),
        ),
        ("sliding_window", json!(0)),
        ("sliding_window", json!(null)),
        ("query_pre_attn_scalar", json!(0)),
        ("head_dim", json!(1024)),
    ] {
        let edited =
            Scratch::of("gemma3").edit("config.json", |it| it["text_config"][key] = value.clone());
        assert_refused(
            edited.open(),
            &["config.json", &format!("`text_config.{key}")],
        );
    }
}

#[test]
fn an_impossible_value_is_refused_with_its_key() {
    for key in [
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
        "max_position_embeddings",
    ] {
        for value in [json!(0), json!(-1), json!(u64::MAX), json!(1.5), json!("4")] {
            assert_refused(
                Scratch::of("llama").set(key, value).open(),
                &["config.json", key],
            );
        }
    }
    for (key, value) in [
        ("num_key_value_heads", json!(3)),
        ("head_dim", json!(15)),
        ("head_dim", json!(514)),
        ("rms_norm_eps", json!(-1e-5)),
        ("rope_theta", json!(0)),
        ("rope_scaling", json!({"rope_type": "yarn"})),
        (
            "rope_scaling",
            json!({"rope_type": "yarn", "factor": 2, "beta_fast": -1}),
        ),
        ("rope_scaling", json!({"rope_type": "llama3"})),
        ("eos_token_id", json!([2, "3"])),
        ("tie_word_embeddings", json!("false")),
        ("model_type", json!(null)),
    ] {
        assert_refused(
            Scratch::of("llama").set(key, value).open(),
            &["config.json", key],
        );
    }
}

#[test]
fn a_config_that_is_missing_or_not_json_is_refused() {
    assert_refused(
        Scratch::of("llama").remove("config.json").open(),
        &["config.json is missing"],
    );
    for (contents, words) in [
        (&b""[..], "not valid JSON"),
        (b"{\n\"model_type\": ", "line 2"),
        (b"[]", "not a JSON object"),
        (b"\xff\x00\xfe", "not UTF-8"),
        (&[b'['; 100_000], "not valid JSON"),
    ] {
        assert_refused(
            Scratch::of("llama").write("config.json", contents).open(),
            &["config.json", words],
        );
    }
}

#[test]
fn a_huge_config_is_refused_unread() {
    let scratch = Scratch::of("llama");
    fs::File::create(scratch.file("config.json"))
        .unwrap()
        .set_len(1 << 30)
        .unwrap();

    assert_refused(scratch.open(), &["config.json", "16 MiB"]);
}

#[cfg(unix)]
#[test]
fn a_fifo_is_refused_without_waiting_for_a_writer() {
    for file in ["config.json", "model.safetensors", "tokenizer.json"] {
        let scratch = Scratch::of("llama").remove(file);
        let made = std::process::Command::new("mkfifo")
            .arg(scratch.file(file))
            .status();
        assert!(made.unwrap().success());

        assert_refused(scratch.tokenizer(), &[file, "not a regular file"]);
    }
}

#[test]
fn a_path_that_is_no_folder_is_refused() {
    assert_refused(
        Checkpoint::open(fixture::path("absent")),
        &["absent does not exist"],
    );
    assert_refused(
        Checkpoint::open(fixture::path("llama/config.json")),
        &["not a folder"],
    );
}
