"""A step's arguments: which are copied in for a graph, and whether later ones still fit it."""

from typing import Any, NamedTuple

import torch

from ._call import Call
from ._hazard import Hazard, here
from ._snapshot import Change
from ._values import is_dense, is_same


class _Layout(NamedTuple):
    """A tensor argument."""

    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool
    # The address and strides of one that shares memory with the step's state or another argument.
    # A copy would hide writes from the other, so it is used where it is.
    place: tuple[int, tuple[int, ...]] | None


def is_input(leaf: Any, device: torch.device) -> bool:
    """Parameters, host tensors and other objects count as part of the step's state instead."""
    return type(leaf) is torch.Tensor and leaf.device == device and is_dense(leaf)


class Arguments:
    def __init__(self, call: Call, device: torch.device, states_addresses: set[int]) -> None:
        self._device, self._states_addresses = device, states_addresses
        self._structure, self._names = call.structure, call.names()
        self._layouts = self._lay_out(call)
        self._positions = [
            at for at, it in enumerate(self._layouts) if isinstance(it, _Layout) and not it.place
        ]
        # The tensors that a graph takes in place of those. The first `copy_in` makes them.
        self.copies: list[torch.Tensor] = []

    def _lay_out(self, call: Call) -> list[Any]:
        """A `_Layout` for each input, and the other leaves as they are."""
        layouts = call.leaves.copy()
        addresses = {
            at: leaf.untyped_storage().data_ptr()
            for at, leaf in enumerate(layouts)
            if is_input(leaf, self._device)
        }
        uses = dict.fromkeys(addresses.values(), 0)
        for address in addresses.values():
            uses[address] += 1
        for at, address in addresses.items():
            leaf = layouts[at]
            is_shared = address in self._states_addresses or uses[address] > 1
            place = (leaf.data_ptr(), leaf.stride()) if is_shared else None
            layouts[at] = _Layout(leaf.shape, leaf.dtype, leaf.requires_grad, place)
        return layouts

    def misfit(self, call: Call) -> Hazard | None:
        if call.structure != self._structure:
            return Hazard("new_shape", "the step has other arguments than before", here())
        for name, old, new in zip(self._names, self._layouts, self._lay_out(call)):
            if not (isinstance(old, _Layout) and isinstance(new, _Layout)):
                if not is_same(old, new):
                    return Hazard("host_value", str(Change(name, old, new)), here())
            elif old[:3] != new[:3]:
                was, now = (f"{[*it.shape]} of {it.dtype}" for it in (old, new))
                return Hazard("new_shape", f"`{name}` was {was}, then {now}", here())
            elif old.place != new.place:
                problem = f"`{name}` moves, and shares memory with another of the step's tensors"
                return Hazard("shared_argument", problem, here())
        return None

    def originals(self, call: Call) -> list[torch.Tensor]:
        return [call.leaves[at] for at in self._positions]

    def on_copies(self, call: Call) -> Call:
        copies = dict(zip(self._positions, self.copies))
        return call.with_leaves([copies.get(at, leaf) for at, leaf in enumerate(call.leaves)])

    def copy_in(self, call: Call) -> None:
        originals = self.originals(call)
        self.copies = self.copies or [_blank_like(tensor) for tensor in originals]
        with torch._C._AutoDispatchBelowADInplaceOrView():  # Autograd is not to see these copies.
            for copy, tensor in zip(self.copies, originals):
                copy.copy_(tensor)

    def copy_back(self, call: Call) -> None:
        """Any kernel may have written an argument, and the trace does not see them all."""
        with torch._C._AutoDispatchBelowADInplaceOrView():
            for copy, tensor in zip(self.copies, self.originals(call)):
                if not _is_expanded(tensor):
                    tensor.copy_(copy)


def _is_expanded(tensor: torch.Tensor) -> bool:
    return not tensor.is_contiguous() and any(
        stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride())
    )


def _blank_like(tensor: torch.Tensor) -> torch.Tensor:
    """So much like it that `torch.compile` has no reason to compile again."""
    with torch.inference_mode(tensor.is_inference()):
        if _is_expanded(tensor):
            return torch.empty_like(tensor)
        blank = tensor.new_empty_strided(tensor.shape, tensor.stride())
        return blank.requires_grad_(tensor.requires_grad)
