"""Writes a random checkpoint as large as Llama-3.2-1B, and what transformers makes of it.

    python scripts/long_reference.py FOLDER [--dtype float16] [--shape gemma3]
    HIPGRAPH_TEST_CHECKPOINT=FOLDER cargo test --release --test decoder -- \\
        --ignored a_full_size_checkpoint

It needs PyTorch with a GPU. The reference is greedy decoding in float32 after a prompt
of 3,000 random tokens. `hipgraph bench --model FOLDER` times the checkpoint too.

`--shape gemma3` writes six layers of Gemma 3 4B, with a smaller vocabulary. In bfloat16
a few channels of its residual pass float16's range, as the real model's do.

`qwen3-moe`, `gemma4-moe` and `gpt-oss` are a few layers of Qwen3-30B-A3B, Gemma 4 26B-A4B
and gpt-oss-20b, with all their experts and a smaller vocabulary.

`qwen3.8` and `qwen3.6-moe` are three delta-nets and a layer of attention of Qwen3.8-27B
and Qwen3.6-35B-A3B. Their prompt has 8,000 tokens, and some heads remember its start.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from hybrid_models import ROPE, delta_net, hybrid, hybrid_scales, with_experts, wrapped
from make_references import Step, predict, router_margins
from mixture_models import (
    GEMMA4,
    GPT_OSS,
    GPT_OSS_SCALES,
    QWEN_SCALES,
    gemma4_experts,
    gemma4_scales,
    qwen_experts,
)
from tiny_files import write_model
from tiny_models import GEMMA_SCALES, Tiny, sizes
from tiny_weights import random_model
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

PROMPT_TOKENS, HYBRID_PROMPT_TOKENS, NEW_TOKENS = 3000, 8000, 32
# The rest are the defaults: eight heads of 256, and full attention in the sixth layer.
GEMMA3 = {
    "num_hidden_layers": 6,
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "vocab_size": 32768,
    "sliding_window": 1024,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
LONG = {"max_position_embeddings": 131072}
QWEN3_MOE = (
    sizes(32768, 2048, 6144, 32, 4)
    | qwen_experts(128, 8, 768)
    | LONG
    | {"num_hidden_layers": 3, "head_dim": 128, "rope_theta": 1e6}
)
GEMMA4_MOE = (
    sizes(32768, 2816, 2112, 16, 8)
    | GEMMA4
    | gemma4_experts(128, 8, 704)
    | LONG
    | {"head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 2}
    | {"num_hidden_layers": 3, "sliding_window": 1024, "final_logit_softcapping": 30.0}
    | {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
)
GPT_OSS_20B = (
    sizes(32768, 2880, 2880, 64, 8)
    | GPT_OSS
    | LONG
    | {"head_dim": 64, "num_local_experts": 32, "sliding_window": 128}
    | {"rope_theta": 150000, "initial_context_length": 4096}
    | {
        "rope_scaling": YARN
        | {"factor": 32.0, "original_max_position_embeddings": 4096}
    }
)
HYBRID = LONG | {
    "head_dim": 256,
    "rms_norm_eps": 1e-6,
    "rope_parameters": ROPE | {"mrope_section": [11, 11, 10], "rope_theta": 1e7},
}
QWEN3_8 = hybrid(32768, 5120, 17408, 24, 4) | delta_net(16, 128, 48, 128) | HYBRID
QWEN3_6_MOE = (
    with_experts(hybrid(32768, 2048, 512, 16, 2), 256, 8, 512)
    | delta_net(16, 128, 32, 128)
    | HYBRID
)
# Slow heads decay and overwrite about ten times more slowly than in the tiny models.
LASTING = {"A_log": 1.3, "in_proj_b": 1.6}
# The family, settings and scales of each. With the usual initial weights, Gemma's scaled
# embeddings make it repeat one token, and a router's last choice weighs as much as its first.
SHAPES: dict[str, tuple[str, dict[str, Any], dict[str, float]]] = {
    "gemma3": ("gemma3_text", GEMMA3, GEMMA_SCALES),
    "qwen3-moe": (
        "qwen3_moe",
        QWEN3_MOE,
        QWEN_SCALES | {"norm": 0.4, "down_proj": 0.2},
    ),
    "gemma4-moe": ("gemma4_text", GEMMA4_MOE, gemma4_scales(384) | {"norm": 0.8}),
    "gpt-oss": (
        "gpt_oss",
        GPT_OSS_20B,
        GPT_OSS_SCALES | {"norm": 0.35, "down_proj": 0.02},
    ),
    "qwen3.8": (
        "qwen3_5",
        wrapped(QWEN3_8, mtp_layers=0),
        hybrid_scales(QWEN3_8) | LASTING,
    ),
    "qwen3.6-moe": (
        "qwen3_5_moe",
        wrapped(QWEN3_6_MOE, mtp_layers=0),
        hybrid_scales(QWEN3_6_MOE) | LASTING | {"gate": 4.0},
    ),
}


def spec_of(shape: str, dtype: torch.dtype) -> Tiny:
    family, config, scales = SHAPES.get(shape, ("llama", {}, {}))
    is_dense = shape in ("llama", "gemma3")
    return Tiny(
        shape,
        family,
        dtype,
        config,
        "",
        "file",
        style="transformers 5" if is_dense else "as given",
        shard_size="50GB",
        scales=scales,
        has_loud_channels=shape == "gemma3" and dtype == torch.bfloat16,
    )


def llama() -> Any:
    config = LlamaConfig(
        num_hidden_layers=16,
        hidden_size=2048,
        num_attention_heads=32,
        num_key_value_heads=8,
        intermediate_size=8192,
        vocab_size=128256,
        max_position_embeddings=32768,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config).eval()


def decode(model: Any, prompt: list[int], keeps_cache: bool) -> list[Step]:
    steps: list[Step] = []
    # transformers 5.17 has only this name for it, and 5.27 still takes it.
    cache = (
        {"past_key_values": DynamicCache(config=model.config)} if keeps_cache else {}
    )
    for _ in range(NEW_TOKENS):
        tokens = prompt + [step.token for step in steps]
        fed = tokens[-1:] if keeps_cache and steps else tokens
        step, _ = predict(model, fed, use_cache=keeps_cache, logits_to_keep=1, **cache)
        steps.append(step)
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes a checkpoint and a reference.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--shape", choices=["llama", *SHAPES], default="llama")
    arguments = parser.parse_args()

    torch.set_grad_enabled(False)
    torch.set_default_device("cuda")
    # Or a convolution may round its inputs to TF32.
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    spec = spec_of(arguments.shape, getattr(torch, arguments.dtype))
    model = llama() if arguments.shape == "llama" else random_model(spec, seed=0)
    write_model(spec, model, arguments.folder)

    length = HYBRID_PROMPT_TOKENS if spec.is_hybrid else PROMPT_TOKENS
    prompt = torch.randint(model.config.vocab_size, [length]).tolist()
    # transformers takes a delta-net through a prompt slowly, so that is done only once.
    steps = decode(model.float(), prompt, keeps_cache=spec.is_hybrid)
    case = {
        "name": "long",
        "kind": "raw",
        "prompt": "",
        "prompt_tokens": prompt,
        "tokens": [step.token for step in steps],
        "logprobs": [step.logprob for step in steps],
        "rivals": [list(step.rivals.items()) for step in steps],
    } | router_margins(steps)
    (arguments.folder / "reference.json").write_text(json.dumps({"cases": [case]}))


if __name__ == "__main__":
    main()
