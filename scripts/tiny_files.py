"""Writes a model's weights and settings as its publisher would, and reads them back."""

import json
from pathlib import Path
from typing import Any

import mxfp4
import torch
from hybrid_files import write_wrapped
from safetensors.torch import load_file, save_file
from tiny_models import Tiny
from transformers import AutoConfig, AutoModelForCausalLM


def write_json(path: Path, value: object) -> None:
    text = json.dumps(value, indent=2, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8")


def nest_vision_tower(path: Path) -> None:
    """Gives the tower's tensors the longer names that they had in transformers 4."""
    tensors = {
        name.replace("vision_tower.", "vision_tower.vision_model."): tensor.clone()
        for name, tensor in load_file(path).items()
    }
    save_file(tensors, path, metadata={"format": "pt"})


def write_model(tiny: Tiny, model: Any, folder: Path) -> None:
    model.generation_config.eos_token_id = tiny.end_tokens
    if tiny.is_hybrid and "text_config" in tiny.config:
        return write_json(folder / "config.json", write_wrapped(tiny, model, folder))
    # Only what is saved is rounded; the rotary frequencies stay in float32.
    for tensor in model.state_dict(keep_vars=True).values():
        tensor.data = tensor.data.to(tiny.dtype)
    model.save_pretrained(
        folder,
        state_dict=mxfp4.state_dict(model),
        max_shard_size=tiny.shard_size,
        save_original_format=tiny.style != "in memory",
    )
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    if tiny.style == "as given":
        names = {key: config[key] for key in ("architectures", "model_type")}
        write_json(folder / "config.json", names | tiny.config)
    elif tiny.style == "transformers 4":
        if "text_config" in config:
            kept = ("architectures", "model_type", "dtype")
            config = {key: config[key] for key in kept} | tiny.config
            nest_vision_tower(folder / "model.safetensors")
        else:
            config["rope_scaling"] = config.pop("rope_parameters")
            config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
        config["torch_dtype"] = config.pop("dtype")
        for key in ("head_dim", "layer_types", "transformers_version"):
            config.pop(key, None)
        write_json(folder / "config.json", config)


def read_model(source: str | Path) -> Any:
    """The model in float32, with any MXFP4 experts unpacked."""
    config = AutoConfig.from_pretrained(source)
    if hasattr(config, "quantization_config"):
        config.quantization_config["dequantize"] = True
    return AutoModelForCausalLM.from_pretrained(
        source, config=config, dtype=torch.float32, experts_implementation="eager"
    ).float()
