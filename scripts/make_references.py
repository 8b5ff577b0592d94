"""Writes tests/fixtures: tiny checkpoints, and what transformers makes of them.

    pip install torch "transformers>=5.27"
    python scripts/make_references.py [llama qwen3 smollm2-135m-instruct ...]

With no names it writes everything, and downloads the real models. Decoding is
greedy, in float32, with no repetition penalty, and stops after an end token.
"""

import argparse
import itertools
import json
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import routing
import torch
import transformers
from hybrid_models import HYBRID_MODELS
from mixture_models import MIXTURE_MODELS
from tiny_files import read_model, write_model
from tiny_models import TINY_MODELS, Tiny
from tiny_tokenizers import write_tokenizer
from tiny_weights import random_model
from transformers import AutoTokenizer

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
REAL_MODELS = {
    "smollm2-135m-instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m-instruct": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "granite-3.1-1b-a400m-instruct": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
# Rounding may choose any token whose log-probability is this close to the best.
NEAR_TIE = 0.1
BATCH_PROMPTS = 70
LONG_TOKENS = 480
STORY = (
    "The lighthouse stood at the end of a long spit of sand, and the keeper walked "
    "out to it every evening before the tide came in. She carried a can of oil, a "
    "loaf of bread and a notebook in which she wrote down the weather, the ships "
    "that passed and the birds that rested on the rail. In the first winter there "
    "were few ships and many storms. The wind took the tiles from the roof of the "
    "shed, and the sea moved the path so often that she marked it with stones. In "
    "the second winter a fishing boat lost its mast near the rocks, and the crew "
    "steered by the light until morning. They came back in the spring with timber "
    "and nails, mended the shed, and stayed to eat. After that the village began to "
    "send its children out on calm days to learn how the lens was cleaned, how the "
    "wick was trimmed and how the clockwork that turned the lamp was wound. One of "
    "them, a quiet boy who counted the stairs each time he climbed them, asked why "
    "the beam could be seen so far away when the flame was so small. The keeper "
    "took a piece of chalk, drew the rings of the lens on the floor, and showed him "
    "how each ring bent the light until all of it travelled the same way. He thought "
    "about this for a long time, and then he asked whether the same could be done "
    "with sound, so that ships might find the harbour in a fog."
)
CONVERSATION = [
    {"role": "system", "content": " Answer in French. "},
    {"role": "user", "content": 'Is 3 < 4 & "é" a letter?'},
    {"role": "assistant", "content": "<think>Both.</think>\nOui."},
    {"role": "user", "content": "Merci 🙂\nAnd 12 + 30?"},
]


@dataclass(frozen=True)
class Case:
    name: str
    kind: Literal["chat", "raw"]
    prompt: str
    new_tokens: int


@dataclass(frozen=True)
class Step:
    token: int
    logprob: float
    # By how much it leads the runner-up.
    margin: float
    # The log-probabilities of the other tokens in a near tie with it.
    rivals: dict[int, float]
    # Only a mixture of experts has one. See `routing.margin`.
    router_margin: float | None


def longest_prefix(tokenizer: Any, text: str, tokens: int) -> str:
    prefixes = (text[:end].rstrip() for end in range(len(text), 0, -1))
    return next(p for p in prefixes if len(tokenizer(p).input_ids) <= tokens)


def cases_for(tokenizer: Any) -> list[Case]:
    return [
        Case("short", "raw", longest_prefix(tokenizer, "The lighthouse stood", 5), 8),
        Case("chat", "chat", "Explain how a lighthouse works.", 32),
        Case("raw", "raw", "At the café in Zürich, 東京 and 🌊 came up because", 32),
        Case("edge", "raw", longest_prefix(tokenizer, STORY, 245), 24),
    ]


def batch_prompts(tokenizer: Any) -> list[str]:
    """Short prompts from the story's words, each of which starts several in the end."""
    words = STORY.split()
    starts = [words.index(word) for word in dict.fromkeys(words) if len(word) > 3]
    texts = [" ".join(words[start : start + 9]) for start in starts]
    return [
        longest_prefix(tokenizer, text, 5 + (index + turn) % 5)
        for turn in range(5)
        for index, text in enumerate(texts)
    ]


def chat_tokens(tokenizer: Any, messages: list[dict[str, str]]) -> list[int]:
    encoded = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True
    )
    return list(encoded["input_ids"])


