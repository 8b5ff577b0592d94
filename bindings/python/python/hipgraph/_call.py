"""One call of a step, and what must be the same in another for one graph to serve both."""

from collections.abc import Callable
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_flatten_with_path

from ._state import cell_value
from ._values import SCALARS, is_same

_ATOMS = SCALARS | {torch.Tensor}


class Call:
    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if not callable(function):
            raise TypeError(f"a step must be callable, but this is a {type(function).__name__}")
        self.function, self.args, self.kwargs = function, args, kwargs
        self.leaves = [*args, *kwargs.values()]
        self.structure: object = (len(args), *kwargs)
        if not _ATOMS.issuperset(map(type, self.leaves)):  # The usual call is spared this.
            self.leaves, self.structure = tree_flatten((args, kwargs))

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def with_leaves(self, leaves: list[Any]) -> "Call":
        return Call(self.function, *tree_flatten((self.args, self.kwargs))[1].unflatten(leaves))

    def names(self) -> list[str]:
        """What messages call each leaf: `args[0]`, or `kwargs['mask']`."""
        paths = (path for path, _ in tree_flatten_with_path((self.args, self.kwargs))[0])
        roots = {"[0]": "args", "[1]": "kwargs"}
        return [roots[str(path[0])] + "".join(map(str, path[1:])) for path in paths]

    def has_changed(self) -> bool:
        """Whether the lists and dicts among the arguments hold other things than at first."""
        now = Call(self.function, self.args, self.kwargs)
        return now.structure != self.structure or not all(map(is_same, now.leaves, self.leaves))


def parts_of(function: Any) -> dict[str, Any]:
    """What a callable is made of. A loop may make it anew for each step, from the same parts."""
    if isinstance(function, partial):
        arguments = {f"args[{at}]": value for at, value in enumerate(function.args)}
        return parts_of(function.func) | arguments | function.keywords
    if isinstance(function, MethodType):
        return {"the function": function.__func__, "self": function.__self__}
    if isinstance(function, BuiltinMethodType):
        return {"the function": function.__name__, "self": function.__self__}
    if not isinstance(function, FunctionType):
        return {"the function": function}
    code, defaults = function.__code__, function.__defaults__ or ()
    return {
        "the function": code,
        **dict(zip(code.co_freevars, map(cell_value, function.__closure__ or ()))),
        **dict(zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults)),
        **(function.__kwdefaults__ or {}),
    }


def settings() -> tuple[Any, ...]:
    """Those of PyTorch's switches that choose a step's kernels, or what it returns."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.get_default_dtype(),
        torch._C._get_deterministic_algorithms(),
        torch._C._get_fp32_precision_getter("cuda", "matmul"),
        torch._C._get_fp32_precision_getter("cuda", "conv"),
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_cudnn_sdp_enabled(),
    )
