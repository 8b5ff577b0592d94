"""What each of PyTorch's operators means for a graph."""

from functools import cache
from typing import Any, NamedTuple

import torch

from ._values import tensors_in

# These take host tensors, which they copy to the GPU themselves.
UPLOADERS = {"_to_copy", "copy_", "index", "index_put", "index_put_", "_index_put_impl_"}
_UNTAGGED_READERS = {"_linalg_check_errors", "_linalg_eigh", "_grouped_mm"}
_RESHAPES = {"t", "transpose", "permute", "view", "_unsafe_view", "unsqueeze", "squeeze", "expand"}


class Operator(NamedTuple):
    name: str
    argument_names: tuple[str, ...] = ()
    # The names of the arguments that it writes.
    written: tuple[str, ...] = ()
    # Whether it is made of other operators. In inference mode, it arrives whole.
    is_composite: bool = False
    # Whether it only lays the same elements out anew, which shows in whatever takes its result.
    is_reshape: bool = False
    may_read: bool = False
    may_draw: bool = False
    is_collective: bool = False

    def argument(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`None` if it is left at its default."""
        return dict(zip(self.argument_names, args), **kwargs).get(name)

    def written_tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        return [it for name in self.written for it in tensors_in(self.argument(name, args, kwargs))]

    def draws(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Attention and recurrent layers count as random only when they drop out."""
        rates = [name for name in ("dropout_p", "dropout") if name in self.argument_names]
        return self.may_draw and all(self.argument(name, args, kwargs) for name in rates)

    def reads(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the host has to wait for a value or a size, when the operands are on the GPU."""
        if self.name == "_to_copy":
            return kwargs.get("device") is not None and _is_download(kwargs["device"], args[0])
        if self.name == "copy_":
            return isinstance(args[1], torch.Tensor) and _is_download(args[0].device, args[1])
        if self.name == "_grouped_mm":  # Only NVIDIA's kernel for bf16 leaves its offsets there.
            return args[0].is_cuda and bool(torch.version.hip or args[0].dtype != torch.bfloat16)
        if self.name in UPLOADERS:
            return has_mask(args[1]) and not (self.name != "index" and is_masked_fill(args))
        return self.may_read and self.argument("output_size", args, kwargs) is None


def _is_download(to: torch.device, source: torch.Tensor) -> bool:
    return to.type == "cpu" and not source.is_cpu


def has_mask(indices: list[torch.Tensor | None]) -> bool:
    return any(it is not None and it.dtype in (torch.bool, torch.uint8) for it in indices)


def is_masked_fill(args: tuple[Any, ...]) -> bool:
    """Whether an `index_put` is `tensor[mask] = number`, which needs no count of the mask."""
    indices = [it for it in args[1] if it is not None]
    is_one_mask = len(indices) == 1 and has_mask(indices) and indices[0].device == args[0].device
    return is_one_mask and args[2].is_cpu and args[2].numel() == 1 and not any(args[3:4])


def uploaded(value: Any, device: torch.device) -> Any:
    """A graph cannot copy from ordinary host memory, so fills carry a small tensor's values."""
    if isinstance(value, list | tuple):
        return [uploaded(item, device) for item in value]
    if not (isinstance(value, torch.Tensor) and value.is_cpu):
        return value
    on_host, on_device = value.clone(), torch.empty_like(value, device=device)
    numbers, places = (it.as_strided((it.numel(),), (1,)) for it in (on_host, on_device))
    for at, number in enumerate(numbers.tolist()):
        places[at].fill_(number)
    return on_device


@cache
def describe(function: Any) -> Operator:
    if not isinstance(function, torch._ops.OpOverload):
        return Operator(function.name())
    schema, tags = function._schema, set(function.tags)
    name = function.overloadpacket.__name__

    def has_kernel(key: str) -> bool:
        return torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), key)

    is_composite = torch._C._dispatch_has_kernel(function.name()) and (
        has_kernel("CompositeImplicitAutograd") and not has_kernel("CUDA")
    )
    reading_tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return Operator(
        name,
        argument_names=tuple(argument.name for argument in schema.arguments),
        written=tuple(
            it.name for it in schema.arguments if it.alias_info and it.alias_info.is_write
        ),
        is_composite=is_composite,
        is_reshape=function.namespace == "aten" and name in _RESHAPES,
        may_read=bool(tags & reading_tags) or name in UPLOADERS or name in _UNTAGGED_READERS,
        may_draw=torch.Tag.nondeterministic_seeded in tags,
        is_collective="c10d" in function.namespace,
    )
