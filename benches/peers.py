"""Times hipgraph beside PyTorch and llama.cpp on one card, and prints tables.

Every engine works in bf16, on random weights of a named shape. It decodes at each batch
size and reads a prompt of each length:

    python benches/peers.py --hipgraph target/release/hipgraph --compile
    python benches/peers.py --shapes smollm2-135m --batches 1 --prompts 512 \
        --llama-bench ./llama-bench --gguf smollm2-135m=smollm2-bf16.gguf

The mixture of experts runs only if it is named. Its peer is transformers, and it needs
a card of 80 GB:

    python benches/peers.py --shapes qwen3-30b-a3b --batches 1 64 --prompts 4096

Each shape's PyTorch model has a process of its own. These prepare side by side, and
nothing is timed until all are ready.
"""

from __future__ import annotations

import argparse
import itertools
import json
import multiprocessing
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

import torch
from torch_llama import SHAPES, Decoder, Layer, Weights

PROMPT_TOKENS = 32
NEW_TOKENS = 128
TIMED_RUNS = 5
CHECKED_TOKENS = 4
MIXTURE = "qwen3-30b-a3b"
# A mixture's steps in transformers are slow, and with a static cache all cost the same.
MIXTURE_STEPS = 16

Step = Callable[[], object]
# By engine.
Rates = dict[str, float]


class PeerError(Exception):
    """A failure whose message says all that is needed."""


class State(Protocol):
    """What a peer's steps advance."""

    tokens: torch.Tensor
    positions: torch.Tensor
    decodes: bool

    def rewind(self) -> None: ...


@dataclass(frozen=True)
class Case:
    """Decoding a batch, or reading one prompt."""

    batch: int = 1
    prompt: int | None = None

    @property
    def size(self) -> tuple[int, int]:
        return self.batch, self.prompt or 1

    @property
    def start(self) -> int:
        return 0 if self.prompt else PROMPT_TOKENS

    def __str__(self) -> str:
        return f"Prompt of {self.prompt:,}" if self.prompt else f"Batch {self.batch}"


def first_tokens(decoder: State, step: Step) -> list[int]:
    decoder.rewind()
    tokens = []
    for _ in range(CHECKED_TOKENS):
        step()
        tokens.append(int(decoder.tokens[0, -1]))
    if decoder.decodes and int(decoder.positions) != PROMPT_TOKENS + CHECKED_TOKENS:
        raise PeerError("a PyTorch step did not advance the position")
    return tokens


def as_graph(decoder: State, step: Step) -> Step:
    """Warms `step` up, captures it, and checks the replay against it."""
    side = torch.cuda.Stream()  # type: ignore[no-untyped-call, unused-ignore]
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        expected = first_tokens(decoder, step)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    replay: Step = graph.replay
    if first_tokens(decoder, replay) != expected:
        print("warning: a PyTorch graph chose other tokens", file=sys.stderr)
    return replay


def tokens_per_second(decoder: State, step: Step, tokens: int = NEW_TOKENS) -> float:
    steps, seconds = tokens if decoder.decodes else 1, []
    for _ in range(TIMED_RUNS):
        decoder.rewind()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return float(steps * decoder.tokens.numel() / statistics.median(seconds))


def prepare(weights: Weights, case: Case, with_compile: bool) -> Callable[[], Rates]:
    """Captures a case. Returns the function that times it."""
    with torch.device("cuda"):
        decoder = Decoder(weights, case.size, case.start)
    steps = {"PyTorch, graph": as_graph(decoder, decoder)}
    if case == Case(batch=1):
        steps["PyTorch, eager"] = decoder
        if with_compile:
            tuning = {"coordinate_descent_tuning": True}
            compiled = torch.compile(decoder, fullgraph=True, options=tuning)
            steps["torch.compile, graph"] = as_graph(decoder, compiled)
    elif with_compile:
        # One compiled layer serves for all, which saves minutes for each case.
        decoder.run_layer = torch.compile(Layer.forward, fullgraph=True, dynamic=False)
        steps["torch.compile, graph"] = as_graph(decoder, decoder)
    return lambda: {name: tokens_per_second(decoder, s) for name, s in steps.items()}


