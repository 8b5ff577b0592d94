"""The tiny checkpoints of Qwen3.5, whose layers are gated delta-nets and attention."""

import math
from typing import Any

import torch
from tiny_models import Tiny, sizes

LINEAR, FULL = "linear_attention", "full_attention"
# The next turn's prompt differs from this one's from `<think>` on.
REASONING_TEMPLATE = """\
{%- for turn in messages %}
    {%- set is_past = 'user' in messages[loop.index:] | map(attribute='role') | list %}
    {%- set words = turn.content %}
    {%- if is_past and turn.role == 'assistant' %}
        {%- set words = words.split('</think>') | last %}
    {%- endif %}
    {{- '<|im_start|>' ~ turn.role ~ '\\n' ~ words | trim ~ '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n<think>\\n' }}
    {%- if not enable_thinking | default(true) %}{{ '\\n</think>\\n\\n' }}{% endif %}
{%- endif %}
"""
ROPE = {
    "mrope_interleaved": True,
    "mrope_section": [3, 3, 2],
    "partial_rotary_factor": 0.25,
    "rope_theta": 2000.0,
    "rope_type": "default",
}
# It scales only the quarter of a head that turns.
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
VISION = {
    "deepstack_visual_indexes": [],
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_heads": 2,
    "num_position_embeddings": 4,
    "patch_size": 2,
}


def hybrid(vocab: int, hidden: int, mlp: int, heads: int, kv: int) -> dict[str, Any]:
    return sizes(vocab, hidden, mlp, heads, kv) | {
        "head_dim": 64,
        "num_hidden_layers": 4,
        # A young state's output is nearly 0 when the query is square to the keys. With
        # the usual 1e-6, the head's norm would magnify the rounding in it.
        "rms_norm_eps": 1e-4,
        "rope_parameters": ROPE,
    }


def delta_net(keys: int, key_size: int, values: int, value_size: int) -> dict[str, Any]:
    return {
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": key_size,
        "linear_num_key_heads": keys,
        "linear_num_value_heads": values,
        "linear_value_head_dim": value_size,
    }


def with_experts(
    config: dict[str, Any], count: int, chosen: int, shared_width: int
) -> dict[str, Any]:
    """Puts experts in the place of the MLP, each as wide as it was."""
    mixture = config | {
        "num_experts": count,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": config["intermediate_size"],
        "shared_expert_intermediate_size": shared_width,
    }
    del mixture["intermediate_size"]
    return mixture


def family_of(text: dict[str, Any]) -> str:
    return "qwen3_5_moe" if "num_experts" in text else "qwen3_5"


def wrapped(text: dict[str, Any], mtp_layers: int = 1) -> dict[str, Any]:
    """As Qwen publishes it, with the keys that only other engines read."""
    family, layers = family_of(text), range(1, text["num_hidden_layers"] + 1)
    rows = text["vocab_size"]
    published = {
        "attention_bias": False,
        "attention_dropout": 0.0,
        "attn_output_gate": True,
        "dtype": "bfloat16",
        "full_attention_interval": 4,
        "hidden_act": "silu",
        "initializer_range": 0.02,
        "layer_types": [LINEAR if number % 4 else FULL for number in layers],
        "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [],
        "model_type": f"{family}_text",
        "mtp_num_hidden_layers": mtp_layers,
        "mtp_use_dedicated_embeddings": False,
        "use_cache": True,
    }
    if "num_experts" in text:
        published["router_aux_loss_coef"] = 0.001
    own = {"model_type": family, "out_hidden_size": text["hidden_size"]}
    return {
        "image_token_id": rows - 2,
        "text_config": dict(sorted((published | text).items())),
        "tie_word_embeddings": False,
        "video_token_id": rows - 1,
        "vision_config": VISION | own,
        "vision_end_token_id": rows - 3,
        "vision_start_token_id": rows - 4,
    }


def hybrid_scales(text: dict[str, Any]) -> dict[str, float]:
    """Embeddings spread by 1 and the layers add less, so that rounding grows slowly."""
    embedding, norm = math.sqrt(text["hidden_size"]) / 3, 0.45
    if text.get("tie_word_embeddings"):
        # With the whole embedding, a tied head would mostly repeat the token it was fed.
        embedding *= 0.6
        norm /= embedding
    return {
        "embed_tokens": embedding,
        "q_norm": 0.6,
        "o_proj": 2.5,
        # The delta-net's norm has the same short name as the last one.
        "norm": norm,
        "out_proj": 0.45 / norm,
        "down_proj": 0.14 if "num_experts" in text else 0.25,
        "gate": 3.0,
    }


def tiny(name: str, config: dict[str, Any], **more: Any) -> Tiny:
    is_wrapped, text = "text_config" in config, config.get("text_config", config)
    usual: dict[str, Any] = {
        "family": family_of(text) + ("" if is_wrapped else "_text"),
        "dtype": torch.bfloat16,
        "template": REASONING_TEMPLATE,
        "style": "as given" if is_wrapped else "transformers 5",
        "scales": hybrid_scales(text),
        "has_batch": True,
        # Their logits are soft, so few seeds have wider margins.
        "least_margin": 0.01,
    }
    return Tiny(name, config=config, template_place="file", **usual | more)


HYBRID_MODELS = [
    tiny(
        "qwen3_5",
        wrapped(hybrid(336, 64, 64, 4, 2) | delta_net(2, 32, 6, 32)),
        first_seed=5,
    ),
    # Its layers follow no interval, and the last is a delta-net.
    tiny(
        "qwen3_5_text",
        hybrid(328, 64, 64, 2, 2)
        | delta_net(2, 128, 4, 128)
        | {"layer_types": [LINEAR, FULL, FULL, LINEAR], "tie_word_embeddings": True},
        style="in memory",
        first_seed=74,
        least_margin=0.005,
    ),
    tiny(
        "qwen3_5_moe",
        wrapped(
            with_experts(hybrid(336, 32, 64, 4, 2), 6, 4, 64) | delta_net(2, 32, 4, 32)
        ),
        first_seed=33,
    ),
    tiny(
        "qwen3_5_moe_text",
        with_experts(hybrid(328, 32, 64, 2, 2), 6, 4, 128)
        | delta_net(2, 64, 6, 32)
        | {"full_attention_interval": 2, "rope_parameters": ROPE | YARN},
        first_seed=40,
    ),
]
