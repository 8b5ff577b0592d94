"""Random weights with which a delta-net remembers for hundreds of tokens.

A head forgets in two ways: its state decays, and each token overwrites a share beta of
what its key points at. A slow head needs little of both.
"""

import math
from typing import Any

import torch

# About how many tokens a head's state lasts. Five, so that no head count repeats them in
# step with its key heads.
LIFETIMES = [3000.0, 4.0, 500.0, 8000.0, 30.0]
SLOW = 100.0
# Beta has no bias, so one channel of the residual holds this value and stands in for one.
STEADY_CHANNEL, STEADY, SLOW_BETA_WEIGHT = 7, 2.0, -2.0


def lifetimes(name: str, heads: int) -> torch.Tensor:
    """Those of the heads in the layer that has the weight of this name."""
    layer = int(name.split(".")[2])
    return torch.tensor(
        [LIFETIMES[(layer + at) % len(LIFETIMES)] for at in range(heads)]
    )


def delta_net_weight(name: str, noise: torch.Tensor) -> torch.Tensor | None:
    """The weight of this name, unless it is like those of other layers."""
    if name.endswith("A_log"):
        return 0.3 * noise - lifetimes(name, len(noise)).log()
    if name.endswith("dt_bias"):
        return 0.7 * noise
    if name.endswith("conv1d.weight"):
        return 0.5 * noise
    if name.endswith("in_proj_b.weight"):
        weight = noise / math.sqrt(noise.shape[1])
        weight[lifetimes(name, len(noise)) > SLOW, STEADY_CHANNEL] = SLOW_BETA_WEIGHT
        return weight
    return None


def add_steady_channel(model: Any) -> None:
    """Every embedding has the same value in it, and the layers add little to that."""
    model.embed_tokens.weight[:, STEADY_CHANNEL] = STEADY
    for name, weight in model.layers.named_parameters():
        if name.removesuffix(".weight").endswith(("o_proj", "out_proj", "down_proj")):
            weight[..., STEADY_CHANNEL, :] *= 0.25
