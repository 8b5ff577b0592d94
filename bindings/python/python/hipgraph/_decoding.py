"""Takes the forward passes of one `generate` call, and replays those that are decode steps.

A model may take a position from the length of its cache or its mask, which padding would falsify.
So each new graph has a trial: its logits are compared with those of the model's own step.
"""

import math
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ._call import settings
from ._decode_step import DecodeStep, Inputs, Shape, fixed_bytes, outline_of
from ._engine import Engine
from ._fixed_cache import Contents, Link, Unsupported
from ._hazard import Hazard, Place, raised_at
from ._state import State

_AS_BEFORE = "the text is the same, and only the gain is lost"
# A step is rehearsed at most twice before it is captured.
_TRIAL_STEPS = 3
_PASSING_REASONS = ("over_budget", "low_memory", "overflow")
# The errors, relative to the logits' norm, that a padded attention's other order of sums explains.
_FLOAT32_TOLERANCE = 1e-4
_HALF_TOLERANCE = 0.15


class Key(NamedTuple):
    """A bucket of `accelerate`'s."""

    shape: Shape
    # Numbers all else that a graph depends on: the cache's layout, dtypes and other arguments.
    variant: int


@dataclass
class Knowledge:
    """What one `generate` call leaves for the next."""

    engine: Engine
    # Those that have passed their trials.
    steps: weakref.WeakValueDictionary[Key, DecodeStep] = field(
        default_factory=weakref.WeakValueDictionary
    )
    variants: dict[Hashable, int] = field(default_factory=dict)
    # The variants that are not tried again, each with its reason for `stats`.
    refused: dict[int, str] = field(default_factory=dict)
    # The variants and sliding windows that have had a trial past the window's end.
    slid: set[tuple[int, int]] = field(default_factory=set)


class _Pass(NamedTuple):
    """A forward pass of one token."""

    inputs: dict[str, Any]
    cache_name: str

    @property
    def cache(self) -> Any:
        return self.inputs[self.cache_name]

    @property
    def encoded(self) -> Any:
        return self.inputs.get("encoder_outputs")


class _Linked(NamedTuple):
    key: Key
    step: DecodeStep
    link: Link
    outline: Hashable
    # The length at which the fixed cache is full, or a window first slides.
    limit: float


