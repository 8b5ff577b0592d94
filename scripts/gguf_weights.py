"""Puts the values that a GGUF file holds into the model that it was converted from."""

from pathlib import Path
from typing import Any

import gguf
import torch
from hybrid_gguf_weights import restore_hybrid
from tiny_files import read_model
from tiny_weights import gain_offset

# The families that llama.cpp has another name for.
ARCHITECTURES = {
    "mistral": "llama",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "granitemoe": "granite_moe",
}
# For these the converter puts the two rows of each rotary pair side by side.
PAIRED = ("llama", "smollm3", "granite", "granite_moe")
# By the ends of their names, the tensors that the `gguf` package's map does not place.
RENAMED = {
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "router.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "dt_bias": "ssm_dt.bias",
    "sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
}


def merge_gates(stored: dict[str, torch.Tensor], interleaved: bool) -> None:
    """Joins the experts' gate and up tensors where the converter has parted them."""
    for name in [name for name in stored if "ffn_gate_exps" in name]:
        halves = [stored.pop(name), stored.pop(name.replace("gate", "up"))]
        merged = torch.stack(halves, 2 if interleaved else 1).flatten(1, 2)
        stored[name.replace("gate", "gate_up")] = merged


def stored_name(name: str, names: Any) -> Any:
    for end, renamed in RENAMED.items():
        if name.endswith(end):
            return f"blk.{name.split('.')[2]}.{renamed}"
    return names.get_name(name, try_suffixes=(".weight", ".bias"))


def unpacked_model(original: Path, file: Path) -> Any:
    """The model in `original`, in float32, with the weights that `file` holds."""
    model = read_model(original)
    stored = {
        tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        for tensor in gguf.GGUFReader(file).tensors
    }
    family = ARCHITECTURES.get(model.config.model_type, model.config.model_type)
    merge_gates(stored, interleaved=family == "gpt_oss")
    if family.startswith("qwen35"):
        restore_hybrid(stored, model.config)
    architecture = gguf.MODEL_ARCH[family.upper()]
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    scalars = [it for it in model.named_buffers() if it[0].endswith("layer_scalar")]
    for name, weight in [*model.named_parameters(), *scalars]:
        values = stored.pop(stored_name(name, names))
        if family in PAIRED and (".q_proj." in name or ".k_proj." in name):
            pairs = model.model.layers[0].self_attn.head_dim // 2
            values = values.unflatten(0, (-1, pairs, 2)).transpose(1, 2)
        if family == "gpt_oss" and weight.ndim == 3:
            values = values.mT
        # A file holds the gains themselves.
        weight.data.copy_(values.reshape(weight.shape) - gain_offset(family, name))
    if left := set(stored) - {"rope_freqs.weight"}:
        raise SystemExit(f"the model has no place for {left}")
    return model
