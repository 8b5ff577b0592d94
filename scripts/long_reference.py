"""Writes a random checkpoint as large as Llama-3.2-1B, and what transformers makes of it.

    python scripts/long_reference.py FOLDER [--dtype float16] [--shape gemma3]
    HIPGRAPH_TEST_CHECKPOINT=FOLDER cargo test --release --test decoder -- \\
        --ignored a_full_size_checkpoint

It needs PyTorch with a GPU. The reference is greedy decoding in float32 after a prompt
of 3,000 random tokens. `hipgraph bench --model FOLDER` times the checkpoint too.

`--shape gemma3` writes six layers of Gemma 3 4B, with a smaller vocabulary. In bfloat16
a few channels of its residual pass float16's range, as the real model's do.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from make_references import Step, choose
from tiny_models import GEMMA_SCALES, Tiny, random_model
from transformers import LlamaConfig, LlamaForCausalLM

PROMPT_TOKENS, NEW_TOKENS = 3000, 32
# The rest are the defaults: eight heads of 256, and full attention in the sixth layer.
GEMMA3 = {
    "num_hidden_layers": 6,
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "vocab_size": 32768,
    "sliding_window": 1024,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}


def gemma3(dtype: torch.dtype) -> Any:
    # With the usual initial weights, its scaled embeddings make it repeat one token.
    spec = Tiny(
        "gemma3",
        "gemma3_text",
        dtype,
        GEMMA3,
        "",
        "file",
        scales=GEMMA_SCALES,
        has_loud_channels=dtype == torch.bfloat16,
    )
    with torch.device("cpu"):
        model = random_model(spec, seed=0)
    return model.to(torch.get_default_device())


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


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes a checkpoint and a reference.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--shape", choices=["llama", "gemma3"], default="llama")
    arguments = parser.parse_args()

    torch.set_grad_enabled(False)
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    dtype = getattr(torch, arguments.dtype)
    model = llama() if arguments.shape == "llama" else gemma3(dtype)
    # Only the parameters are rounded; the rotary frequencies stay in float32.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(arguments.folder)

    prompt = torch.randint(model.config.vocab_size, [PROMPT_TOKENS]).tolist()
    model.float()
    steps: list[Step] = []
    for _ in range(NEW_TOKENS):
        tokens = torch.tensor([prompt + [step.token for step in steps]])
        steps.append(choose(model(tokens, use_cache=False).logits[0, -1]))
    case = {
        "name": "long",
        "kind": "raw",
        "prompt": "",
        "prompt_tokens": prompt,
        "tokens": [step.token for step in steps],
        "logprobs": [step.logprob for step in steps],
        "rivals": [list(step.rivals.items()) for step in steps],
    }
    (arguments.folder / "reference.json").write_text(json.dumps({"cases": [case]}))


if __name__ == "__main__":
    main()
