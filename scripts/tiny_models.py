"""The tiny checkpoints that the tests use: their sizes, tokenizers and weights."""

import copy
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import load_file, save_file
from tokenizers import (
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AutoConfig, AutoModelForCausalLM

BEGIN, END = "<|im_start|>", "<|im_end|>"
SPECIAL_TOKENS = ["<|endoftext|>", BEGIN, END]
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
WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

PLAIN_TEMPLATE = """\
{% for message in messages %}
{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>' }}
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""
HEADER_TEMPLATE = """\
{{- bos_token }}
{%- if messages[0].role == 'system' %}
    {%- set system = messages[0].content | trim %}
    {%- set messages = messages[1:] %}
{%- endif %}
{{- '[' + system | default('Be brief.') + ']\\n' }}
{%- if tools is not none %}{{ tools | tojson(indent=4) }}{% endif %}
{%- for message in messages %}
    {{- message.role | upper + ': ' + message.content | trim + eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}ASSISTANT:{% endif %}
"""
ALTERNATING_TEMPLATE = """\
{{ bos_token }}
{%- for message in messages if message.role != 'system' %}
    {%- if (message.role == 'user') != (loop.index0 % 2 == 0) %}
        {{- raise_exception('roles must alternate') }}
    {%- elif message.role == 'user' %}
        {{- '[INST] ' + message.content + ' [/INST]' }}
    {%- else %}
        {{- message.content + eos_token }}
    {%- endif %}
{%- endfor %}
"""
GENERATION_TEMPLATE = """\
{% for message in messages %}
    {% if message.role == 'assistant' %}
        {% generation %}
{{ message.content }}<|im_end|>
        {%- endgeneration %}
    {% else %}
<|im_start|>{{ message | tojson }}<|im_end|>
    {% endif %}
{% endfor %}
"""
THINKING_TEMPLATE = """\
{%- set found = namespace(question=none) %}
{%- for message in messages[::-1] %}
    {%- if found.question is none and message.role.startswith('user') %}
        {%- set found.question = messages | length - 1 - loop.index0 %}
    {%- endif %}
{%- endfor %}
{%- for message in messages %}
    {%- set text = message.content %}
    {%- if loop.index0 < found.question %}
        {%- set text = text.split('</think>')[-1].lstrip('\\n') %}
    {%- endif %}
    {{- '<|im_start|>' + message.role + '\\n' + text + '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' }}
{%- if enable_thinking is defined and enable_thinking is false %}</think>{% endif %}
"""


@dataclass(frozen=True)
class Tiny:
    """One tiny checkpoint. Together they cover each way that checkpoints differ."""

    name: str
    family: str
    dtype: torch.dtype
    config: dict[str, Any]
    template: str
    template_place: Literal["string", "list", "file"]
    # Byte-level BPE as in Llama 3, or SentencePiece with byte fallback as in Llama 2,
    # or as in Gemma, which puts no space before the text.
    pieces: Literal["bytes", "sentencepiece", "gemma"] = "bytes"
    adds_begin_token: bool = False
    style: Literal["transformers 4", "transformers 5"] = "transformers 5"
    shard_size: str = "1GB"
    end_tokens: list[int] = field(default_factory=lambda: [2])
    # Factors for the weights of the modules of these names.
    scales: dict[str, float] = field(default_factory=dict)
    has_loud_channels: bool = False

    @property
    def tokens(self) -> int:
        """The tokenizer's size. Qwen and Gemma pad their embedding tables past it."""
        rows: int = self.config.get("text_config", self.config)["vocab_size"]
        return rows - 8 if self.family.startswith(("qwen", "gemma")) else rows


def sizes(vocab: int, hidden: int, mlp: int, heads: int, kv: int) -> dict[str, Any]:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "num_hidden_layers": 2,
        "max_position_embeddings": 1024,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


# Of the five frequencies, two are kept, one is blended and two are divided.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
# Of the 16 frequencies, four are kept, four are blended and eight are divided.
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
    "beta_fast": 8.0,
    "beta_slow": 1.5,
}
# The last layer has no rope.
SMOLLM3 = {"num_hidden_layers": 4, "pad_token_id": None}
GRANITE = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.0625,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "tie_word_embeddings": True,
}
# These undo most of what the multipliers do to the sizes of scores, branches and logits.
GRANITE_SCALES = {
    "embed_tokens": 0.25,
    "q_proj": 2.0,
    "k_proj": 2.0,
    "o_proj": 14.0,
    "down_proj": 14.0,
    "norm": 16.0,
}
GEMMA = {
    "head_dim": 256,
    "sliding_window": 40,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 5e4, "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 2000.0},
    },
}
# More layers or sharper scores magnify rounding. Softer scores and logits keep bfloat16
# activations well within the tests' tolerance.
SOFT_SCALES = {"q_proj": 0.7, "norm": 0.7}
# Softer too. Gemma scales its embeddings up, so the layers have to add more.
GEMMA_SCALES = {
    "embed_tokens": 0.6,
    "q_norm": 0.6,
    "post_attention_layernorm": 2.5,
    "post_feedforward_layernorm": 2.5,
}
# As Google publishes it: the head counts, the scale of the scores, the pattern of the
# layers, both rope bases and the tying are left to the defaults.
GEMMA_WITH_VISION = {
    "eos_token_id": [0, 2],
    "mm_tokens_per_image": 4,
    "text_config": {
        "bos_token_id": 1,
        "head_dim": 16,
        "hidden_size": 40,
        "intermediate_size": 72,
        "max_position_embeddings": 1024,
        "model_type": "gemma3_text",
        "num_hidden_layers": 7,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 32,
        "vocab_size": 360,
    },
    "vision_config": {
        "hidden_size": 8,
        "image_size": 8,
        "intermediate_size": 16,
        "model_type": "siglip_vision_model",
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "patch_size": 2,
        "vision_use_head": False,
    },
}
TINY_MODELS = [
    Tiny(
        "llama",
        "llama",
        torch.bfloat16,
        sizes(320, 64, 128, 4, 2) | {"tie_word_embeddings": True, "rms_norm_eps": 1e-5},
        PLAIN_TEMPLATE,
        "string",
    ),
    Tiny(
        "llama3",
        "llama",
        torch.float32,
        sizes(331, 60, 100, 6, 2)
        | {"attention_bias": True, "rope_parameters": LLAMA3_ROPE},
        HEADER_TEMPLATE,
        "string",
        adds_begin_token=True,
        style="transformers 4",
        shard_size="150KB",
        end_tokens=[0, 2],
    ),
    Tiny(
        "mistral",
        "mistral",
        torch.float16,
        sizes(352, 64, 96, 4, 4) | {"sliding_window": 512},
        ALTERNATING_TEMPLATE,
        "list",
        pieces="sentencepiece",
        adds_begin_token=True,
    ),
    Tiny(
        "qwen2",
        "qwen2",
        torch.bfloat16,
        sizes(328, 56, 120, 7, 1) | {"rope_theta": 1e6},
        GENERATION_TEMPLATE,
        "file",
    ),
    Tiny(
        "qwen3",
        "qwen3",
        torch.bfloat16,
        sizes(336, 48, 112, 4, 2) | {"head_dim": 32, "tie_word_embeddings": True},
        THINKING_TEMPLATE,
        "file",
    ),
    Tiny(
        "sliding",
        "mistral",
        torch.float16,
        sizes(320, 64, 96, 4, 2) | {"sliding_window": 40},
        PLAIN_TEMPLATE,
        "file",
    ),
    Tiny(
        "yarn",
        "qwen2",
        torch.bfloat16,
        sizes(328, 64, 96, 2, 1)
        | {"rope_parameters": YARN_ROPE}
        | {"use_sliding_window": True, "sliding_window": 48, "max_window_layers": 1},
        PLAIN_TEMPLATE,
        "file",
        style="transformers 4",
        scales=SOFT_SCALES,
    ),
    Tiny(
        "smollm3",
        "smollm3",
        torch.bfloat16,
        sizes(320, 64, 96, 4, 2) | SMOLLM3,
        PLAIN_TEMPLATE,
        "file",
        scales=SOFT_SCALES,
    ),
    Tiny(
        "granite",
        "granite",
        torch.bfloat16,
        sizes(323, 64, 96, 4, 2) | GRANITE,
        PLAIN_TEMPLATE,
        "file",
        scales=GRANITE_SCALES,
    ),
    Tiny(
        "gemma3_text",
        "gemma3_text",
        torch.bfloat16,
        sizes(360, 48, 96, 2, 1)
        | GEMMA
        | {
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
            "query_pre_attn_scalar": 168,
        },
        ALTERNATING_TEMPLATE,
        "file",
        pieces="gemma",
        adds_begin_token=True,
        scales=GEMMA_SCALES,
        has_loud_channels=True,
    ),
    Tiny(
        "gemma3",
        "gemma3",
        torch.bfloat16,
        GEMMA_WITH_VISION,
        ALTERNATING_TEMPLATE,
        "string",
        pieces="gemma",
        adds_begin_token=True,
        style="transformers 4",
        end_tokens=[0, 2],
        scales=GEMMA_SCALES | {"q_norm": 1.8},
    ),
]