def prompt_tokens(tokenizer: Any, case: Case) -> list[int]:
    if case.kind == "chat":
        return chat_tokens(tokenizer, [{"role": "user", "content": case.prompt}])
    return list(tokenizer(case.prompt).input_ids)


def predict(model: Any, tokens: list[int], **options: Any) -> tuple[Step, Any]:
    """The greedy choice after `tokens`, and the model's whole output."""
    with routing.recorded(model) as routes:
        output = model(torch.tensor([tokens]), **options)
    return choose(output.logits[0, -1], routing.margin(routes)), output


def choose(logits: torch.Tensor, router_margin: float | None) -> Step:
    ranked = logits.log_softmax(-1).sort(descending=True)
    token, logprob = int(ranked.indices[0]), float(ranked.values[0])
    tied = int((ranked.values > logprob - NEAR_TIE).sum())
    rivals = {
        int(ranked.indices[rank]): round(float(ranked.values[rank]), 5)
        for rank in range(1, tied)
    }
    return Step(
        token, logprob, logprob - float(ranked.values[1]), rivals, router_margin
    )


def greedy(model: Any, prompt: list[int]) -> Iterator[Step]:
    fed, cache = prompt, None
    while True:
        step, output = predict(model, fed, cache=cache, use_cache=True)
        yield step
        fed, cache = [step.token], output.cache


def is_decisive(model: Any, tokenizer: Any, case: Case, tiny: Tiny) -> bool:
    """Whether the case runs to its full length, with varied tokens and no near tie."""
    seen = set()
    steps = greedy(model, prompt_tokens(tokenizer, case))
    for step in itertools.islice(steps, case.new_tokens):
        if step.token in tiny.end_tokens or step.margin < tiny.least_margin:
            return False
        seen.add(step.token)
    return len(seen) >= 0.5 * case.new_tokens


def text_of(tokenizer: Any, tokens: list[int]) -> str:
    """The decoded text, with the good characters of a run of byte tokens kept.

    transformers replaces a whole run if one of its bytes is out of place.
    """
    text: str = tokenizer.decode(tokens, skip_special_tokens=True)
    if "\ufffd" not in text or "<0x00>" not in tokenizer.get_vocab():
        return text
    special = {at for at, it in tokenizer.added_tokens_decoder.items() if it.special}
    pieces = tokenizer.convert_ids_to_tokens([it for it in tokens if it not in special])
    spelt = "".join(filter(None, pieces)).replace("▁", " ").encode()
    raw = re.sub(rb"<0x(..)>", lambda it: bytes([int(it[1], 16)]), spelt)
    if tokenizer.convert_tokens_to_string(["▁a"]) == "a":
        raw = raw.removeprefix(b" ")
    return raw.decode(errors="replace")


def rope_frequencies(model: Any) -> list[float]:
    """Those of the full-attention layers, where the kinds of layer differ."""
    buffers = dict(model.get_decoder().rotary_emb.named_buffers())
    name = "inv_freq" if "inv_freq" in buffers else "full_attention_inv_freq"
    return list(buffers[name].tolist())


def router_margins(steps: list[Step]) -> dict[str, list[float]]:
    found = [round(it.router_margin, 5) for it in steps if it.router_margin is not None]
    return {"router_margins": found} if found else {}


def run_case(model: Any, tokenizer: Any, case: Case) -> dict[str, Any]:
    ends = model.generation_config.eos_token_id
    prompt = prompt_tokens(tokenizer, case)
    steps = []
    for step in itertools.islice(greedy(model, prompt), case.new_tokens):
        steps.append(step)
        if step.token in (ends if isinstance(ends, list) else [ends]):
            break
    tokens = [step.token for step in steps]
    if case.name == "edge" and not len(prompt) < 256 < len(prompt) + len(tokens) - 8:
        raise SystemExit("the edge case does not cross position 256: change STORY")
    return {
        "name": case.name,
        "kind": case.kind,
        "prompt": case.prompt,
        "prompt_tokens": prompt,
        "tokens": tokens,
        "logprobs": [round(step.logprob, 5) for step in steps],
        "margins": [round(step.margin, 5) for step in steps],
        "rivals": [list(step.rivals.items()) for step in steps],
        "text": text_of(tokenizer, tokens),
    } | router_margins(steps)


