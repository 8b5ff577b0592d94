"""The tiny GGUF models of Qwen3.5."""

from typing import Any

from gguf_models import TinyGguf
from hybrid_models import FULL, LINEAR, delta_net, hybrid, tiny, with_experts, wrapped

# Marks that NFC leaves standing. Qwen2 ends a word at each, and Qwen3.5 does not.
MARKED_TEXTS = ("कि कि की", "q\u0301q\u0301 x\u0302, !\u0301!\u0301 1\u0301")
# Older converters merged no projections, and gave the layers' kinds only as an interval.
AS_OLDER = """
from conversion.qwen import Qwen3_5TextModel, gguf
Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
gguf.GGUFWriter.add_recurrent_layers = lambda self, layers: None
"""


def file(
    name: str, config: dict[str, Any], mix: str, first_seed: int = 0, **more: Any
) -> TinyGguf:
    model = tiny(name, config, end_tokens=[0, 2], first_seed=first_seed)
    return TinyGguf(model, "qwen35", mix, more_texts=MARKED_TEXTS, **more)


HYBRID_GGUF_MODELS = [
    # Alpha and beta are plain in two layers, and quantised in the third.
    file(
        "qwen35",
        wrapped(hybrid(408, 64, 64, 4, 2) | delta_net(2, 32, 6, 32)),
        "Q4_0",
        types=(
            "blk.0.ssm_(alpha|beta)=f32",
            "blk.1.ssm_(alpha|beta)=f16",
            "blk.2.ssm_(alpha|beta)=q8_0",
            "blk.1.attn_gate=q8_0",
        ),
        converter_patch=AS_OLDER,
    ),
    # Its layers follow no interval, so only the file's list of them is right.
    file(
        "qwen35-merged",
        hybrid(408, 256, 64, 2, 2)
        | delta_net(2, 32, 4, 32)
        | {"layer_types": [LINEAR, FULL, LINEAR, LINEAR], "tie_word_embeddings": True},
        "Q4_K_M",
        first_seed=2,
        types=("blk.0.ssm_beta_alpha=f32",),
        converter_flags=("--no-mtp", "--fuse-qkv"),
    ),
    # As in published files, a block of `ssm_out` spans two value heads. With four key
    # heads, two ranks still split it into whole blocks.
    file(
        "qwen35moe",
        wrapped(
            with_experts(hybrid(408, 32, 64, 4, 2), 6, 4, 64)
            | delta_net(4, 128, 8, 128)
            | {"layer_types": [LINEAR, FULL] * 2, "full_attention_interval": 2}
        ),
        "Q4_0",
        types=("ssm_out=q4_k", "ssm_(alpha|beta)=f32", "shexp=q8_0"),
        converter_patch=AS_OLDER,
    ),
    file(
        "qwen35moe-merged",
        with_experts(hybrid(408, 32, 64, 2, 2), 6, 4, 128) | delta_net(2, 32, 6, 64),
        "Q8_0",
        converter_flags=("--no-mtp", "--fuse-gate-up-exps"),
    ),
]