def prepare_mixture(cases: list[Case]) -> list[Callable[[], Rates]]:
    """Captures each case in transformers. Returns the functions that time them."""
    # Only this shape needs transformers.
    import transformers_moe

    def fastest(decoder: State, steps: dict[str, list[Step]]) -> Rates:
        rate = partial(tokens_per_second, decoder, tokens=MIXTURE_STEPS)
        return {name: max(map(rate, ways)) for name, ways in steps.items()}

    with torch.device("cuda"):
        model, room = transformers_moe.random_model(), PROMPT_TOKENS + NEW_TOKENS
        decoders = [
            transformers_moe.Decoder(model, c.size, c.start, room) for c in cases
        ]
    timers: list[Callable[[], Rates]] = []
    for case, decoder in zip(cases, decoders, strict=True):
        ways: list[Step] = [partial(decoder.step, "grouped_mm")]
        if case == Case(batch=1):
            # This one copies each token's experts, so it only competes for one token.
            ways.append(partial(decoder.step, "batched_mm"))
        steps = {}
        # A prompt keeps the card busy without a graph.
        if decoder.decodes:
            steps["transformers, graph"] = [as_graph(decoder, way) for way in ways]
        if case.batch == 1:
            steps["transformers, eager"] = ways[-1:]
        timers.append(partial(fastest, decoder, steps))
    return timers


def torch_worker(
    shape: str, cases: list[Case], with_compile: bool, parent: Connection
) -> None:
    """Prepares, sends the card's name, waits for its turn, and sends its rates."""
    torch.set_grad_enabled(False)
    if shape == MIXTURE:
        timers = prepare_mixture(cases)
    else:
        with torch.device("cuda"):
            weights = Weights(SHAPES[shape])
        timers = [prepare(weights, case, with_compile) for case in cases]
    parent.send(torch.cuda.get_device_name())
    parent.recv()
    parent.send([timer() for timer in timers])


def time_torch(
    shapes: list[str], cases: list[Case], with_compile: bool
) -> tuple[str, dict[str, list[Rates]]]:
    """Returns the card's name, and for each shape the rates of each case."""
    context = multiprocessing.get_context("spawn")
    workers = {}
    for name in shapes:
        ours, theirs = context.Pipe()
        arguments = (name, cases, with_compile, theirs)
        process = context.Process(target=torch_worker, args=arguments)
        process.start()
        theirs.close()
        workers[name] = (process, ours)
    try:
        cards = [pipe.recv() for _, pipe in workers.values()]
        rates = {}
        for name, (process, pipe) in workers.items():
            pipe.send("go")
            rates[name] = pipe.recv()
            process.join()
    except EOFError:
        raise PeerError("a PyTorch process failed; its error is above") from None
    finally:
        for process, _ in workers.values():
            process.terminate()
    return cards[0], rates


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode != 0:
        raise PeerError(f"`{' '.join(words)}` exited with {done.returncode}")
    return done.stdout


def time_hipgraph(program: str, shape: str, case: Case) -> tuple[str, Rates]:
    """Returns the card's name, and the rates."""

    def bench(*flags: object) -> dict[str, Any]:
        command = (program, "bench", "--shape", shape, "--batch", case.batch, "--json")
        lines = output_of(*command, "--speculate", "off", *flags).splitlines()
        rows = map(json.loads, lines)
        return {row["mode"]: row for row in rows}

    if case.prompt:
        sizes, key = (
            ("--context", case.prompt, "--tokens", 2),
            "prompt_tokens_per_second",
        )
        rows = {
            "graph": bench(*sizes)["graph"],
            "no BLAS": bench(*sizes, "--no-blas")["graph"],
        }
    else:
        rows = bench("--context", PROMPT_TOKENS, "--tokens", NEW_TOKENS)
        key = "tokens_per_second"
    rates = {f"hipgraph, {name}": row[key] for name, row in rows.items()}
    return rows["graph"]["device"], rates


