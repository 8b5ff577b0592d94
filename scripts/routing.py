"""How near a mixture's routers come to choosing other experts."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

import torch

# Rounding to bfloat16 may close a margin this wide, which shows if the expert that it
# replaces has more than this share of the weight.
NARROW_MARGIN, SLIGHT_SHARE = 0.08, 0.01
# One call of a router. For each position, the logits of the chosen experts and of the
# runner-up, largest first.
Route: TypeAlias = torch.Tensor


@contextmanager
def recorded(model: Any) -> Iterator[list[Route]]:
    routes: list[Route] = []

    def record(router: Any, _: Any, output: Any) -> None:
        scores, _, chosen = output
        # Gemma's router returns probabilities.
        logits = scores.log() if "Gemma" in type(router).__name__ else scores
        routes.append(logits.topk(chosen.shape[-1] + 1).values)

    with ExitStack() as hooks:
        for module in model.modules():
            if type(module).__name__.endswith("Router"):
                hooks.enter_context(module.register_forward_hook(record))
        yield routes


def margin(routes: list[Route]) -> float | None:
    """At the last position, the least lead of a layer's last choice over its runner-up."""
    return min((float(it[-1, -2] - it[-1, -1]) for it in routes), default=None)


def is_firm(routes: list[Route]) -> bool:
    """Whether every choice that matters, at any position, will survive rounding."""
    for route in routes:
        is_narrow = route[:, -2] - route[:, -1] < NARROW_MARGIN
        if (route[is_narrow, :-1].softmax(-1)[:, -1] > SLIGHT_SHARE).any():
            return False
    return True
