"""The tiny dense checkpoints that the tests use: their sizes and settings."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch

Style = Literal["transformers 4", "transformers 5", "as given", "in memory"]

BEGIN, END = "<|im_start|>", "<|im_end|>"
SPECIAL_TOKENS = ["<|endoftext|>", BEGIN, END]

PLAIN_TEMPLATE = """\
{% for message in messages %}
{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>' }}
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""
HEADER_TEMPLATE = """\
{{- bos_token }}
{%- if messages[0].role == 'system' %}
    {%- set system = messages[0].content | trim %}
    {%- set messages = messages[1:] %}
{%- endif %}
{{- '[' + system | default('Be brief.') + ']\\n' }}
{%- if tools is not none %}{{ tools | tojson(indent=4) }}{% endif %}
{%- for message in messages %}
    {{- message.role | upper + ': ' + message.content | trim + eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}ASSISTANT:{% endif %}
"""
ALTERNATING_TEMPLATE = """\
{{ bos_token }}
{%- for message in messages if message.role != 'system' %}
    {%- if (message.role == 'user') != (loop.index0 % 2 == 0) %}
        {{- raise_exception('roles must alternate') }}
    {%- elif message.role == 'user' %}
        {{- '[INST] ' + message.content + ' [/INST]' }}
    {%- else %}
        {{- message.content + eos_token }}
    {%- endif %}
{%- endfor %}
"""
GENERATION_TEMPLATE = """\
{% for message in messages %}
    {% if message.role == 'assistant' %}
        {% generation %}
{{ message.content }}<|im_end|>
        {%- endgeneration %}
    {% else %}
<|im_start|>{{ message | tojson }}<|im_end|>
    {% endif %}
{% endfor %}
"""
THINKING_TEMPLATE = """\
{%- set found = namespace(question=none) %}
{%- for message in messages[::-1] %}
    {%- if found.question is none and message.role.startswith('user') %}
        {%- set found.question = messages | length - 1 - loop.index0 %}
    {%- endif %}
{%- endfor %}
{%- for message in messages %}
    {%- set text = message.content %}
    {%- if loop.index0 < found.question %}
        {%- set text = text.split('</think>')[-1].lstrip('\\n') %}
    {%- endif %}
    {{- '<|im_start|>' + message.role + '\\n' + text + '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' }}
{%- if enable_thinking is defined and enable_thinking is false %}</think>{% endif %}
"""


@dataclass(frozen=True)
class Tiny:
    """One tiny checkpoint. Together they cover each way that checkpoints differ."""

    name: str
    family: str
    dtype: torch.dtype
    config: dict[str, Any]
    template: str
    template_place: Literal["string", "list", "file"]
    # Byte-level BPE as in Llama 3, or SentencePiece with byte fallback as in Llama 2,
    # or as in Gemma, which puts no space before the text.
    pieces: Literal["bytes", "sentencepiece", "gemma"] = "bytes"
    adds_begin_token: bool = False
    # "as given" saves `config` itself, and "in memory" the tensors as the model has them.
    style: Style = "transformers 5"
    shard_size: str = "1GB"
    end_tokens: list[int] = field(default_factory=lambda: [2])
    # Factors for the weights of the modules of these names.
    scales: dict[str, float] = field(default_factory=dict)
    has_loud_channels: bool = False
    # They follow the three that every tokenizer has.
    more_special_tokens: tuple[str, ...] = ()
    has_batch: bool = False
    first_seed: int = 0
    # Its seed is the first whose every greedy choice in the short cases wins by this much.
    least_margin: float = 0.03

    @property
    def tokens(self) -> int:
        """The tokenizer's size. Qwen and Gemma 3 pad their embedding tables past it."""
        rows: int = self.config.get("text_config", self.config)["vocab_size"]
        return rows - 8 if self.family.startswith(("qwen", "gemma3")) else rows

    @property
    def special_tokens(self) -> list[str]:
        return [*SPECIAL_TOKENS, *self.more_special_tokens]

    @property
    def is_hybrid(self) -> bool:
        return self.family.startswith("qwen3_5")

    def dtype_of(self, name: str) -> torch.dtype:
        """Qwen publishes two of a delta-net's tensors in float32."""
        is_exact = name.endswith(("A_log", "linear_attn.norm.weight"))
        return torch.float32 if is_exact and self.style == "as given" else self.dtype


def sizes(vocab: int, hidden: int, mlp: int, heads: int, kv: int) -> dict[str, Any]:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "num_hidden_layers": 2,
        "max_position_embeddings": 1024,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


# Of the five frequencies, two are kept, one is blended and two are divided.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
# Of the 16 frequencies, four are kept, four are blended and eight are divided.
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
    "beta_fast": 8.0,
    "beta_slow": 1.5,
}
# The last layer has no rope.
SMOLLM3 = {"num_hidden_layers": 4, "pad_token_id": None}
GRANITE = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.0625,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "tie_word_embeddings": True,
}
# These undo most of what the multipliers do to the sizes of scores, branches and logits.
GRANITE_SCALES = {
    "embed_tokens": 0.25,
    "q_proj": 2.0,
    "k_proj": 2.0,
    "o_proj": 14.0,
    "down_proj": 14.0,
    "norm": 16.0,
}
GEMMA = {
    "head_dim": 256,
    "sliding_window": 40,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 5e4, "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 2000.0},
    },
}
# More layers or sharper scores magnify rounding. Softer scores and logits keep bfloat16
# activations well within the tests' tolerance.
SOFT_SCALES = {"q_proj": 0.7, "norm": 0.7}
# Softer too. Gemma scales its embeddings up, so the layers have to add more.
GEMMA_SCALES = {
    "embed_tokens": 0.6,
    "q_norm": 0.6,
    "post_attention_layernorm": 2.5,
    "post_feedforward_layernorm": 2.5,
}
# As Google publishes it: the head counts, the scale of the scores, the pattern of the
# layers, both rope bases and the tying are left to the defaults.
GEMMA_WITH_VISION = {
    "eos_token_id": [0, 2],
    "mm_tokens_per_image": 4,
    "text_config": {
        "bos_token_id": 1,
        "head_dim": 16,
        "hidden_size": 40,
        "intermediate_size": 72,
        "max_position_embeddings": 1024,
        "model_type": "gemma3_text",
        "num_hidden_layers": 7,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 32,
        "vocab_size": 360,
    },
    "vision_config": {
        "hidden_size": 8,
        "image_size": 8,
        "intermediate_size": 16,
        "model_type": "siglip_vision_model",
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "patch_size": 2,
        "vision_use_head": False,
    },
}
TINY_MODELS = [
    Tiny(
        "llama",
        "llama",
        torch.bfloat16,
        sizes(320, 64, 128, 4, 2) | {"tie_word_embeddings": True, "rms_norm_eps": 1e-5},
        PLAIN_TEMPLATE,
        "string",
    ),
    Tiny(
        "llama3",
        "llama",
        torch.float32,
        sizes(331, 60, 100, 6, 2)
        | {"attention_bias": True, "rope_parameters": LLAMA3_ROPE},
        HEADER_TEMPLATE,
        "string",
        adds_begin_token=True,
        style="transformers 4",
        shard_size="150KB",
        end_tokens=[0, 2],
    ),
    Tiny(
        "mistral",
        "mistral",
        torch.float16,
        sizes(352, 64, 96, 4, 4) | {"sliding_window": 512},
        ALTERNATING_TEMPLATE,
        "list",
        pieces="sentencepiece",
        adds_begin_token=True,
    ),
    Tiny(
        "qwen2",
        "qwen2",
        torch.bfloat16,
        sizes(328, 56, 120, 7, 1) | {"rope_theta": 1e6},
        GENERATION_TEMPLATE,
        "file",
        has_batch=True,
    ),
    Tiny(
        "qwen3",
        "qwen3",
        torch.bfloat16,
        sizes(336, 48, 112, 4, 2) | {"head_dim": 32, "tie_word_embeddings": True},
        THINKING_TEMPLATE,
        "file",
    ),
    Tiny(
        "sliding",
        "mistral",
        torch.float16,
        sizes(320, 64, 96, 4, 2) | {"sliding_window": 40},
        PLAIN_TEMPLATE,
        "file",
    ),
    Tiny(
        "yarn",
        "qwen2",
        torch.bfloat16,
        sizes(328, 64, 96, 2, 1)
        | {"rope_parameters": YARN_ROPE}
        | {"use_sliding_window": True, "sliding_window": 48, "max_window_layers": 1},
        PLAIN_TEMPLATE,
        "file",
        style="transformers 4",
        scales=SOFT_SCALES,
    ),
    Tiny(
        "smollm3",
        "smollm3",
        torch.bfloat16,
        sizes(320, 64, 96, 4, 2) | SMOLLM3,
        PLAIN_TEMPLATE,
        "file",
        scales=SOFT_SCALES,
    ),
    Tiny(
        "granite",
        "granite",
        torch.bfloat16,
        sizes(323, 64, 96, 4, 2) | GRANITE,
        PLAIN_TEMPLATE,
        "file",
        scales=GRANITE_SCALES,
    ),
    Tiny(
        "gemma3_text",
        "gemma3_text",
        torch.bfloat16,
        sizes(360, 48, 96, 2, 1)
        | GEMMA
        | {
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
            "query_pre_attn_scalar": 168,
        },
        ALTERNATING_TEMPLATE,
        "file",
        pieces="gemma",
        adds_begin_token=True,
        scales=GEMMA_SCALES,
        has_loud_channels=True,
    ),
    Tiny(
        "gemma3",
        "gemma3",
        torch.bfloat16,
        GEMMA_WITH_VISION,
        ALTERNATING_TEMPLATE,
        "string",
        pieces="gemma",
        adds_begin_token=True,
        style="transformers 4",
        end_tokens=[0, 2],
        scales=GEMMA_SCALES | {"q_norm": 1.8},
    ),
]
