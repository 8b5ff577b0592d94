//! How the supported families differ, and what transformers assumes for a key that is absent.

use crate::model::error::Result;
use crate::model::json::Settings;

pub(super) struct Family {
    model_type: &'static str,
    pub(super) bias: Bias,
    pub(super) qk_norm: bool,
    /// Whether `use_sliding_window` and `max_window_layers` govern the window.
    pub(super) window_is_opt_in: bool,
    pub(super) vocab_size: usize,
    pub(super) intermediate_size: usize,
    pub(super) max_context_tokens: usize,
    /// `None` means one for each query head.
    pub(super) kv_heads: Option<usize>,
    /// `None` means that the heads share out the hidden size.
    pub(super) head_size: Option<usize>,
    pub(super) sliding_window: Option<usize>,
    pub(super) end_token: Option<u32>,
}

/// Which attention projections add a bias.
pub(super) enum Bias {
    Never,
    QueryKeyValue,
    /// All four, if `attention_bias` is set.
    ByFlag,
}

const LLAMA: Family = Family {
    model_type: "llama",
    bias: Bias::ByFlag,
    qk_norm: false,
    window_is_opt_in: false,
    vocab_size: 32_000,
    intermediate_size: 11_008,
    max_context_tokens: 2048,
    kv_heads: None,
    head_size: None,
    sliding_window: None,
    end_token: Some(2),
};

const MISTRAL: Family = Family {
    model_type: "mistral",
    bias: Bias::Never,
    intermediate_size: 14_336,
    max_context_tokens: 131_072,
    kv_heads: Some(8),
    sliding_window: Some(4096),
    ..LLAMA
};

const QWEN2: Family = Family {
    model_type: "qwen2",
    bias: Bias::QueryKeyValue,
    qk_norm: false,
    window_is_opt_in: true,
    vocab_size: 151_936,
    intermediate_size: 22_016,
    max_context_tokens: 32_768,
    kv_heads: Some(32),
    head_size: None,
    sliding_window: Some(4096),
    end_token: None,
};

const QWEN3: Family = Family {
    model_type: "qwen3",
    bias: Bias::ByFlag,
    qk_norm: true,
    head_size: Some(128),
    ..QWEN2
};

impl Family {
    pub(super) fn of(json: &Settings) -> Result<Self> {
        let model_type: String = json
            .parse_key("model_type")?
            .ok_or_else(|| json.invalid(&["model_type"], "llama, mistral, qwen2 or qwen3"))?;
        let family = [LLAMA, MISTRAL, QWEN2, QWEN3]
            .into_iter()
            .find(|family| family.model_type == model_type)
            .ok_or_else(|| {
                json.unsupported(
                    &["model_type"],
                    "use a llama, mistral, qwen2 or qwen3 model",
                )
            })?;

        // Early conversions spell it `LLaMAForCausalLM`. A bare `LlamaModel` works if it is tied.
        let is_decoder = |class: &String| {
            matches!(
                class.to_ascii_lowercase().strip_prefix(&model_type),
                Some("forcausallm" | "model")
            )
        };
        let classes: Option<Vec<String>> = json.parse_key("architectures")?;
        if !classes.iter().flatten().all(is_decoder) {
            return Err(
                json.unsupported(&["architectures"], "use the family's `ForCausalLM` model")
            );
        }
        Ok(family)
    }
}
