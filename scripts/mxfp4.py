"""Packs experts in MXFP4, as gpt-oss is published."""

import itertools
from typing import Any

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

# What a code's low three bits stand for. The fourth is the sign.
MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
BLOCK, EXPONENT_BIAS = 32, 127


def is_packed(config: Any, name: str) -> bool:
    is_expert = name.endswith(("experts.gate_up_proj", "experts.down_proj"))
    return is_expert and hasattr(config, "quantization_config")


def pack(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The blocks and scales of a weight of [experts, inputs, outputs]."""
    values = (
        weight.mT.contiguous().float().view(len(weight), weight.shape[2], -1, BLOCK)
    )
    # A block's largest value comes to between 4 and 8.
    exponents = values.abs().amax(-1).frexp().exponent - 3
    sizes = values.abs() / exponents[..., None].exp2()
    edges = torch.tensor([(a + b) / 2 for a, b in itertools.pairwise(MAGNITUDES)])
    codes = torch.bucketize(sizes, edges).byte() + 8 * values.signbit().byte()
    return codes[..., ::2] + 16 * codes[..., 1::2], (exponents + EXPONENT_BIAS).byte()


def rounded(weight: torch.Tensor) -> Any:
    return convert_moe_packed_tensors(*pack(weight), dtype=weight.dtype)


def state_dict(model: Any) -> dict[str, torch.Tensor]:
    """The model's tensors, with its experts packed if its settings say so."""
    tensors = dict(model.state_dict())
    for name in [name for name in tensors if is_packed(model.config, name)]:
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = pack(tensors.pop(name))
    return tensors
