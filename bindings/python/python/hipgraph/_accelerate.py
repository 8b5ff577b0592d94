"""Puts the engine under a transformers model's `generate`, and takes it away again."""

import copy
import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from ._decoding import Decoding, Knowledge
from ._engine import Engine, is_nested
from ._hazard import Hazard, here
from ._values import is_dense

# A cache is sized for at most this many new tokens at first, and grows from there.
_MOST_EXPECTED_TOKENS = 512
_USUAL_EXPECTED_TOKENS = 64


class _Override(ABC):
    """Stands in an attribute of one model, over the method of that name."""

    def __init__(self, model: Any, name: str) -> None:
        self._model, self._name = model, name
        self._own = vars(model).get(name)
        self._original: Callable[..., Any] = getattr(model, name)
        # transformers reads these methods' signatures.
        functools.update_wrapper(self, self._original, updated=())

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def install(self) -> None:
        setattr(self._model, self._name, self)

    def remove(self) -> None:
        if self._own is None:
            delattr(self._model, self._name)
        else:
            setattr(self._model, self._name, self._own)

    def covers_the_same_as(self, other: "_Override") -> bool:
        return self._own is other._own and self._original == other._original

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model gets the plain method."""
        if self._own is not None:
            return functools.partial, (self._own,)
        return functools.partial, (getattr(type(self._model), self._name), self._model)


class _Forward(_Override):
    """Is in place only during a `generate` call, and serves only that call's thread."""

    decoding: Decoding | None = None
    thread = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (
            torch.compiler.is_compiling()
            or not self.decoding
            or threading.get_ident() != self.thread
        ):
            return self._original(*args, **kwargs)
        return self.decoding.forward(*args, **kwargs)


class _Generate(_Override):
    def __init__(self, model: Any, engine: Engine) -> None:
        super().__init__(model, "generate")
        self.known, self._in_use = Knowledge(engine), threading.Lock()
        self._weights: list[int] = []
        # It is kept, or the engine would find the model changed at each call.
        self._forward = _Forward(model, "forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_nested():
            hazard = Hazard("nested", "a dispatch mode or a capture is active", here(), "leave it")
        elif self._in_use.acquire(blocking=False):
            try:
                return self._generate(args, kwargs)
            finally:
                self._in_use.release()
        else:
            problem = "another `generate` call is using this model's graphs"
            hazard = Hazard("busy", problem, here(), "batch the calls")
        self.known.engine._log.warn(hazard)
        return self._original(*args, **kwargs)

    def _generate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model, engine = self._model, self.known.engine
        if vars(model).get("forward") is self._forward:  # Ctrl-C has cut a clean-up short.
            self._forward.remove()
        # Graphs would keep an older `forward`, or weights that were replaced, converted or moved.
        weights = [weight.data_ptr() for weight in model.parameters() if is_dense(weight)]
        forward = _Forward(model, "forward")
        if weights != self._weights or not forward.covers_the_same_as(self._forward):
            engine.invalidate()
            self._weights, self._forward = weights, forward
        forward = self._forward
        decoding = Decoding(model, self.known, here(), _expected_tokens(model, kwargs))
        if obstacle := _obstacle(model, engine):
            decoding.refuse(*obstacle)
        else:
            kwargs = _with_growing_cache(model, kwargs)
        try:
            forward.decoding, forward.thread = decoding, threading.get_ident()
            forward.install()
            output = self._original(*args, **kwargs)
        except torch.OutOfMemoryError:
            engine.invalidate()  # The next call then has all the memory.
            raise
        finally:
            forward.decoding = None
            decoding.unlink()
            forward.remove()
        for key in [key for key in self.known.steps if not engine._has_graph(key)]:
            engine.invalidate(key)
        decoding.finish()
        return output


def _obstacle(model: Any, engine: Engine) -> tuple[str, str, str] | None:
    """What keeps any call from being replayed: the problem, its cure, and a reason for `stats`."""
    if engine._no_gpu_reason == "unavailable":
        return "the engine could not start", "see the warning of `accelerate`", "unavailable"
    if engine._gpu is None or model.device != engine._gpu.device:
        reason = "cpu" if model.device.type == "cpu" else "other_device"
        return f"the model is on {model.device}", "call `accelerate` once it is on a GPU", reason
    attention = model.config.get_text_config(decoder=True)._attn_implementation
    if attention not in ("sdpa", "eager", None):
        cure = 'load the model with `attn_implementation="sdpa"`'
        return f"its attention is `{attention}`", cure, "unsupported"
    for name, module in model.named_modules():
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        if name and any(
            not str(getattr(it, "__module__", "")).startswith("transformers.") for it in hooks
        ):
            return f"`{name}` has a hook, which a replay would skip", "remove it", "side_effect"
    return None


def _setting(model: Any, kwargs: dict[str, Any], name: str) -> Any:
    configs = (kwargs.get("generation_config"), model.generation_config)
    values = (kwargs.get(name), *(getattr(config, name, None) for config in configs))
    return next((value for value in values if value is not None), None)


def _expected_tokens(model: Any, kwargs: dict[str, Any]) -> int:
    most = _setting(model, kwargs, "max_new_tokens") or _setting(model, kwargs, "max_length")
    return min(most, _MOST_EXPECTED_TOKENS) if isinstance(most, int) else _USUAL_EXPECTED_TOKENS


def _with_growing_cache(model: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """transformers' own static cache would start a compile, and the fixed cache does its job."""
    if _setting(model, kwargs, "cache_implementation") != "static":
        return kwargs
    if kwargs.get("generation_config") is None or "cache_implementation" in kwargs:
        return kwargs | {"cache_implementation": "dynamic"}
    config = copy.copy(kwargs["generation_config"])
    config.cache_implementation = "dynamic"
    return kwargs | {"generation_config": config}


def _unwrapped(model: Any) -> Any:
    """`torch.compile` and PEFT pass `generate` on to the model that they wrap."""
    model = getattr(model, "_orig_mod", model)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not (
        isinstance(model, torch.nn.Module)
        and hasattr(model, "generate")
        and hasattr(model, "generation_config")
    ):
        raise TypeError(
            "`accelerate` takes a transformers model with `generate`, and not a "
            f"{type(model).__name__}; wrap any other step with `hipgraph.Engine`"
        )
    return model


def accelerate(
    model: torch.nn.Module, *, max_entries: int = 64, max_bytes: int | None = None
) -> Engine:
    """Makes `model.generate` replay its decode steps as graphs, and returns their engine.

    A model or an option that cannot be replayed generates as before, with one `EagerWarning`.
    Calling this again starts afresh, and `restore` undoes it.

    Args:
        model: A transformers model, already on its GPU.
        max_entries: The most buckets that keep a graph.
        max_bytes: The most memory for graphs and their KV caches. The default is half of what is
            free now.
    """
    inner = _unwrapped(model)
    device = inner.device
    if max_bytes is None and device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        max_bytes = (torch.cuda.mem_get_info(device)[0] + idle) // 2
    engine = Engine(device, max_entries=max_entries, max_bytes=max_bytes)
    restore(inner)
    _Generate(inner, engine).install()
    return engine


def restore(model: torch.nn.Module) -> None:
    """Undoes `accelerate`, if it was called, and frees the graphs and their caches."""
    override = vars(_unwrapped(model)).get("generate")
    if isinstance(override, _Generate):
        override.remove()
        override.known.engine.invalidate()