class Decoding:
    def __init__(self, model: Any, known: Knowledge, place: Place, expected_tokens: int) -> None:
        self._model, self._forward, self._inputs = model, model.forward, Inputs(model)
        self._known, self._engine = known, known.engine
        self._place, self._expected_tokens = place, expected_tokens
        parts = (part.__dict__ for part in (model, *model.children()))
        self._with_deltas = [attributes for attributes in parts if "rope_deltas" in attributes]
        self._linked: _Linked | None = None
        # The cache of the latest decode step, and its bucket.
        self._latest: tuple[weakref.ref[Any], Key] | None = None
        # Why the rest of the call is eager, once it is.
        self._reason = ""
        self._passes = 0

    def refuse(self, problem: str, cure: str = _AS_BEFORE, reason: str = "unsupported") -> None:
        self._reason = reason
        self._engine._log.warn(Hazard(reason, problem, self._place, cure))

    def forward(self, *args: Any, **inputs: Any) -> Any:
        self._passes += 1
        if not (self._reason or args) and (name := self._inputs.cache_name(inputs)):
            try:
                if (output := self._decode(_Pass(inputs, name))) is not None:
                    return output
            except Unsupported as why:
                self.refuse(f"no graph fits this model or call, since {why}")
        if self._reason and self._passes > 1:
            self._engine._log.eager[self._reason] += 1
        self.unlink()
        return self._forward(*args, **inputs)

    def unlink(self) -> None:
        if linked := self._linked:
            self._linked = None
            linked.link.cut()

    def finish(self) -> None:
        """Says why, if a call that went well had no decode step."""
        if not (self._latest or self._reason or self._passes == 1):
            self._engine._log.eager["unsupported"] += max(self._passes - 1, 0)
            self.refuse("`generate` did not give this model one token at a time, with a cache")

    def _decode(self, now: _Pass) -> Any:
        """`None` leaves the pass to the model."""
        linked = self._linked
        if linked and linked.link.is_of(now.cache) and linked.link.is_intact():
            length, shape = linked.link.length, linked.key.shape
            if length < linked.limit:
                arguments = self._inputs.padded(*now, length, shape)
                if outline_of(arguments) == linked.outline:
                    return self._replay(linked, now, arguments)
        self.unlink()
        return self._start(now, linked and linked.link.is_of(now.cache) and linked.step)

    def _replay(self, linked: _Linked, now: _Pass, arguments: dict[str, Any]) -> Any:
        kind, cache_name, fields = self._step(linked.key, linked.step, arguments)
        linked.link.advance()
        return kind(**fields, **{cache_name: now.cache})

    def _step(self, key: Key, step: DecodeStep, arguments: dict[str, Any]) -> Any:
        """Qwen's multimodal models store a new `rope_deltas` for each prompt, which would cost a
        capture. `generate` passes the positions, so the step does without it."""
        deltas = [attributes["rope_deltas"] for attributes in self._with_deltas]
        try:
            for attributes in self._with_deltas:
                attributes["rope_deltas"] = None
            return self._engine.step(key, step, **arguments)
        finally:
            for attributes, value in zip(self._with_deltas, deltas):
                attributes["rope_deltas"] = value

    def _start(self, now: _Pass, step_before: object) -> Any:
        """A step for which the growing cache is first copied into a fixed cache."""
        if now.inputs.get("output_attentions", self._model.config.output_attentions):
            raise Unsupported("it returns its attentions")
        contents = Contents(now.cache)
        if not any(slot.tensor.dim() for slot in contents.slots):
            return None  # A prompt of one token.
        length = contents.length or 0
        key, arguments = self._choose_bucket(now, contents)
        if reason := self._known.refused.get(key.variant):
            self._reason = reason
            return None
        step = self._known.steps.get(key) if self._engine._has_graph(key) else None
        if step is None and key.shape.capacity == length + 1:
            return None  # With no padding, a trial would show nothing.
        # A window is left to the model's mask, so the first step past one has a trial too.
        windows = {it for it in contents.windows if (key.variant, it) not in self._known.slid}
        if step is None or any(window <= length for window in windows):
            output = self._try(key, step, now, contents, arguments)
            if not self._reason:
                self._known.slid |= {(key.variant, it) for it in windows if it <= length}
            return output
        link = step.link(contents, now.encoded, is_new_text=step is not step_before)
        limit = min([key.shape.capacity or math.inf, *windows])
        self._linked = _Linked(key, step, link, outline_of(arguments), limit)
        return self._replay(self._linked, now, arguments)

    def _choose_bucket(self, now: _Pass, contents: Contents) -> tuple[Key, dict[str, Any]]:
        length, more_tokens = contents.length or 0, max(self._expected_tokens - self._passes + 1, 1)
        before = self._latest[1] if self._latest and self._latest[0]() is now.cache else None
        shape = self._inputs.shape(now.inputs, contents.length, more_tokens)
        if before and length < before.shape.capacity:
            shape = shape._replace(capacity=before.shape.capacity)
        arguments = self._inputs.padded(*now, length, shape)
        facts = (contents.facts, now.cache_name, outline_of(arguments), settings())
        key = Key(shape, self._known.variants.setdefault(facts, len(self._known.variants)))
        if before and before.variant != key.variant:
            raise Unsupported("its inputs change their shapes from step to step")
        self._latest = weakref.ref(now.cache), key
        return key, arguments

    def _try(
        self,
        key: Key,
        step: DecodeStep | None,
        now: _Pass,
        contents: Contents,
        arguments: dict[str, Any],
    ) -> Any:
        """Replays on the side, and returns the model's own step. `None` if there is no graph."""
        is_coarse = self._model.dtype.itemsize < 4 or _rounds_products()
        if is_coarse and key.shape.capacity and not self._model._can_compile_fullgraph:
            raise Unsupported("only float32 could show that a cache of fixed size suits it")
        size, limit = fixed_bytes(contents, key.shape), self._engine._max_bytes
        if limit is not None and size > limit:
            self.refuse(f"a KV cache of {size} bytes is over the limit", "", "over_budget")
            return None
        before = State([(self._model, "model")], self._model.device)
        with self._refusing_on_failure():
            if step is None:
                self._engine.invalidate(key)
                step = DecodeStep(
                    self._forward, contents, now.cache_name, now.encoded, key.shape, before.tensors
                )
            logits = self._replay_on_the_side(key, step, now, contents, arguments)
        if self._reason or step is None or logits is None:
            before.restore()
            self._give_up(key)
            return None
        output = self._forward(**now.inputs)
        error = _relative_error(logits, output.logits)
        if error <= (_HALF_TOLERANCE if is_coarse else _FLOAT32_TOLERANCE):
            self._known.steps[key] = step
        else:
            self.refuse(f"a cache of fixed size changes this model's logits, by {error:.2g}")
            self._give_up(key)
        return output

    def _replay_on_the_side(
        self, key: Key, step: DecodeStep, now: _Pass, contents: Contents, arguments: dict[str, Any]
    ) -> torch.Tensor | None:
        """The logits of a replay that changes neither the growing cache nor any random state."""
        engine, device = self._engine, self._model.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            for _ in range(_TRIAL_STEPS):
                step.link(contents, now.encoded, is_new_text=True)
                logits: torch.Tensor = self._step(key, step, arguments)[2]["logits"]
                if engine._has_graph(key):
                    return logits
                if engine._eager_reason(key):  # The engine has warned.
                    break
        self._reason = engine._eager_reason(key) or "overflow"
        return None

    @contextmanager
    def _refusing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            self._engine.invalidate()
            self.refuse("there is too little memory for a cache of fixed size", "", "low_memory")
        except Unsupported as why:
            self.refuse(f"no graph fits this model, since {why}")
        except Warning:
            raise
        except Exception as error:  # noqa: BLE001
            # If the fault lies elsewhere, the model's own step is about to raise it again.
            cause = f"{raised_at(error)}: {error!r:.200}"
            self.refuse(f"this model fails on a cache of fixed size ({cause})")

    def _give_up(self, key: Key) -> None:
        self._engine.invalidate(key)
        if self._reason not in _PASSING_REASONS:
            self._known.refused[key.variant] = self._reason


def _rounds_products() -> bool:
    uses_tf32 = torch._C._get_fp32_precision_getter("cuda", "matmul") not in ("none", "ieee")
    return uses_tf32 or torch.is_autocast_enabled("cuda")


def _relative_error(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """Leaves out the tokens that the model rules out with a huge negative number."""
    counts = expected > -1e4
    logits, expected = (torch.where(counts, it.float(), 0) for it in (logits, expected))
    return float((logits - expected).norm() / expected.norm().clamp(min=1e-30))
