"""PyTorch's tensors, on any device, as arrays. Only a caller who has imported PyTorch can have any."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmreplay.errors import ArgumentError

_MOST_JOINED_BYTES = 64 << 20  # Joining takes as much again on the device, and saves such a copy nothing.
_DEEPEST = 64  # Past all that is stored: fields nest less, and arrays have fewer axes.


class _TooDeep(Exception):
    pass


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def tensor_as_array(tensor: Any) -> NDArray[Any]:
    """The floats that NumPy lacks, such as bfloat16, become float32, which holds them exactly."""
    try:
        return np.asarray(tensor.cpu().numpy(force=True))
    except TypeError:
        if not tensor.is_floating_point():
            raise
    return np.asarray(tensor.cpu().float().numpy(force=True))


def copy_to_host(*values: Any) -> tuple[Any, ...]:
    """The values, with arrays in the place of the tensors in them. Those of one device cross in one copy."""
    if (kind := getattr(sys.modules.get("torch"), "Tensor", None)) is None:
        return values
    found: dict[int, Any] = {}
    try:
        # A mapping may make its tensors anew each time, so it is read once.
        copies = [
            _mapped(value, kind, lambda tensor: found.setdefault(id(tensor), tensor), 0) for value in values
        ]
    except _TooDeep:
        return values
    if not found:
        return values
    by_device: dict[Any, list[Any]] = {}
    for tensor in found.values():
        if not tensor.is_cpu and tensor.layout == sys.modules["torch"].strided and not tensor.is_nested:
            alone = id(tensor) if tensor.nbytes > _MOST_JOINED_BYTES else None
            by_device.setdefault((tensor.device, alone), []).append(tensor)
    for (device, _), tensors in by_device.items():
        try:
            found |= _fetched(tensors)
        except RuntimeError as error:
            raise ArgumentError(f"the tensors on {device} cannot be read: {error}") from error
    return tuple(_mapped(value, kind, lambda tensor: _or_itself(found[id(tensor)]), 0) for value in copies)


def _mapped(value: Any, kind: type, function: Callable[[Any], Any], depth: int) -> Any:
    if type(value) is np.ndarray:
        return value
    if isinstance(value, kind):
        return function(value)
    if depth > _DEEPEST:
        raise _TooDeep
    if isinstance(value, (list, tuple)):
        # Lists of numbers may be long. A tensor among those is still read, in a copy of its own.
        is_plain = not value or not isinstance(value[0], (kind, list, tuple))
        return value if is_plain else [_mapped(item, kind, function, depth + 1) for item in value]
    if isinstance(value, Mapping):
        return {key: _mapped(item, kind, function, depth + 1) for key, item in value.items()}
    return value


def _or_itself(tensor: Any) -> Any:
    """One that cannot be an array is refused later, by its field's name."""
    try:
        return tensor_as_array(tensor)
    except (TypeError, RuntimeError):
        return tensor


def _fetched(tensors: list[Any]) -> dict[int, Any]:
    """Copies in the host's memory, by the originals' `id`."""
    torch = sys.modules["torch"]
    if len(tensors) == 1:
        return {id(tensors[0]): tensors[0].detach().cpu()}
    tensors = sorted(tensors, key=lambda tensor: -tensor.element_size())  # So that each stays aligned.
    plain = [tensor.detach().resolve_conj().resolve_neg().contiguous() for tensor in tensors]
    block = torch.cat(
        [tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8) for tensor in plain]
    ).cpu()
    pieces = block.split([tensor.nbytes for tensor in tensors])
    return {id(t): piece.view(t.dtype).view(t.shape) for t, piece in zip(tensors, pieces, strict=True)}
