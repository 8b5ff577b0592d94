"""Times hipgraph beside PyTorch and llama.cpp on one card, and prints one table.

Every engine decodes at batch 1 in bf16, on random weights of a named shape:

    python benches/peers.py --hipgraph target/release/hipgraph --compile
    python benches/peers.py --shapes smollm2-135m \
        --llama-bench ./llama-bench --gguf smollm2-135m=smollm2-bf16.gguf

The PyTorch model is written for speed: a static KV cache, fused projections, and the
next token chosen on the device, with no wait between tokens. Each shape has a process
of its own. These prepare side by side, and nothing is timed until all are ready.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

PROMPT_TOKENS = 32
NEW_TOKENS = 128
CACHE_TOKENS = 256
TIMED_RUNS = 5
CHECKED_TOKENS = 4

Step = Callable[[], object]
Rates = dict[str, float]


class PeerError(Exception):
    """A failure whose message says all that is needed."""


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    mlp: int
    vocabulary: int
    tied_head: bool

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads


SHAPES = {
    "smollm2-135m": Shape(30, 576, 9, 3, 1536, 49152, tied_head=True),
    "llama-3.2-1b": Shape(16, 2048, 32, 8, 8192, 128256, tied_head=True),
    "llama-3.1-8b": Shape(32, 4096, 32, 8, 14336, 128256, tied_head=False),
}


def constant(values: Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(values.bfloat16(), requires_grad=False)


def matrix(rows: int, columns: int) -> torch.nn.Parameter:
    return constant(torch.empty(rows, columns, dtype=torch.bfloat16).normal_(std=0.02))


def norm(x: Tensor, scale: Tensor) -> Tensor:
    return functional.rms_norm(x, scale.shape, scale, eps=1e-5)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.float().chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), -1).type_as(x)


class Layer(torch.nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_size = shape.head_size
        self.head_counts = [shape.heads, shape.kv_heads, shape.kv_heads]
        self.attention_norm = constant(torch.ones(shape.hidden))
        self.qkv = matrix(sum(self.head_counts) * shape.head_size, shape.hidden)
        self.out = matrix(shape.hidden, shape.hidden)
        self.mlp_norm = constant(torch.ones(shape.hidden))
        self.gate_up = matrix(2 * shape.mlp, shape.hidden)
        self.down = matrix(shape.hidden, shape.mlp)
        # Random contents stand for a prompt that has been read.
        for name in ("keys", "values"):
            cache = torch.randn(1, shape.kv_heads, CACHE_TOKENS, shape.head_size)
            self.register_buffer(name, cache.bfloat16())

    def forward(
        self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor, visible: Tensor
    ) -> Tensor:
        heads = functional.linear(norm(x, self.attention_norm), self.qkv)
        heads = heads.view(1, -1, 1, self.head_size)
        query, key, value = torch.split(heads, self.head_counts, dim=1)
        self.keys[:, :, position] = rotate(key, cos, sin)
        self.values[:, :, position] = value
        attended = functional.scaled_dot_product_attention(
            rotate(query, cos, sin), self.keys, self.values, visible, enable_gqa=True
        )
        x = x + functional.linear(attended.reshape(1, -1), self.out)
        gate, up = functional.linear(norm(x, self.mlp_norm), self.gate_up).chunk(2, -1)
        return x + functional.linear(functional.silu(gate) * up, self.down)


class Decoder(torch.nn.Module):
    """A Llama whose forward pass replaces `token` with the next, and advances."""

    token: Tensor
    position: Tensor
    angles: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = matrix(shape.vocabulary, shape.hidden)
        self.layers = torch.nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = constant(torch.ones(shape.hidden))
        self.head = (
            self.embedding
            if shape.tied_head
            else matrix(shape.vocabulary, shape.hidden)
        )
        speeds = 10000.0 ** (-torch.arange(0, shape.head_size, 2) / shape.head_size)
        self.register_buffer("angles", torch.arange(CACHE_TOKENS)[:, None] * speeds)
        self.register_buffer("token", torch.tensor([0]))
        self.register_buffer("position", torch.tensor([PROMPT_TOKENS]))

    def rewind(self) -> None:
        self.token.fill_(1)
        self.position.fill_(PROMPT_TOKENS)

    def forward(self) -> None:
        angles = self.angles[self.position]
        cos, sin = angles.cos(), angles.sin()
        slots = torch.arange(CACHE_TOKENS, device=self.position.device)
        visible = (slots <= self.position).view(1, 1, 1, -1)
        x = self.embedding[self.token]
        for layer in self.layers:
            x = layer(x, self.position, cos, sin, visible)
        self.token.copy_(functional.linear(norm(x, self.norm), self.head).argmax(-1))
        self.position.add_(1)


def first_tokens(decoder: Decoder, step: Step) -> list[int]:
    decoder.rewind()
    tokens = []
    for _ in range(CHECKED_TOKENS):
        step()
        tokens.append(int(decoder.token))
    if int(decoder.position) != PROMPT_TOKENS + CHECKED_TOKENS:
        raise PeerError("a PyTorch step did not advance the position")
    return tokens


def as_graph(decoder: Decoder, step: Step) -> Step:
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


def tokens_per_second(decoder: Decoder, step: Step) -> float:
    seconds = []
    for _ in range(TIMED_RUNS):
        decoder.rewind()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(NEW_TOKENS):
            step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return NEW_TOKENS / statistics.median(seconds)


def torch_worker(shape: Shape, with_compile: bool, parent: Connection) -> None:
    """Prepares, sends the card's name, waits for its turn, and sends its rates."""
    torch.set_grad_enabled(False)
    with torch.device("cuda"):
        decoder = Decoder(shape)
    steps: dict[str, Step] = {"PyTorch, eager": decoder}
    steps["PyTorch, graph"] = as_graph(decoder, decoder)
    if with_compile:
        compiled = torch.compile(
            decoder, fullgraph=True, options={"coordinate_descent_tuning": True}
        )
        steps["torch.compile, graph"] = as_graph(decoder, compiled)
    parent.send(torch.cuda.get_device_name())
    parent.recv()
    parent.send({name: tokens_per_second(decoder, s) for name, s in steps.items()})