def write_json(path: Path, value: object) -> None:
    text = json.dumps(value, indent=2, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8")


def byte_level_tokenizer(corpus: str, size: int) -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORD_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([corpus], trainer)
    return tokenizer


def sentencepiece_tokenizer(corpus: str, size: int) -> Any:
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = SPECIAL_TOKENS + [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=reserved, show_progress=False
    )
    trained.train_from_iterator([corpus], trainer)

    # Built anew, because the trainer has made the byte tokens special.
    model = json.loads(trained.to_str())["model"]
    merges = [(left, right) for left, right in model["merges"]]
    tokenizer = Tokenizer(
        models.BPE(model["vocab"], merges, fuse_unk=True, byte_fallback=True)
    )
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
        prepend_scheme="first", split=False
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return tokenizer


def gemma_tokenizer(corpus: str, size: int) -> Any:
    tokenizer = sentencepiece_tokenizer(corpus, size)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return tokenizer


def write_tokenizer(tiny: Tiny, corpus: str, folder: Path) -> None:
    train = {
        "bytes": byte_level_tokenizer,
        "sentencepiece": sentencepiece_tokenizer,
        "gemma": gemma_tokenizer,
    }[tiny.pieces]
    tokenizer = train(corpus, tiny.tokens)
    if tiny.adds_begin_token:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{BEGIN} $A", special_tokens=[(BEGIN, 1)]
        )
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)

    config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    for key, token in {"bos_token": BEGIN, "eos_token": END}.items():
        as_object = {"__type": "AddedToken", "content": token, "special": True}
        config[key] = as_object if tiny.style == "transformers 4" else token
    if tiny.template_place == "file":
        (folder / "chat_template.jinja").write_text(tiny.template, encoding="utf-8")
    elif tiny.template_place == "list":
        config["chat_template"] = [
            {"name": "tool_use", "template": PLAIN_TEMPLATE},
            {"name": "default", "template": tiny.template},
        ]
    else:
        config["chat_template"] = tiny.template
    write_json(folder / "tokenizer_config.json", config)


