"""Converting PyTorch's tensors, on any device, to arrays.

This module never imports PyTorch: only a caller who has imported it can have a tensor.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmreplay.errors import ArgumentError

# Joining tensors takes as much memory again on the device, and saves nothing for a copy of this size.
_MOST_JOINED_BYTES = 64 << 20
_DEEPEST = 64  # Nothing that can be stored nests this deep: fields nest less, and arrays have fewer axes.


class _TooDeep(Exception):
    """The values nest too deep, and perhaps hold themselves. The conversion that follows refuses them."""


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def tensor_as_array(tensor: Any) -> NDArray[Any]:
    """Return a tensor as an array. Floats that NumPy lacks, such as bfloat16, become float32 without loss."""
    try:
        return np.asarray(tensor.cpu().numpy(force=True))
    except TypeError:
        if not tensor.is_floating_point():
            raise
    return np.asarray(tensor.cpu().float().numpy(force=True))


def copy_to_host(*values: Any) -> tuple[Any, ...]:
    """Return nested values with their tensors as arrays. Those of one device cross in one copy."""
    kind = getattr(sys.modules.get("torch"), "Tensor", None)
    if kind is None:
        return values
    found: dict[int, Any] = {}  # The tensors by their `id`, and later their copies.
    try:
        # A mapping may make its tensors anew each time, so it is read once.
        copies = [
            _map_tensors(value, kind, lambda tensor: found.setdefault(id(tensor), tensor), 0)
            for value in values
        ]
    except _TooDeep:
        return values
    if not found:
        return values
    by_device: dict[Any, list[Any]] = {}
    for tensor in found.values():
        if not tensor.is_cpu and tensor.layout == sys.modules["torch"].strided and not tensor.is_nested:
            own_group = id(tensor) if tensor.nbytes > _MOST_JOINED_BYTES else None
            by_device.setdefault((tensor.device, own_group), []).append(tensor)
    for (device, _), tensors in by_device.items():
        try:
            found |= _copy_together(tensors)
        except RuntimeError as error:
            raise ArgumentError(f"the tensors on {device} cannot be read: {error}") from error
    return tuple(
        _map_tensors(value, kind, lambda tensor: _try_as_array(found[id(tensor)]), 0) for value in copies
    )


def _map_tensors(value: Any, kind: type, function: Callable[[Any], Any], depth: int) -> Any:
    """Return nested lists and mappings with `function` applied to each tensor, whose class is `kind`."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, kind):
        return function(value)
    if depth > _DEEPEST:
        raise _TooDeep
    if isinstance(value, (list, tuple)):
        # Lists of numbers may be long. A tensor among those is still read, in a copy of its own.
        is_plain = not value or not isinstance(value[0], (kind, list, tuple))
        return value if is_plain else [_map_tensors(item, kind, function, depth + 1) for item in value]
    if isinstance(value, Mapping):
        return {key: _map_tensors(item, kind, function, depth + 1) for key, item in value.items()}
    return value


def _try_as_array(tensor: Any) -> Any:
    """Return a tensor that cannot be an array as it is. It is refused later, under its field's name."""
    try:
        return tensor_as_array(tensor)
    except (TypeError, RuntimeError):
        return tensor


def _copy_together(tensors: list[Any]) -> dict[int, Any]:
    """Copy tensors of one device to the host in one transfer. Return the copies by the originals' `id`."""
    torch = sys.modules["torch"]
    if len(tensors) == 1:
        return {id(tensors[0]): tensors[0].detach().cpu()}
    tensors = sorted(tensors, key=lambda tensor: -tensor.element_size())  # So that each stays aligned.
    plain = [tensor.detach().resolve_conj().resolve_neg().contiguous() for tensor in tensors]
    as_bytes = [tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8) for tensor in plain]
    block = torch.cat(as_bytes).cpu()
    pieces = block.split([tensor.nbytes for tensor in tensors])
    return {id(t): piece.view(t.dtype).view(t.shape) for t, piece in zip(tensors, pieces, strict=True)}
