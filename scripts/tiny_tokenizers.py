"""Trains and writes a tiny model's tokenizer."""

import json
from pathlib import Path
from typing import Any

from tiny_files import write_json
from tiny_models import BEGIN, END, PLAIN_TEMPLATE, Tiny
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

WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Qwen3.5 takes combining marks for letters.
MARKED_WORD_PATTERN = WORD_PATTERN.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(
    r"[^\s\p{L}", r"[^\s\p{L}\p{M}"
)


def byte_level_tokenizer(tiny: Tiny, corpus: str) -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    pattern = MARKED_WORD_PATTERN if tiny.is_hybrid else WORD_PATTERN
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=tiny.tokens,
        special_tokens=tiny.special_tokens,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([corpus], trainer)
    return tokenizer


def sentencepiece_tokenizer(tiny: Tiny, corpus: str) -> Any:
    trained = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Metaspace()]
    if tiny.pieces == "gemma":
        # llama.cpp relies on Gemma's newlines merging only with each other.
        steps.append(pre_tokenizers.Split(Regex(r"\n+"), "isolated"))
    trained.pre_tokenizer = pre_tokenizers.Sequence(steps)
    reserved = tiny.special_tokens + [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        vocab_size=tiny.tokens, special_tokens=reserved, show_progress=False
    )
    trained.train_from_iterator([corpus], trainer)

    # Built anew, because the trainer has made the byte tokens special.
    model = json.loads(trained.to_str())["model"]
    merges = [(left, right) for left, right in model["merges"]]
    tokenizer = Tokenizer(
        models.BPE(model["vocab"], merges, fuse_unk=True, byte_fallback=True)
    )
    tokenizer.add_special_tokens(tiny.special_tokens)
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


def gemma_tokenizer(tiny: Tiny, corpus: str) -> Any:
    tokenizer = sentencepiece_tokenizer(tiny, corpus)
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
    tokenizer = train(tiny, corpus)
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
