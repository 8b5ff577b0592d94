"""Attention of one token over a fixed cache, as two GEMMs.

A cache of fixed size needs a mask, and with a mask PyTorch's fused kernels are slow for one query:
at 3,500 tokens, a step takes up to three times as long with them. cuDNN's also compiles at first.
"""

import inspect
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_KNOWN_OPTIONS = {"scaling", "is_causal"}
_OVERRIDE = threading.RLock()


@contextmanager
def attention_by_gemm() -> Iterator[None]:
    """Takes the place of transformers' `sdpa` in this thread, unless the user has."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    with _OVERRIDE:
        if ALL_ATTENTION_FUNCTIONS["sdpa"] is not sdpa_attention_forward:
            yield
            return
        ALL_ATTENTION_FUNCTIONS["sdpa"] = _Attention(sdpa_attention_forward)
        try:
            yield
        finally:
            del ALL_ATTENTION_FUNCTIONS["sdpa"]


class _Attention:
    """Lasts for one step."""

    def __init__(self, usual: Callable[..., Any]) -> None:
        self._usual, self._thread = usual, threading.get_ident()
        self._other_options = inspect.signature(usual).parameters.keys() - _KNOWN_OPTIONS
        # Layers share their masks, and so the terms that these add to the scores.
        self._biases: dict[torch.Tensor, torch.Tensor] = {}

    def __call__(self, *args: Any, **options: Any) -> Any:
        if threading.get_ident() == self._thread and len(args) == 5:
            module, query, key, value, mask = args
            if self._fits(module, query, key, value, mask, options):
                return self._attend(query, key, value, mask, options.get("scaling")), None
        return self._usual(*args, **options)

    def _fits(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        options: dict[str, Any],
    ) -> bool:
        others = (options[name] for name in options.keys() & self._other_options)
        return (
            getattr(module, "is_causal", True)  # So its mask never hides every position.
            and all(it is None or (isinstance(it, float) and not it) for it in others)
            and mask is not None
            and (mask.dtype, mask.shape[1:]) == (torch.bool, (1, 1, key.shape[2]))
            and query.shape[2] == 1
            and query.dtype == key.dtype == value.dtype != torch.float64
            and not torch.is_autocast_enabled("cuda")
        )

    def _attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor,
        scaling: float | None,
    ) -> torch.Tensor:
        batch, heads, _, width = query.shape
        # The heads that share keys are the rows of one product.
        queries, keys = query.reshape(batch * key.shape[1], -1, width), key.flatten(0, 1).mT
        if key.is_cuda and not torch.version.hip and key.dtype != torch.float32:
            scores = torch.bmm(queries, keys, out_dtype=torch.float32)
        else:
            scores = torch.bmm(queries.float(), keys.float())
        if mask not in self._biases:
            self._biases[mask] = torch.where(mask, 0.0, -math.inf).float()
        scores = scores.unflatten(0, (batch, -1))
        scores = self._biases[mask].add(scores, alpha=width**-0.5 if scaling is None else scaling)
        return (scores.softmax(-1).to(value.dtype) @ value).reshape(batch, 1, heads, -1)