def gain_offset(family: str, name: str) -> float:
    """What a model adds to the weight of this name before it uses it."""
    return float(family.startswith("gemma") and name.endswith("norm.weight"))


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


def random_model(tiny: Tiny, seed: int) -> Any:
    """A float32 model whose weights `tiny.dtype` holds exactly.

    The usual small initial weights give flat attention and flat logits, which hide
    mistakes. These give attention scores that spread by about 2, and logits by 3.
    """
    config = AutoConfig.for_model(tiny.family, **copy.deepcopy(tiny.config))
    factory: Any = AutoModelForCausalLM
    model = factory.from_config(config, dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if "q_norm" in name or "k_norm" in name:
            value = 1.4 + 0.25 * noise
        elif name.endswith("model.norm.weight"):
            # With one sign, a tied head would mostly repeat the token it was fed.
            value = noise.sign() * (0.7 + 0.4 * noise.abs())
        elif "norm" in name:
            value = 1.0 + 0.25 * noise
        elif name.endswith("bias"):
            value = 0.3 * noise
        else:
            gain = GAINS.get(name.split(".")[-2], 1.2)
            value = noise * gain / math.sqrt(weight.shape[1])
        weight.data.copy_(value * tiny.scales.get(name.split(".")[-2], 1.0))
    if tiny.has_loud_channels:
        add_loud_channels(model.model)
    for name, weight in model.named_parameters():
        weight.data.copy_((weight - gain_offset(tiny.family, name)).to(tiny.dtype))
    return model


def nest_vision_tower(path: Path) -> None:
    """Gives the tower's tensors the longer names that they had in transformers 4."""
    tensors = {
        name.replace("vision_tower.", "vision_tower.vision_model."): tensor.clone()
        for name, tensor in load_file(path).items()
    }
    save_file(tensors, path, metadata={"format": "pt"})


def write_model(tiny: Tiny, model: Any, folder: Path) -> None:
    model.generation_config.eos_token_id = tiny.end_tokens
    model.to(tiny.dtype).save_pretrained(folder, max_shard_size=tiny.shard_size)
    if tiny.style == "transformers 4":
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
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
