"""The tiny checkpoints of the families that have mixtures of experts.

Rounding can change a router's last choice where two experts nearly tie. So the routers'
logits spread widely, which leaves that choice little weight, and each first seed is one
whose cases have no tie that matters.
"""

from typing import Any

import torch
from tiny_models import (
    ALTERNATING_TEMPLATE,
    GEMMA_SCALES,
    GRANITE,
    GRANITE_SCALES,
    PLAIN_TEMPLATE,
    YARN_ROPE,
    Tiny,
    sizes,
)

ROUTER_SCALES = {"gate": 4.0, "router": 4.0, "proj": 4.0}
QWEN_SCALES = ROUTER_SCALES | {"q_norm": 0.6, "norm": 0.8, "down_proj": 0.35}
GRANITE_MOE_SCALES = (
    GRANITE_SCALES | ROUTER_SCALES | {"q_proj": 1.4, "o_proj": 10.0, "down_proj": 6.0}
)
# Gates and ups spread by 3.6, so a few in a hundred pass the clamp at 7.
GPT_OSS_SCALES = ROUTER_SCALES | {
    "q_proj": 0.5,
    "o_proj": 0.4,
    "gate_up_proj": 3.0,
    "gate_up_proj_bias": 3.0,
    "down_proj": 0.04,
    "down_proj_bias": 0.4,
    "norm": 0.65,
}


def gemma4_scales(head_size: int) -> dict[str, float]:
    """Gemma 4 leaves the scale of the scores to the keys' norm."""
    return (
        GEMMA_SCALES
        | ROUTER_SCALES
        | {
            "k_norm": head_size**-0.5,
            "post_attention_layernorm": 1.3,
            "post_feedforward_layernorm_2": 0.5,
            "norm": 1.5,
        }
    )


def qwen_experts(count: int, chosen: int, width: int) -> dict[str, Any]:
    return {
        "num_experts": count,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": width,
        "norm_topk_prob": True,
    }


def gemma4_experts(count: int, chosen: int, width: int) -> dict[str, Any]:
    return {
        "enable_moe_block": True,
        "num_experts": count,
        "top_k_experts": chosen,
        "moe_intermediate_size": width,
        "attention_k_eq_v": True,
        "use_bidirectional_attention": "vision",
    }


GRANITE_MOE = GRANITE | {"num_local_experts": 8, "num_experts_per_tok": 4}
# As OpenAI publishes it, with no dtype and with the keys that only its own code reads.
GPT_OSS = {
    "attention_bias": True,
    "experts_per_token": 4,
    "head_dim": 32,
    "initial_context_length": 256,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_experts_per_tok": 4,
    "num_local_experts": 8,
    "quantization_config": {
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
        "quant_method": "mxfp4",
    },
    "rope_scaling": {
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "factor": 4.0,
        "original_max_position_embeddings": 256,
        "rope_type": "yarn",
        "truncate": False,
    },
    "rope_theta": 1000,
    "sliding_window": 40,
    "swiglu_limit": 7.0,
    "tie_word_embeddings": False,
}
GEMMA4 = {
    "final_logit_softcapping": 12.0,
    "hidden_size_per_layer_input": 0,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_kv_shared_layers": 0,
    "rope_parameters": {
        "full_attention": {
            "partial_rotary_factor": 0.25,
            "rope_theta": 5e4,
            "rope_type": "proportional",
        },
        "sliding_attention": {"rope_theta": 2000.0, "rope_type": "default"},
    },
    "sliding_window": 40,
}
GEMMA4_WITH_VISION = {
    "audio_config": None,
    "dtype": "bfloat16",
    "eos_token_id": [0, 2],
    "text_config": sizes(360, 24, 72, 4, 4)
    | GEMMA4
    | gemma4_experts(8, 4, 24)
    | {"head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 2}
    | {"model_type": "gemma4_text"},
    "tie_word_embeddings": True,
    "vision_config": {
        "head_dim": 4,
        "hidden_size": 8,
        "intermediate_size": 16,
        "model_type": "gemma4_vision",
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "num_key_value_heads": 2,
        "patch_size": 2,
        "position_embedding_size": 4,
    },
}


def tiny(name: str, family: str, config: dict[str, Any], **more: Any) -> Tiny:
    usual: dict[str, Any] = {
        "dtype": torch.bfloat16,
        "template": PLAIN_TEMPLATE,
        "has_batch": True,
    }
    if family.startswith("gemma"):
        usual |= {
            "template": ALTERNATING_TEMPLATE,
            "pieces": "gemma",
            "adds_begin_token": True,
        }
    return Tiny(name, family, config=config, template_place="file", **usual | more)


MIXTURE_MODELS = [
    tiny(
        "qwen3_moe",
        "qwen3_moe",
        sizes(336, 40, 72, 4, 2)
        | qwen_experts(12, 4, 24)
        | {"num_hidden_layers": 3, "decoder_sparse_step": 1, "mlp_only_layers": [1]}
        | {"head_dim": 16, "rope_theta": 1e6, "torch_dtype": "bfloat16"},
        style="as given",
        scales=QWEN_SCALES,
        first_seed=70,
    ),
    # Its router is softer, so that the chosen experts' weights fall well short of 1.
    tiny(
        "qwen3_moe_stacked",
        "qwen3_moe",
        sizes(328, 24, 40, 2, 2) | qwen_experts(7, 3, 20) | {"norm_topk_prob": False},
        dtype=torch.float32,
        style="in memory",
        scales=QWEN_SCALES | {"gate": 2.0},
        first_seed=210,
        has_batch=False,
    ),
    tiny(
        "granitemoe",
        "granitemoe",
        sizes(323, 48, 24, 4, 2) | GRANITE_MOE | {"torch_dtype": "bfloat16"},
        style="as given",
        scales=GRANITE_MOE_SCALES,
        first_seed=217,
    ),
    # Two ranks split the experts' width into one block each.
    tiny(
        "gpt_oss",
        "gpt_oss",
        sizes(320, 96, 64, 4, 2) | GPT_OSS | {"head_dim": 16},
        style="as given",
        scales=GPT_OSS_SCALES | {"norm": 0.5, "down_proj": 0.03},
        first_seed=255,
    ),
    tiny(
        "gpt_oss_bf16",
        "gpt_oss",
        sizes(320, 24, 20, 4, 2)
        | {"head_dim": 32, "num_local_experts": 6, "num_experts_per_tok": 3}
        | {"sliding_window": 40, "swiglu_limit": 5.0}
        | {"rope_parameters": YARN_ROPE | {"truncate": False}},
        scales=GPT_OSS_SCALES,
        first_seed=102,
        has_batch=False,
    ),
    tiny(
        "gemma4_text",
        "gemma4_text",
        sizes(360, 40, 72, 4, 2) | GEMMA4 | {"head_dim": 64, "global_head_dim": 128},
        scales=gemma4_scales(96),
        first_seed=95,
    ),
    tiny(
        "gemma4",
        "gemma4",
        GEMMA4_WITH_VISION,
        style="as given",
        end_tokens=[0, 2],
        scales=gemma4_scales(384) | {"norm": 1.1},
        first_seed=295,
    ),
]
