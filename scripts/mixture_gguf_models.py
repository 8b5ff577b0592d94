"""The tiny GGUF models of the families that have mixtures of experts."""

from typing import Any

import torch
from gguf_models import TinyGguf, tiny
from mixture_models import (
    GEMMA4,
    GPT_OSS,
    GPT_OSS_SCALES,
    GRANITE_MOE,
    GRANITE_MOE_SCALES,
    QWEN_SCALES,
    gemma4_experts,
    gemma4_scales,
    qwen_experts,
)
from tiny_models import ALTERNATING_TEMPLATE, PLAIN_TEMPLATE, Tiny, sizes


def gemma4(name: str, config: dict[str, Any], **more: Any) -> Tiny:
    """Its `<turn|>` ends a reply, though the file names another end token."""
    return tiny(
        name,
        "gemma4_text",
        GEMMA4 | config,
        ALTERNATING_TEMPLATE,
        pieces="gemma",
        adds_begin_token=True,
        more_special_tokens=("<turn|>",),
        end_tokens=[0, 2, 3],
        scales=gemma4_scales(config["head_dim"]),
        **more,
    )


MIXTURE_GGUF_MODELS = [
    # K-quants need widths of 256, so it has few experts.
    TinyGguf(
        tiny(
            "qwen3moe",
            "qwen3_moe",
            sizes(408, 256, 256, 4, 2)
            | qwen_experts(4, 2, 256)
            | {"head_dim": 16, "tie_word_embeddings": True},
            PLAIN_TEMPLATE,
            scales=QWEN_SCALES,
        ),
        "qwen2",
        "Q4_K_M",
        ("blk.0.ffn_up_exps=q5_k",),
        ("--token-embedding-type", "q4_k"),
    ),
    TinyGguf(
        tiny(
            "granitemoe",
            "granitemoe",
            sizes(403, 64, 64, 4, 2) | GRANITE_MOE,
            PLAIN_TEMPLATE,
            scales=GRANITE_MOE_SCALES,
        ),
        "refact",
        "Q4_0",
        ("blk.1.ffn_down_exps=q8_0",),
    ),
    # `<|end|>` ends a message, but not the reply.
    TinyGguf(
        tiny(
            "gpt-oss",
            "gpt_oss",
            sizes(400, 96, 64, 4, 2) | GPT_OSS,
            PLAIN_TEMPLATE,
            dtype=torch.bfloat16,
            style="as given",
            more_special_tokens=("<|return|>", "<|call|>", "<|end|>"),
            end_tokens=[0, 2, 3, 4],
            scales=GPT_OSS_SCALES,
        ),
        "gpt-4o",
        "MXFP4",
    ),
    TinyGguf(
        gemma4(
            "gemma4",
            sizes(400, 64, 128, 4, 4)
            | gemma4_experts(8, 4, 64)
            | {"head_dim": 64, "global_head_dim": 128, "num_global_key_value_heads": 2},
            first_seed=1,
        ),
        "",
        "Q4_0",
    ),
    TinyGguf(
        gemma4(
            "gemma4-dense",
            sizes(400, 40, 72, 4, 2) | {"head_dim": 32, "global_head_dim": 64},
            dtype=torch.bfloat16,
        ),
        "",
        "BF16",
    ),
]
