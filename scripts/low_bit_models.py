"""The tiny GGUF models in the types of two to four bits that llama.cpp's smallest files mix."""

from pathlib import Path

import gguf
import numpy as np
from gguf_models import TinyGguf, tiny
from mixture_models import QWEN_SCALES, qwen_experts
from tiny_models import PLAIN_TEMPLATE, sizes

LOW_BIT_MODELS = [
    TinyGguf(
        tiny("low-bits", "llama", sizes(400, 256, 256, 4, 1), PLAIN_TEMPLATE),
        "smollm",
        "IQ4_XS",
        (
            "blk.0.attn_k=q3_k",
            "blk.0.attn_v=iq3_s",
            "blk.0.attn_output=q2_k",
            "blk.0.ffn_gate=iq3_xxs",
            "blk.0.ffn_down=iq4_nl",
            "blk.1.attn_q=iq3_xxs",
            "blk.1.attn_k=q2_k",
            "blk.1.attn_v=iq4_nl",
            "blk.1.ffn_gate=q3_k",
            "blk.1.ffn_up=q3_k",
            "blk.1.ffn_down=iq3_s",
        ),
        ("--token-embedding-type", "iq3_s", "--output-tensor-type", "q3_k"),
    ),
    TinyGguf(
        tiny(
            "low-bits-moe",
            "qwen3_moe",
            sizes(408, 256, 256, 4, 2)
            | qwen_experts(3, 2, 256)
            | {"head_dim": 16, "tie_word_embeddings": True},
            PLAIN_TEMPLATE,
            scales=QWEN_SCALES,
        ),
        "qwen2",
        "IQ4_XS",
        (
            "blk.0.ffn_gate_exps=iq3_xxs",
            "blk.0.ffn_up_exps=iq3_s",
            "blk.0.ffn_down_exps=iq4_xs",
            "blk.1.ffn_gate_exps=q2_k",
            "blk.1.ffn_up_exps=iq4_nl",
            "blk.1.ffn_down_exps=q3_k",
        ),
        ("--token-embedding-type", "iq4_xs"),
    ),
]


def importance_flags(spec: TinyGguf, unquantised: Path) -> list[str]:
    """llama-quantize makes IQ3_XXS only from an importance matrix, so it gets a flat one."""
    if not any(rule.endswith("iq3_xxs") for rule in spec.types):
        return []
    path = unquantised.with_name("imatrix.gguf")
    writer = gguf.GGUFWriter(path, "none")
    writer.add_array("imatrix.datasets", ["flat"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for tensor in gguf.GGUFReader(unquantised).tensors:
        if tensor.name.startswith("blk.") and len(tensor.shape) > 1:
            sums = np.ones((*tensor.shape[2:], tensor.shape[0]), np.float32)
            sums = np.atleast_2d(sums)
            writer.add_tensor(f"{tensor.name}.in_sum2", sums)
            writer.add_tensor(f"{tensor.name}.counts", sums[:, :1].copy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return ["--imatrix", str(path)]