def long_cases(model: Any, tokenizer: Any) -> list[dict[str, Any]]:
    """If the model has a recurrent state, a prompt and a reply that each carry it far."""
    if "linear_attention" not in (getattr(model.config, "layer_types", None) or []):
        return []

    def first_whole(name: str, prompt_length: int, count: int) -> dict[str, Any]:
        for start in range(0, len(STORY) // 3, 7):
            prompt = longest_prefix(tokenizer, STORY[start:], prompt_length)
            result = run_case(model, tokenizer, Case(name, "raw", prompt, count))
            tokens = result["tokens"]
            if len(tokens) == count and len(set(tokens[-32:])) >= 16:
                return result
        raise SystemExit(f"every {name} ends early or repeats itself: change the seed")

    return [
        first_whole("long prompt", LONG_TOKENS, 48),
        first_whole("long reply", 20, LONG_TOKENS),
    ]


def undated(tokenizer: Any, case: Case) -> Case:
    """Spells out a chat whose template writes the date, so that it holds on any day."""
    if case.kind == "raw" or "strftime_now" not in str(tokenizer.chat_template):
        return case
    messages = [{"role": "user", "content": case.prompt}]
    text = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    return Case(case.name, "raw", text, case.new_tokens)


def write_reference(source: str, path: Path, more_cases: list[Case]) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(source)
    model = read_model(source)
    cases = [undated(tokenizer, case) for case in cases_for(tokenizer) + more_cases]
    reference = {
        "transformers": transformers.__version__,
        "rope_frequencies": rope_frequencies(model),
        "conversation": CONVERSATION,
        "conversation_tokens": chat_tokens(tokenizer, CONVERSATION),
        "cases": [run_case(model, tokenizer, case) for case in cases]
        + long_cases(model, tokenizer),
    }
    write_json(reference, path)


def write_batch(folder: Path) -> None:
    """Leaves out the prompts for which rounding could change an expert that matters."""
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    model = read_model(folder)
    cases: list[dict[str, Any]] = []
    for prompt in batch_prompts(tokenizer):
        case = Case(f"batch {len(cases)}", "raw", prompt, 8)
        with routing.recorded(model) as routes:
            result = run_case(model, tokenizer, case)
        if routing.is_firm(routes):
            cases.append(result)
        if len(cases) == BATCH_PROMPTS:
            return write_json({"cases": cases}, folder / "batch.json")
    raise SystemExit("STORY has too few words for a batch")


def write_json(reference: dict[str, Any], path: Path) -> None:
    # One line to a key, so that a change of reference reads well as a diff.
    text = json.dumps(reference, ensure_ascii=False, indent=1)
    lines = [line.strip() for line in text.split("\n")]
    joined = "".join(f"\n{line}" if line.startswith('"') else line for line in lines)
    path.write_text(joined + "\n", encoding="utf-8")


def write_tiny(tiny: Tiny) -> None:
    folder = FIXTURES / tiny.name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    write_tokenizer(tiny, STORY, folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    cases = cases_for(tokenizer)
    candidates = (random_model(tiny, seed) for seed in itertools.count(tiny.first_seed))
    model = next(
        model
        for model in candidates
        if all(is_decisive(model, tokenizer, case, tiny) for case in cases)
    )
    write_model(tiny, model, folder)
    write_reference(str(folder), folder / "reference.json", [])
    if tiny.has_batch:
        write_batch(folder)


def main() -> None:
    every = TINY_MODELS + MIXTURE_MODELS + HYBRID_MODELS
    tiny_models = {tiny.name: tiny for tiny in every}
    known = [*tiny_models, *REAL_MODELS]
    parser = argparse.ArgumentParser(description="Writes tests/fixtures.")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}")
    names = parser.parse_args().names or known
    if unknown := set(names) - set(known):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")

    torch.set_grad_enabled(False)
    # One thread sums in one order, whatever the machine's core count.
    torch.set_num_threads(1)
    for name in names:
        if name in tiny_models:
            write_tiny(tiny_models[name])
        else:
            sky = Case("sky", "chat", "Why is the sky blue?", 64)
            more_cases = [sky] if name == "smollm2-135m-instruct" else []
            write_reference(REAL_MODELS[name], FIXTURES / f"{name}.json", more_cases)
        print(f"wrote {name}", flush=True)


if __name__ == "__main__":
    main()
