"""Times `accelerate` against plain `generate`, and `Engine.step` against `torch.cuda.graph`.

The models have random weights in bf16. Run it on an idle GPU.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import hipgraph

SHAPES: dict[str, dict[str, Any]] = {
    "135M": {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "vocab_size": 49152,
    },
    "1B": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
}
PROMPT, TOKENS, ROUNDS = 32, 200, 5


def llama(shape: str) -> Any:
    config = transformers.LlamaConfig(**SHAPES[shape], tie_word_embeddings=True, eos_token_id=None)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def time_generate(model: Any) -> str:
    ids = torch.randint(1, 1000, (1, PROMPT), device="cuda")

    def generate() -> None:
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=TOKENS)

    # The first call warms PyTorch up, for each length of the cache.
    before = statistics.median([seconds(generate) for _ in range(4)][1:])
    set_up = seconds(lambda: hipgraph.accelerate(model))
    first = seconds(generate)
    after = statistics.median(seconds(generate) for _ in range(ROUNDS))
    hipgraph.restore(model)
    return (
        f"{TOKENS / before:.1f} tokens/s, then {TOKENS / after:.1f} ({before / after:.2f} times); "
        f"`accelerate` takes {set_up:.2f} s, and the first call {first - after:.2f} s more"
    )


def time_step(model: Any, is_compiled: bool) -> str:
    """Each way feeds its token back. It is timed running ahead, and reading each token."""
    cache = transformers.StaticCache(model.config, max_cache_len=256)
    prompt = torch.randint(1, 1000, (1, PROMPT), device="cuda")

    def decode(token: torch.Tensor) -> Any:
        return model(input_ids=token, past_key_values=cache).logits

    step = torch.compile(decode) if is_compiled else decode
    model(prompt, past_key_values=cache)
    graph, engine, static_token = torch.cuda.CUDAGraph(), hipgraph.Engine(), prompt[:, :1].clone()
    for _ in range(2):
        step(static_token)
    with torch.cuda.graph(graph):
        static_logits = step(static_token)

    def by_pytorch(token: torch.Tensor) -> Any:
        static_token.copy_(token)
        graph.replay()
        return static_logits

    def run(way: Callable[[torch.Tensor], Any], reads: bool) -> tuple[float, list[int]]:
        cache.reset()
        tokens = [model(prompt, past_key_values=cache).logits[:, -1:].argmax(-1)]

        def loop() -> None:
            for _ in range(TOKENS):
                tokens.append(way(tokens[-1]).argmax(-1))
                if reads:
                    tokens[-1].item()

        return TOKENS / seconds(loop), torch.cat(tokens).flatten().tolist()

    ways, texts = (by_pytorch, lambda token: engine.step(0, step, token)), []
    for name, reads in (("running ahead", False), ("reading each token", True)):
        rounds = [[run(way, reads) for way in ways] for _ in range(ROUNDS + 1)][1:]
        if any(theirs[1] != ours[1] for theirs, ours in rounds):
            raise RuntimeError("the two ways gave different tokens")
        theirs, ours = (statistics.median(it[at][0] for it in rounds) for at in (0, 1))
        texts.append(f"{name}, {theirs:.1f} and {ours:.1f} ({ours / theirs - 1:+.1%})")
    return "tokens/s by `torch.cuda.graph` and by `Engine.step`: " + "; ".join(texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=["generate", "step", "compiled"])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=[*SHAPES])
    options = parser.parse_args()
    print(
        torch.cuda.get_device_name(),
        "PyTorch",
        torch.__version__,
        "transformers",
        transformers.__version__,
    )
    torch.set_grad_enabled(False)
    for shape in options.shapes:
        model = llama(shape)
        for case in options.cases:
            result = (
                time_generate(model) if case == "generate" else time_step(model, case == "compiled")
            )
            print(f"{shape} {case}: {result}", flush=True)


if __name__ == "__main__":
    main()
