"""The tiny models that become GGUF files: their sizes, tokenizers and types."""

import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sentencepiece
import torch
from make_references import STORY
from tiny_files import write_json, write_model
from tiny_models import (
    ALTERNATING_TEMPLATE,
    BEGIN,
    END,
    GEMMA,
    GEMMA_SCALES,
    GRANITE,
    GRANITE_SCALES,
    HEADER_TEMPLATE,
    LLAMA3_ROPE,
    PLAIN_TEMPLATE,
    SMOLLM3,
    SPECIAL_TOKENS,
    THINKING_TEMPLATE,
    Tiny,
    sizes,
)
from tiny_tokenizers import MARKED_WORD_PATTERN, WORD_PATTERN, write_tokenizer
from tiny_weights import random_model
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers, trainers

# The ways to split text differ on these.
TEXTS = [
    "",
    "Hello",
    " the keeper",
    "  two spaces,   three and a tab\t\n\n end  ",
    "In 1234567 years, 12 or 3.50 were 1234.",
    "SHE'S here, she's theRe and I'LL/we'll\r\ngo!\n/so",
    "café, cafe\u0301, 東京 and 🌊",
    f"{BEGIN}the light{END} the sea<think>the end</think>",
]
TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Tekken's, but a word keeps its contraction and digits go in threes.
GPT_4O_PATTERN = (
    TEKKEN_PATTERN.replace(r"\p{M}]+|", r"\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|")
    .replace(r"\p{M}]*|", r"\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|")
    .replace(r"|\p{N}|", r"|\p{N}{1,3}|")
)
LLAMA3_PATTERN = WORD_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
PATTERNS = {
    "llama-bpe": LLAMA3_PATTERN,
    "smaug-bpe": LLAMA3_PATTERN,
    "qwen2": WORD_PATTERN,
    "deepseek-r1-qwen": WORD_PATTERN,
    "qwen35": MARKED_WORD_PATTERN,
    "tekken": TEKKEN_PATTERN,
    "gpt-4o": GPT_4O_PATTERN,
}
# Gemma's vocabulary has pieces like these, which are matched whole. They follow the three
# special tokens. The first ends a reply, though the file names another end token.
GEMMA_PIECES = ["<end_of_turn>", "\n", "\n\n", "\t", "▁▁", "▁▁▁"]


@dataclass(frozen=True)
class TinyGguf:
    tiny: Tiny
    # llama.cpp's name for how byte-level BPE splits text. SentencePiece has none.
    splitting: str
    # What llama-quantize is asked for, and the tensors that are to differ from it.
    mix: str
    types: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    tensors_in_a_part: int = 0
    # Whether SentencePiece itself makes the vocabulary, which gives each token a score.
    has_scores: bool = False
    # Texts for the tokenizer to learn from and to be tested on.
    more_texts: tuple[str, ...] = ()
    # The converter's flags, and code to run before it.
    converter_flags: tuple[str, ...] = ()
    converter_patch: str = ""


def tiny(
    name: str, family: str, config: dict[str, Any], template: str, **more: Any
) -> Tiny:
    more = {"end_tokens": [0, 2]} | more
    dtype = more.pop("dtype", torch.float16)
    return Tiny(name, family, dtype, config, template, "file", **more)


LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 1000.0, "factor": 4.0}
# Of the 16 frequencies, three are kept, eight are blended and five are divided. The
# betas are the defaults, because llama.cpp reads no others for Qwen.
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
}
GGUF_MODELS = [
    # No width is a multiple of 64. Queries and keys have biases, which are reordered too.
    TinyGguf(
        tiny(
            "llama",
            "llama",
            sizes(400, 96, 160, 6, 2)
            | {"attention_bias": True, "rope_parameters": LINEAR_ROPE},
            PLAIN_TEMPLATE,
            pieces="sentencepiece",
            end_tokens=[2],
        ),
        "",
        "Q4_0",
        ("attn_k=q5_1", "attn_v=q8_0", "blk.0.ffn_up=q5_0", "ffn_down=q4_1"),
        has_scores=True,
    ),
    TinyGguf(
        tiny(
            "llama3",
            "llama",
            sizes(403, 256, 256, 4, 1) | {"rope_parameters": LLAMA3_ROPE},
            HEADER_TEMPLATE,
            adds_begin_token=True,
        ),
        "llama-bpe",
        "Q4_K_M",
        tensors_in_a_part=8,
    ),
    TinyGguf(
        tiny(
            "mistral",
            "mistral",
            sizes(400, 64, 96, 4, 4),
            ALTERNATING_TEMPLATE,
            adds_begin_token=True,
        ),
        "tekken",
        "F16",
    ),
    # K-quants need widths of 256, so only `ffn_down` gets them, as in SmolLM2.
    TinyGguf(
        tiny(
            "qwen2",
            "qwen2",
            sizes(408, 96, 512, 3, 1) | {"rope_theta": 1e6},
            PLAIN_TEMPLATE,
        ),
        "qwen2",
        "Q4_K_M",
    ),
    TinyGguf(
        tiny(
            "qwen3",
            "qwen3",
            sizes(408, 256, 96, 2, 1) | {"head_dim": 128, "tie_word_embeddings": True},
            THINKING_TEMPLATE,
        ),
        "deepseek-r1-qwen",
        "Q5_K_S",
        ("attn_k=q4_k", "attn_v=q6_k", "blk.1.ffn_gate=q8_0"),
        ("--token-embedding-type", "q4_k"),
    ),
    # Matrices of the three plain types lie among quantised ones.
    TinyGguf(
        tiny(
            "mixed",
            "llama",
            sizes(400, 64, 128, 4, 2) | {"tie_word_embeddings": True},
            PLAIN_TEMPLATE,
        ),
        "smollm",
        "Q8_0",
        (
            "blk.0.attn_k=bf16",
            "blk.0.ffn_gate=f16",
            "blk.0.ffn_down=f32",
            "blk.1.attn_q=f32",
            "blk.1.attn_output=bf16",
            "blk.1.ffn_down=f16",
        ),
    ),
    # Its vocabulary comes from tokenizer.json, so all tokens have the same score.
    TinyGguf(
        tiny(
            "mistral-pieces",
            "mistral",
            sizes(400, 32, 64, 2, 1),
            ALTERNATING_TEMPLATE,
            pieces="sentencepiece",
            adds_begin_token=True,
        ),
        "",
        "Q5_1",
    ),
    # It has no window, because the converter drops Qwen's.
    TinyGguf(
        tiny(
            "yarn",
            "qwen3",
            sizes(408, 64, 96, 4, 2)
            | {"head_dim": 32, "max_position_embeddings": 2048}
            | {"rope_parameters": YARN_ROPE},
            PLAIN_TEMPLATE,
        ),
        "qwen2",
        "Q8_0",
    ),
    TinyGguf(
        tiny("smollm3", "smollm3", sizes(400, 64, 96, 4, 2) | SMOLLM3, PLAIN_TEMPLATE),
        "smaug-bpe",
        "Q8_0",
    ),
    TinyGguf(
        tiny(
            "granite",
            "granite",
            sizes(403, 64, 96, 4, 2) | GRANITE,
            PLAIN_TEMPLATE,
            scales=GRANITE_SCALES,
        ),
        "refact",
        "Q8_0",
    ),
    # The converter drops the layers' pattern and the scores' scale, so both are the
    # defaults: only the sixth layer has full attention.
    TinyGguf(
        tiny(
            "gemma3",
            "gemma3_text",
            sizes(408, 64, 128, 2, 1) | GEMMA | {"num_hidden_layers": 6},
            ALTERNATING_TEMPLATE,
            pieces="gemma",
            end_tokens=[2, 3],
            # Its activations are float16, so it needs no softening.
            scales=GEMMA_SCALES | {"embed_tokens": 1.0, "q_norm": 1.0},
            has_loud_channels=True,
            dtype=torch.bfloat16,
        ),
        "",
        "Q4_0",
        has_scores=True,
    ),
]


def split_as(tiny: Tiny, splitting: str, corpus: str, folder: Path) -> None:
    """Gives the tokenizer in `folder` a family's own splitting, and merges that test it."""
    path = str(folder / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    # Trained without splitting, its merges cross every edge that a family might draw.
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = as_bytes
    trainer = trainers.BpeTrainer(
        vocab_size=tokenizer.get_vocab_size() - 2,
        special_tokens=tiny.special_tokens,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=4,
        show_progress=False,
    )
    tokenizer.train_from_iterator([corpus], trainer)
    tokenizer.add_tokens(["<think>", "</think>"])
    if splitting in ("smollm", "refact"):
        digits = pre_tokenizers.Digits(individual_digits=True)
        steps = [digits, pre_tokenizers.ByteLevel(add_prefix_space=False)]
    else:
        steps = [pre_tokenizers.Split(Regex(PATTERNS[splitting]), "isolated"), as_bytes]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.normalizer = normalizers.NFC() if "qwen" in splitting else None
    tokenizer.model.ignore_merges = splitting in ("llama-bpe", "tekken")
    tokenizer.save(path)


def train_sentencepiece(tiny: Tiny, corpus: str, folder: Path) -> None:
    """Replaces the tokenizer in `folder` with one trained as Llama 2's or Gemma's was."""
    is_gemma = tiny.pieces == "gemma"
    options = {"add_dummy_prefix": False, "user_defined_symbols": GEMMA_PIECES}
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=tiny.tokens,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        bos_piece=BEGIN,
        eos_piece=END,
        minloglevel=2,
        **(options if is_gemma else {}),
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    add_settings(folder, tokenizer_class="LlamaTokenizer", add_bos_token=True)
    if is_gemma:
        added = {
            index: {"content": piece, "special": index == 3, "normalized": False}
            for index, piece in enumerate(GEMMA_PIECES, start=3)
        }
        add_settings(
            folder,
            tokenizer_class="GemmaTokenizer",
            added_tokens_decoder=added,
            pad_token=None,
            mask_token=None,
        )


def add_settings(folder: Path, **settings: object) -> None:
    path = folder / "tokenizer_config.json"
    write_json(path, json.loads(path.read_text(encoding="utf-8")) | settings)


def write_original(spec: TinyGguf, folder: Path) -> None:
    """Writes the model in the Hugging Face format."""
    folder.mkdir()
    corpus = "\n".join([STORY, *TEXTS[3:6] * 8, *spec.more_texts * 16])
    write_tokenizer(spec.tiny, corpus, folder)
    if spec.splitting:
        split_as(spec.tiny, spec.splitting, corpus, folder)
    elif spec.has_scores:
        train_sentencepiece(spec.tiny, corpus, folder)
    else:
        # Here the converter takes a token for special only if the settings name it.
        add_settings(folder, unk_token=SPECIAL_TOKENS[0])
        add_settings(folder, extra_special_tokens=spec.tiny.more_special_tokens)
    write_model(spec.tiny, random_model(spec.tiny, spec.tiny.first_seed), folder)
