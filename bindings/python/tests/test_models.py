"""Unmodified transformers models inside a step of the user's own."""

from contextlib import nullcontext

import pytest
import torch
import transformers
from models import prompts, tiny
from torch.testing import assert_close


def decode(model, cache, prompt, run):
    def step(token):
        return model(input_ids=token, past_key_values=cache).logits

    logits = [step(prompt)[:, -1:]]
    for _ in range(20):
        logits.append(run(step, logits[-1].argmax(-1)))
    return torch.cat(logits, 1)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("architecture", "is_static", "words"),
    [
        ("llama", True, None),
        ("gpt2", True, None),
        ("llama", False, "full size"),
        ("gemma3_text", True, "cumulative_length_int"),
    ],
)
def test_a_model_gives_eagers_logits(engine, device, one_warning, architecture, is_static, words):
    model = tiny(architecture, device)
    prompt = prompts(model, [5])["input_ids"]

    def new_cache():
        if is_static:
            return transformers.StaticCache(model.config, max_cache_len=32)
        return transformers.DynamicCache(config=model.config)

    expected = decode(model, new_cache(), prompt, lambda step, token: step(token))
    with one_warning(words, marked=False) if words else nullcontext():
        logits = decode(model, new_cache(), prompt, lambda *call: engine.step(0, *call))
    assert_close(logits, expected)
    assert engine.stats().replays == (0 if words else 19)
