"""Writes tests/fixtures/qwen3_fp8: a tiny model in block-scaled FP8, as Qwen publishes it.

    pip install torch "transformers>=5.27"
    python scripts/make_fp8.py

The references are transformers' float32 arithmetic on the values that PyTorch unpacks.
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from make_references import FIXTURES, STORY, write_batch, write_reference
from mixture_models import QWEN_SCALES, qwen_experts, tiny
from safetensors.torch import load_file, save_file
from tiny_files import write_json, write_model
from tiny_models import sizes
from tiny_tokenizers import write_tokenizer
from tiny_weights import random_model

BLOCK, LARGEST = 128, 448.0
# The first layer is dense. Most matrices end inside a block, both down and across. Two
# ranks cut `o_proj` between its blocks, and each `down_proj` inside one.
MODEL = tiny(
    "qwen3_fp8",
    "qwen3_moe",
    sizes(336, 72, 168, 4, 2)
    | qwen_experts(3, 2, 144)
    | {"mlp_only_layers": [0], "head_dim": 64, "torch_dtype": "bfloat16"},
    style="as given",
    scales=QWEN_SCALES,
)
KEPT = [
    "lm_head",
    "model.embed_tokens",
    "model.layers.1.mlp.gate",
    "model.layers.1.self_attn.k_proj",
]
SETTINGS = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "modules_to_not_convert": KEPT,
    "quant_method": "fp8",
    "weight_block_size": [BLOCK, BLOCK],
}


def spread(scales: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Each weight's scale."""
    wide = scales.float().repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return wide[: shape[0], : shape[1]]


def scales_for(weight: torch.Tensor) -> torch.Tensor:
    """Up to eight times what each block needs, so that taking another's shows."""
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], BLOCK, ceil_mode=True)
    return largest[0].float() / LARGEST * (3 * torch.rand(largest.shape[1:])).exp2()


def write_every_code(path: Path) -> None:
    """All the codes but NaN in four blocks, and the values that they unpack to."""
    codes = (torch.arange(130 * 131) % 254).view(130, 131)
    weight = (codes + codes // 127).byte().view(torch.float8_e4m3fn)
    scales = torch.rand(2, 2) / LARGEST
    unpacked = weight.float() * spread(scales, weight.shape)
    save_file({"codes": weight, "scales": scales, "unpacked": unpacked}, path)


def write_checkpoint(folder: Path, unpacked: Path) -> None:
    write_tokenizer(MODEL, STORY, unpacked)
    write_model(MODEL, random_model(MODEL, MODEL.first_seed), unpacked)
    values = load_file(unpacked / "model.safetensors")
    stored = dict(values)
    for name, weight in sorted(values.items()):
        if weight.ndim == 2 and name.removesuffix(".weight") not in KEPT:
            scales = scales_for(weight)
            scales = scales.bfloat16() if ".mlp." in name else scales
            each = spread(scales, weight.shape)
            stored[name] = (weight / each).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = scales
            values[name] = stored[name].float() * each
    shutil.copytree(unpacked, folder)
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    save_file(values, unpacked / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    write_json(folder / "config.json", config | {"quantization_config": SETTINGS})


def main() -> None:
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    folder = FIXTURES / MODEL.name
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    write_every_code(FIXTURES / "fp8_codes.safetensors")
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(folder, Path(scratch))
        write_reference(scratch, folder / "reference.json", [])
        write_batch(Path(scratch))
        shutil.copy(Path(scratch) / "batch.json", folder)


if __name__ == "__main__":
    main()
