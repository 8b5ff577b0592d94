"""Undoes what llama.cpp's converter does to Qwen3.5's tensors."""

from typing import Any

import torch


def part_merged(layer: dict[str, torch.Tensor], config: Any, is_linear: bool) -> None:
    values = config.linear_num_value_heads * config.linear_value_head_dim
    keys = config.num_key_value_heads * config.head_dim
    # Each merged tensor's parts, and the rows at which the later ones start.
    merges = {
        "attn_qkv_gate": (["attn_qkv", "attn_gate"], [-values]),
        "ssm_beta_alpha": (["ssm_beta", "ssm_alpha"], [config.linear_num_value_heads]),
    }
    if not is_linear:
        merges = {"attn_qkv": (["attn_q", "attn_k", "attn_v"], [-2 * keys, -keys])}
    for merged, (names, starts) in merges.items():
        if f"{merged}.weight" in layer:
            parts = layer.pop(f"{merged}.weight").tensor_split(starts)
            layer |= {
                f"{name}.weight": it for name, it in zip(names, parts, strict=True)
            }


def group_value_heads(layer: dict[str, torch.Tensor], config: Any) -> None:
    """In a file the key heads take turns. In transformers each has a run of value heads."""
    heads, size = config.linear_num_value_heads, config.linear_value_head_dim
    order = torch.arange(heads).view(-1, config.linear_num_key_heads).T.flatten()
    channels = (order[:, None] * size + torch.arange(size)).flatten()
    for name in ("ssm_a", "ssm_dt.bias", "ssm_alpha.weight", "ssm_beta.weight"):
        layer[name] = layer[name][order]
    for name in ("attn_qkv.weight", "attn_gate.weight", "ssm_conv1d.weight"):
        values = layer[name][-len(channels) :]
        values.copy_(values[channels])
    layer["ssm_out.weight"] = layer["ssm_out.weight"][:, channels]


def restore_hybrid(stored: dict[str, torch.Tensor], config: Any) -> None:
    """Drops the MTP block too, which follows the model's own."""
    blocks = {
        name: stored.pop(name) for name in list(stored) if name.startswith("blk.")
    }
    for index, kind in enumerate(config.layer_types):
        prefix, is_linear = f"blk.{index}.", kind == "linear_attention"
        layer = {
            name.removeprefix(prefix): tensor
            for name, tensor in blocks.items()
            if name.startswith(prefix)
        }
        part_merged(layer, config, is_linear)
        if is_linear:
            group_value_heads(layer, config)
            layer["ssm_a"] = (-layer["ssm_a"]).log()
        stored |= {prefix + name: tensor for name, tensor in layer.items()}
