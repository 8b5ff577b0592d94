"""Random weights with which every part of a model shows in its output."""

import copy
import math
from itertools import cycle
from typing import Any

import mxfp4
import torch
from delta_net_weights import add_steady_channel, delta_net_weight
from tiny_models import Tiny
from transformers import AutoConfig, AutoModelForCausalLM

# The spread of a matrix's outputs when its inputs spread by 1.
GAINS = {
    "embed_tokens": 3.0,
    "lm_head": 3.0,
    "q_proj": 1.4,
    "k_proj": 1.4,
    "o_proj": 0.5,
}
# The channels in which a residual is huge, about how huge, and the size of the others.
LOUD_CHANNELS, LOUD, QUIET = [5, 22, 43], 3e6, 1e3
LAYER_SCALARS = [0.625, 1.375, 0.75]


def short_name(name: str) -> str:
    """The key of a parameter in `GAINS` and in a model's scales."""
    return name.removesuffix(".weight").removesuffix(".bias").split(".")[-1]


def gain_offset(family: str, name: str) -> float:
    """What a model adds to the weight of this name before it uses it."""
    is_gain = name.endswith("norm.weight") and ".linear_attn." not in name
    return float(is_gain and family.startswith(("gemma3", "qwen3_5", "qwen35")))


def add_loud_channels(model: Any) -> None:
    """Takes a few channels of Gemma's residual far past float16, from the first MLP on.

    Later norms bring the other channels back to about 1, so that they still decide the
    output. The norms' weights are taken as the gains themselves.
    """
    first, *later = model.layers
    # A unit whose gate is its input is never negative. The loud channels are sums of
    # such units, so they are loud for every token and the norms' divisors are steady.
    units = first.mlp.intermediate_size // 2
    first.mlp.up_proj.weight[:units] = first.mlp.gate_proj.weight[:units]
    down = first.mlp.down_proj.weight
    down[LOUD_CHANNELS, :units] = down[LOUD_CHANNELS, :1].sign() * 2 / units
    down[LOUD_CHANNELS, units:] = 0

    def scale(norm: Any, quiet: float, loud: float) -> None:
        factors = torch.full_like(norm.weight, quiet)
        factors[LOUD_CHANNELS] = loud
        norm.weight *= factors / norm.weight.abs().mean()

    share = math.sqrt(len(LOUD_CHANNELS) / model.config.hidden_size)
    scale(first.post_feedforward_layernorm, QUIET, LOUD)
    readers = []
    for layer in later:
        scale(layer.post_attention_layernorm, QUIET, LOUD / 30)
        scale(layer.post_feedforward_layernorm, QUIET, LOUD / 30)
        readers += [layer.input_layernorm, layer.pre_feedforward_layernorm]
    for branches, norm in enumerate([*readers, model.norm], start=1):
        scale(norm, LOUD * share / (QUIET * math.sqrt(branches)), share)


def random_weight(family: str, name: str, noise: torch.Tensor) -> torch.Tensor:
    if (weight := delta_net_weight(name, noise)) is not None:
        return weight
    if "q_norm" in name or "k_norm" in name:
        return 1.4 + 0.25 * noise
    if name.endswith("model.norm.weight"):
        # With one sign, a tied head would mostly repeat the token it was fed.
        return noise.sign() * (0.7 + 0.4 * noise.abs())
    if "norm" in name:
        return 1.0 + 0.25 * noise
    if name.endswith("bias"):
        return 0.3 * noise
    if name.endswith("sinks"):
        return 2.0 + 1.5 * noise
    if name.endswith("router.scale"):
        return (1.0 + 0.25 * noise) * math.sqrt(len(noise))
    if name.endswith("per_expert_scale"):
        return (0.3 * noise).exp()
    # gpt-oss stacks its experts transposed.
    axis = 2 if ".experts." in name and family != "gpt_oss" else 1
    return noise * GAINS.get(short_name(name), 1.2) / math.sqrt(noise.shape[axis])


def random_model(tiny: Tiny, seed: int) -> Any:
    """A float32 model whose weights `tiny.dtype` holds exactly.

    The usual small initial weights give flat attention and flat logits, which hide
    mistakes. These give attention scores that spread by about 2, and logits by 3.
    """
    config = AutoConfig.for_model(tiny.family, **copy.deepcopy(tiny.config))
    factory: Any = AutoModelForCausalLM
    model = factory.from_config(
        config, dtype=torch.float32, experts_implementation="eager"
    ).eval()
    generator = torch.Generator(model.device).manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator, device=model.device)
        value = random_weight(tiny.family, name, noise)
        weight.data.copy_(value * tiny.scales.get(short_name(name), 1.0))
    if tiny.family.startswith("gemma4"):
        for layer, scalar in zip(model.get_decoder().layers, cycle(LAYER_SCALARS)):
            layer.layer_scalar.fill_(scalar)
    if tiny.has_loud_channels:
        add_loud_channels(model.model)
    if tiny.is_hybrid:
        add_steady_channel(model.model)
    for name, weight in model.named_parameters():
        stored = weight - gain_offset(tiny.family, name)
        weight.data.copy_(stored.to(tiny.dtype_of(name)))
        if mxfp4.is_packed(config, name):
            weight.data.copy_(mxfp4.rounded(weight))
    return model
