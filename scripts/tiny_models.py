"""The tiny checkpoints that the tests use: their sizes, tokenizers and weights."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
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
    # Byte-level BPE as in Llama 3, or SentencePiece with byte fallback as in Llama 2.
    pieces: Literal["bytes", "sentencepiece"] = "bytes"
    adds_begin_token: bool = False
    style: Literal["transformers 4", "transformers 5"] = "transformers 5"
    shard_size: str = "1GB"
    end_tokens: list[int] = field(default_factory=lambda: [2])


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


def write_tokenizer(tiny: Tiny, corpus: str, folder: Path) -> None:
    train = byte_level_tokenizer if tiny.pieces == "bytes" else sentencepiece_tokenizer
    # Qwen pads its embedding table past the tokenizer's last token.
    padding = 8 if tiny.family.startswith("qwen") else 0
    tokenizer = train(corpus, tiny.config["vocab_size"] - padding)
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


def random_model(tiny: Tiny, seed: int) -> Any:
    """A float32 model whose weights `tiny.dtype` holds exactly.

    The usual small initial weights give flat attention and flat logits, which hide
    mistakes. These give attention scores that spread by about 2, and logits by 3.
    """
    config = AutoConfig.for_model(tiny.family, **tiny.config)
    factory: Any = AutoModelForCausalLM
    model = factory.from_config(config, dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if "q_norm" in name or "k_norm" in name:
            value = 1.4 + 0.25 * noise
        elif name == "model.norm.weight":
            # With one sign, a tied head would mostly repeat the token it was fed.
            value = noise.sign() * (0.7 + 0.4 * noise.abs())
        elif "norm" in name:
            value = 1.0 + 0.25 * noise
        elif name.endswith("bias"):
            value = 0.3 * noise
        else:
            gain = GAINS.get(name.split(".")[-2], 1.2)
            value = noise * gain / math.sqrt(weight.shape[1])
        weight.data.copy_(value.to(tiny.dtype))
    return model


def write_model(tiny: Tiny, model: Any, folder: Path) -> None:
    model.generation_config.eos_token_id = tiny.end_tokens
    model.to(tiny.dtype).save_pretrained(folder, max_shard_size=tiny.shard_size)
    if tiny.style == "transformers 4":
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        config["rope_scaling"] = config.pop("rope_parameters")
        config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
        config["torch_dtype"] = config.pop("dtype")
        del config["head_dim"], config["transformers_version"]
        write_json(folder / "config.json", config)
