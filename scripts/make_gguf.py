"""Writes tests/fixtures/gguf: files made by llama.cpp's own tools, and their references.

    pip install torch "transformers>=5.27" gguf sentencepiece protobuf
    python scripts/make_gguf.py --source LLAMA_CPP [llama3 blocks ...]

LLAMA_CPP is a copy of llama.cpp's source, for its converter. llama-quantize and
llama-gguf-split must be on the PATH. With no names it writes everything.

A reference is transformers' float32 arithmetic on the values that the `gguf` package
unpacks from the file, with the configuration and tokenizer of the original model.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import routing
import torch
from gguf_models import GGUF_MODELS, TEXTS, TinyGguf, write_original
from gguf_weights import unpacked_model
from hybrid_gguf_models import HYBRID_GGUF_MODELS
from low_bit_models import LOW_BIT_MODELS, importance_flags
from make_references import (
    CONVERSATION,
    FIXTURES,
    STORY,
    Case,
    cases_for,
    chat_tokens,
    long_cases,
    rope_frequencies,
    run_case,
    write_json,
)
from mixture_gguf_models import MIXTURE_GGUF_MODELS
from transformers import AutoTokenizer

FOLDER = FIXTURES / "gguf"
BATCH_ROWS, BATCH_TOKENS = 64, 3
BLOCK_TYPES = "F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4_K Q5_K Q6_K MXFP4"
BLOCK_TYPES += " IQ4_NL IQ4_XS Q3_K Q2_K IQ3_S IQ3_XXS"
# The mixes that the converter writes itself, and what it is asked for. It keeps MXFP4.
CONVERTED = {"F16": "f16", "BF16": "bf16", "MXFP4": "q8_0"}
# The converter knows a way to split text by the ids that a published vocabulary gives,
# so it has to be told which one a tiny vocabulary has.
CONVERT = """
import runpy, sys
source, splitting = sys.argv.pop(1), sys.argv.pop(1)
sys.path[:0] = [source, source + "/gguf-py"]
from conversion.base import TextModel
if splitting:
    TextModel.get_vocab_base_pre = lambda self, tokenizer: splitting
{patch}
runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode != 0:
        raise SystemExit(
            f"{command[0]} failed:\n{done.stderr.decode(errors='replace')}"
        )


def convert(
    source: Path,
    original: Path,
    splitting: str,
    kind: str,
    to: Path,
    more_flags: tuple[str, ...] = (),
    patch: str = "",
) -> None:
    flags = ["--outtype", kind, "--outfile", str(to), *more_flags]
    run(
        sys.executable,
        "-c",
        CONVERT.format(patch=patch),
        source,
        splitting,
        original,
        *flags,
    )


def batch_of(model: Any, tokenizer: Any) -> list[dict[str, Any]]:
    """Distinct prompts of a few tokens, none of which meets an end token or a tied router."""
    batch: dict[tuple[int, ...], dict[str, Any]] = {}
    words = STORY.split()
    for index, word in enumerate(words):
        case = Case(f"batch {index}", "raw", word[: 2 + index % 3], BATCH_TOKENS)
        with routing.recorded(model) as routes:
            result = run_case(model, tokenizer, case)
        ends = set(result["tokens"]) & set(model.generation_config.eos_token_id)
        if not ends and routing.is_firm(routes):
            batch[tuple(result["prompt_tokens"])] = result
        if len(batch) == BATCH_ROWS:
            return list(batch.values())
    raise SystemExit("STORY has too few words for a batch")


def write_references(spec: TinyGguf, original: Path, file: Path, folder: Path) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(original)
    model = unpacked_model(original, file)
    special = [f"the{it} sea" for it in spec.tiny.more_special_tokens]
    every = [*TEXTS, *special, *spec.more_texts]
    texts = [(text, tokenizer(text).input_ids) for text in every]
    reference = {
        "rope_frequencies": rope_frequencies(model),
        "end_tokens": model.generation_config.eos_token_id,
        "conversation": CONVERSATION,
        "conversation_tokens": chat_tokens(tokenizer, CONVERSATION),
        "texts": [
            {
                "text": text,
                "tokens": tokens,
                "decoded": tokenizer.decode(tokens, skip_special_tokens=True),
            }
            for text, tokens in texts
        ],
        "cases": [run_case(model, tokenizer, case) for case in cases_for(tokenizer)]
        + long_cases(model, tokenizer),
    }
    write_json(reference, folder / "reference.json")
    write_json({"cases": batch_of(model, tokenizer)}, folder / "batch.json")


def write_model(spec: TinyGguf, source: Path, scratch: Path) -> None:
    original, folder = scratch / spec.tiny.name, FOLDER / spec.tiny.name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    write_original(spec, original)
    file = scratch / f"{spec.tiny.name}-{spec.mix}.gguf"
    options = spec.converter_flags, spec.converter_patch
    if spec.mix in CONVERTED:
        convert(source, original, spec.splitting, CONVERTED[spec.mix], file, *options)
    else:
        convert(source, original, spec.splitting, "f32", scratch / "f32.gguf", *options)
        flags = [word for rule in spec.types for word in ("--tensor-type", rule)]
        flags += importance_flags(spec, scratch / "f32.gguf")
        run("llama-quantize", *flags, *spec.flags, scratch / "f32.gguf", file, spec.mix)
    if spec.tensors_in_a_part:
        count = str(spec.tensors_in_a_part)
        run("llama-gguf-split", "--split-max-tensors", count, file, folder / file.stem)
    else:
        shutil.copy(file, folder)
    write_references(spec, original, file, folder)
    tensors = gguf.GGUFReader(file).tensors
    print(*(f"{it.name}={it.tensor_type.name}" for it in tensors if len(it.shape) > 1))


def write_blocks() -> None:
    """Random bytes as each type, and beside them the values that they unpack to."""
    random = np.random.default_rng(0)
    writer = gguf.GGUFWriter(FOLDER / "blocks.gguf", "none")
    for name in BLOCK_TYPES.split():
        kind = gguf.GGMLQuantizationType[name]
        length, size = gguf.GGML_QUANT_SIZES[kind]
        blocks: list[Any] = []
        # So many meet every point of a grid.
        while len(blocks) * length < (16384 if name.startswith("IQ3") else 1024):
            block = random.integers(0, 256, size, dtype=np.uint8)
            if name == "MXFP4":
                # Its first byte is an exponent, which models keep in about this range.
                block[0] = random.integers(110, 136)
            with np.errstate(invalid="ignore"):
                if np.isfinite(gguf.dequantize(block, kind)).all():
                    blocks.append(block)
        rows = np.concatenate(blocks).reshape(2, -1)
        writer.add_tensor(name, rows, raw_dtype=kind)
        writer.add_tensor(f"{name}.unpacked", gguf.dequantize(rows, kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    every = GGUF_MODELS + MIXTURE_GGUF_MODELS + HYBRID_GGUF_MODELS + LOW_BIT_MODELS
    models = {spec.tiny.name: spec for spec in every}
    known = [*models, "blocks"]
    parser = argparse.ArgumentParser(description="Writes tests/fixtures/gguf.")
    parser.add_argument("--source", type=Path, required=True, help="llama.cpp's source")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"unknown names: {', '.join(sorted(unknown))}")

    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    FOLDER.mkdir(exist_ok=True)
    for name in arguments.names or known:
        if name == "blocks":
            write_blocks()
        else:
            with tempfile.TemporaryDirectory() as scratch:
                write_model(models[name], arguments.source.resolve(), Path(scratch))
        print(f"wrote {name}", flush=True)


if __name__ == "__main__":
    main()