def time_llama(program: str, gguf: Path, case: Case) -> Rates:
    """llama-bench has no batches of sequences."""
    if case.batch > 1:
        return {}
    decoding = ("-p", 0, "-d", PROMPT_TOKENS, "-n", NEW_TOKENS)
    sizes = ("-p", case.prompt, "-n", 0, "-ub", 2048) if case.prompt else decoding
    flags = ("-r", TIMED_RUNS, "-ngl", 999, "-sm", "none", "-fa", 1, "-o", "json")
    rows = json.loads(output_of(program, "-m", gguf, *sizes, *flags))
    return {"llama.cpp": statistics.median(rows[0]["samples_ts"])}


def table(case: Case, rates: dict[str, Rates]) -> str:
    """A Markdown table, with a column for each shape and the fastest engine first."""
    lines = [[str(case), *rates], ["---", *("--:" for _ in rates)]]
    known = {name: rate for column in rates.values() for name, rate in column.items()}
    for name in sorted(known, key=lambda name: -known[name]):
        cells = (f"{c[name]:,.0f}" if name in c else "" for c in rates.values())
        lines.append([name, *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def executable(text: str) -> str:
    found = shutil.which(text)
    if found is None:
        raise argparse.ArgumentTypeError(f"`{text}` is not a program that can be run")
    return found


def shape_and_file(text: str) -> tuple[str, Path]:
    shape, _, file = text.partition("=")
    if shape not in [*SHAPES, MIXTURE] or not Path(file).is_file():
        raise argparse.ArgumentTypeError("give a shape, `=`, and a file that exists")
    return shape, Path(file)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--shapes", nargs="+", choices=[*SHAPES, MIXTURE], default=list(SHAPES))
    add("--batches", nargs="*", type=int, default=[1, 64, 256], metavar="N")
    add("--prompts", nargs="*", type=int, default=[512, 4096], metavar="TOKENS")
    add("--hipgraph", type=executable, default="hipgraph", help="the command to time")
    add("--compile", action="store_true", help="add torch.compile; it takes minutes")
    add("--llama-bench", type=executable, help="llama.cpp's benchmark program")
    add(
        "--gguf",
        type=shape_and_file,
        action="append",
        default=[],
        metavar="SHAPE=FILE",
        help="a bf16 model for llama-bench; give one for each shape that it should run",
    )
    arguments = parser.parse_args()
    arguments.shapes = list(dict.fromkeys(arguments.shapes))
    if min(arguments.batches, default=1) < 1 or min(arguments.prompts, default=2) < 2:
        parser.error("a batch is at least 1, and a prompt at least 2 tokens")
    if not arguments.batches + arguments.prompts:
        parser.error("give a batch or a prompt to time")
    if bool(arguments.llama_bench) != bool(arguments.gguf):
        parser.error("--llama-bench and --gguf need each other")
    if any(shape not in arguments.shapes for shape, _ in arguments.gguf):
        parser.error("--gguf names a shape that --shapes leaves out")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if not torch.cuda.is_available():
        raise PeerError("PyTorch sees no GPU; install a CUDA or ROCm build of it")
    cases = [Case(batch=batch) for batch in dict.fromkeys(arguments.batches)]
    cases += [Case(prompt=tokens) for tokens in dict.fromkeys(arguments.prompts)]
    # The quick programs go first, so that a mistake shows before minutes of compiling.
    rates: dict[Case, dict[str, Rates]] = {case: {} for case in cases}
    for shape, case in itertools.product(arguments.shapes, cases):
        our_card, found = time_hipgraph(arguments.hipgraph, shape, case)
        if gguf := dict(arguments.gguf).get(shape):
            found |= time_llama(arguments.llama_bench, gguf, case)
        rates[case][shape] = found
        print(f"{shape}: {case}: done", file=sys.stderr)
    torch_card, torch_rates = time_torch(arguments.shapes, cases, arguments.compile)
    print(f"hipgraph on {our_card}; PyTorch {torch.__version__} on {torch_card}")
    print(
        f"Tokens/s in bf16; a batch has {PROMPT_TOKENS} tokens in and {NEW_TOKENS} out"
    )
    for index, (case, columns) in enumerate(rates.items()):
        for shape, column in columns.items():
            column |= torch_rates[shape][index]
        print(f"\n{table(case, columns)}")


if __name__ == "__main__":
    try:
        main()
    except PeerError as error:
        sys.exit(f"error: {error}")
