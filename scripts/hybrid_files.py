"""Writes Qwen3.5 as Qwen does, with a vision tower and a head for further tokens (MTP).

transformers has no MTP head, and rounds all of a model's tensors alike when it saves.
"""

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tiny_models import Tiny
from transformers import AutoConfig, AutoModel


def vision_tower(config: Any) -> dict[str, torch.Tensor]:
    tensors = AutoModel.from_config(config.vision_config).state_dict()
    return {f"model.visual.{name}": tensor for name, tensor in tensors.items()}


def mtp_head(model: Any) -> dict[str, torch.Tensor]:
    """Its layer is the model's last, scrambled so that it cannot pass for that one."""
    width, last = model.config.hidden_size, model.model.layers[-1].state_dict()
    tensors = {f"mtp.layers.0.{name}": it.flip(-1) for name, it in last.items()}
    tensors["mtp.fc.weight"] = torch.randn(width, 2 * width) / width**0.5
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{norm}.weight"] = 0.25 * torch.randn(width)
    return tensors


def write_wrapped(tiny: Tiny, model: Any, folder: Path) -> dict[str, Any]:
    """Writes all but config.json, and returns what belongs in that."""
    tensors = {
        name.replace("model.", "model.language_model."): tensor
        for name, tensor in model.state_dict().items()
    }
    torch.manual_seed(0)
    model.generation_config.save_pretrained(folder)
    settings = {"model_type": tiny.family} | tiny.config
    tensors |= vision_tower(AutoConfig.for_model(**copy.deepcopy(settings)))
    if tiny.config["text_config"]["mtp_num_hidden_layers"]:
        tensors |= mtp_head(model)
    rounded = {name: it.to(tiny.dtype_of(name)) for name, it in tensors.items()}
    save_file(rounded, folder / "model.safetensors", metadata={"format": "pt"})
    wrapper = type(model).__name__.replace("CausalLM", "ConditionalGeneration")
    return {"architectures": [wrapper]} | settings
