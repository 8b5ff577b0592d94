"""Makes SmolLM2-135M-Instruct in Q4_K_M, for the test of a real GGUF file.

    python scripts/smollm2_gguf.py --source LLAMA_CPP smollm2.gguf
    HIPGRAPH_TEST_GGUF=smollm2.gguf cargo test --release --test decoder -- \\
        --ignored --nocapture gguf_smollm2

It needs what make_gguf.py needs. It also writes the reference for that very file, since
another build of llama-quantize may round a few weights the other way.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
from gguf_weights import unpacked_model
from huggingface_hub import snapshot_download
from make_gguf import FOLDER, convert, run
from make_references import REAL_MODELS, Case, cases_for, run_case, write_json
from transformers import AutoTokenizer

# A reference lists this many tokens at each position, and one of them must be chosen.
LIKELIEST = 4
MORE_CASES = [
    Case("sky", "chat", "Why is the sky blue?", 64),
    Case("code", "chat", "Write a Python function that reverses a list.", 64),
]


def reference_for(model: Any, tokenizer: Any, case: Case) -> dict[str, Any]:
    greedy = run_case(model, tokenizer, case)
    prompt, tokens = greedy["prompt_tokens"], greedy["tokens"]
    logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    top = logits.log_softmax(-1).topk(LIKELIEST)
    likeliest = [
        [(token, round(logprob, 5)) for token, logprob in zip(ids, values, strict=True)]
        for ids, values in zip(top.indices.tolist(), top.values.tolist(), strict=True)
    ]
    kept = ("name", "kind", "prompt", "prompt_tokens", "tokens")
    return {key: greedy[key] for key in kept} | {"likeliest": likeliest}


def main() -> None:
    parser = argparse.ArgumentParser(description="Makes SmolLM2-135M in Q4_K_M.")
    parser.add_argument("--source", type=Path, required=True, help="llama.cpp's source")
    parser.add_argument("file", type=Path, help="the GGUF file to write")
    arguments = parser.parse_args()

    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    wanted = ["config.json", "generation_config.json", "tokenizer*", "*.safetensors"]
    model_id = REAL_MODELS["smollm2-135m-instruct"]
    original = Path(snapshot_download(model_id, allow_patterns=wanted))
    with tempfile.TemporaryDirectory() as scratch:
        whole = Path(scratch) / "bf16.gguf"
        convert(arguments.source.resolve(), original, "", "bf16", whole)
        run("llama-quantize", whole, arguments.file, "Q4_K_M")

    model = unpacked_model(original, arguments.file)
    tokenizer: Any = AutoTokenizer.from_pretrained(original)
    cases = cases_for(tokenizer) + MORE_CASES
    references = [reference_for(model, tokenizer, case) for case in cases]
    write_json({"cases": references}, FOLDER / "smollm2-135m-instruct.json")


if __name__ == "__main__":
    main()