def time_torch(shapes: list[str], with_compile: bool) -> tuple[str, dict[str, Rates]]:
    """Returns the card's name, and the rates for each shape."""
    context = multiprocessing.get_context("spawn")
    workers = {}
    for name in shapes:
        ours, theirs = context.Pipe()
        arguments = (SHAPES[name], with_compile, theirs)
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
            progress(name, rates[name])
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


def time_hipgraph(program: str, shape: str) -> tuple[str, Rates]:
    """Returns the card's name, and the rates at batch 1."""
    sizes = ("--batch", 1, "--context", PROMPT_TOKENS, "--tokens", NEW_TOKENS)
    lines = output_of(program, "bench", "--shape", shape, *sizes, "--json").splitlines()
    rows = [row for row in map(json.loads, lines) if row["batch"] == 1]
    if not rows:
        raise PeerError(f"{program} reported nothing for batch 1")
    rates = {f"hipgraph, {row['mode']}": row["tokens_per_second"] for row in rows}
    return rows[0]["device"], rates


def time_llama(program: str, gguf: Path) -> Rates:
    sizes = ("-p", 0, "-d", PROMPT_TOKENS, "-n", NEW_TOKENS, "-r", TIMED_RUNS)
    one_card = ("-ngl", 999, "-sm", "none", "-fa", 1)
    rows = json.loads(output_of(program, "-m", gguf, *sizes, *one_card, "-o", "json"))
    return {"llama.cpp": statistics.median(rows[0]["samples_ts"])}


def progress(shape: str, rates: Rates) -> None:
    for name, rate in rates.items():
        print(f"{shape}: {name}: {rate:,.0f} tokens/s", file=sys.stderr)


def table(rates: dict[str, Rates]) -> str:
    """A Markdown table, with a column for each shape."""
    lines = [["tokens/s", *rates], ["---", *("---:" for _ in rates)]]
    for name in dict.fromkeys(name for column in rates.values() for name in column):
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
    if shape not in SHAPES or not Path(file).is_file():
        raise argparse.ArgumentTypeError("give a shape, `=`, and a file that exists")
    return shape, Path(file)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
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
    if bool(arguments.llama_bench) != bool(arguments.gguf):
        parser.error("--llama-bench and --gguf need each other")
    if any(shape not in arguments.shapes for shape, _ in arguments.gguf):
        parser.error("--gguf names a shape that --shapes leaves out")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if not torch.cuda.is_available():
        raise PeerError("PyTorch sees no GPU; install a CUDA or ROCm build of it")
    # The quick programs go first, so that a mistake shows before minutes of compiling.
    rates: dict[str, Rates] = {}
    for shape in arguments.shapes:
        our_card, rates[shape] = time_hipgraph(arguments.hipgraph, shape)
        if gguf := dict(arguments.gguf).get(shape):
            rates[shape] |= time_llama(arguments.llama_bench, gguf)
        progress(shape, rates[shape])
    torch_card, torch_rates = time_torch(arguments.shapes, arguments.compile)
    print(f"hipgraph on {our_card}; PyTorch {torch.__version__} on {torch_card}")
    print(f"Batch 1, bf16, {PROMPT_TOKENS} tokens in and {NEW_TOKENS} out\n")
    print(table({shape: torch_rates[shape] | rates[shape] for shape in rates}))


if __name__ == "__main__":
    try:
        main()
    except PeerError as error:
        sys.exit(f"error: {error}")
