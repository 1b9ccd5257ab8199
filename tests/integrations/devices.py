"""The devices that tests run on, and comparing their batches with the host's."""

import numpy as np
import pytest

from mmreplay._util.trees import flatten, flatten_batch, nest
from tests.helpers import extra

torch = extra("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


def assert_identical(tensors, arrays, device=None):
    """In every bit, and in the order of the names."""
    found, wanted = flatten_batch(tensors), flatten_batch(arrays)
    assert list(found) == list(wanted)
    for path, tensor in found.items():
        assert device in (None, tensor.device.type)
        array = tensor.cpu().numpy()
        assert (array.shape, array.dtype) == (wanted[path].shape, wanted[path].dtype), path
        assert array.tobytes() == wanted[path].tobytes(), path


def assert_draws_alike(buffer, draw, source, on_device):
    """`draw(source)` gives the same on both, or the same error, and uses as many random numbers."""

    def outcome(each):
        buffer.rng_state = before
        try:
            return draw(each), buffer.rng_state
        except (ValueError, LookupError) as error:
            return (type(error), str(error)), buffer.rng_state

    before = buffer.rng_state
    (wanted, state), (found, other_state) = outcome(source), outcome(on_device)
    assert state == other_state
    if isinstance(wanted, dict):
        assert_identical(found, wanted, on_device.device.type)
    else:
        assert found == wanted
    return found


def tensors_of(values, device):
    return nest((path, torch.tensor(np.asarray(value)).to(device)) for path, value in flatten(values).items())


class _Far(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        self = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device="meta", **layout
        )
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, *arguments):
        raise AssertionError("it is used without its bus")


class Bus(TorchDispatchMode):
    """Makes "meta" a device with memory of its own, and notes the bytes of each copy to it and from it.

    Like a GPU, it refuses to compute with tensors from both sides.
    """

    def __init__(self):
        super().__init__()
        self.sent, self.fetched = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, tensors = dict(kwargs or {}), [t for t in tree_leaves(args) if isinstance(t, torch.Tensor)]
        sides = {isinstance(tensor, _Far) for tensor in tensors}
        assert len(sides) < 2, f"{function} has tensors on two devices"
        is_far = True in sides
        if kwargs.get("device") is not None:
            is_far, kwargs["device"] = kwargs["device"].type == "meta", torch.device("cpu")
            if tensors and is_far not in sides:
                (self.sent if is_far else self.fetched).append(tensors[0].nbytes)
        args, kwargs = tree_map_only(_Far, lambda tensor: tensor.inner, (args, kwargs))
        result = function(*args, **kwargs)
        return tree_map_only(torch.Tensor, _Far, result) if is_far else result

    def count(self, call):
        """(its result, the sizes that it sent, the sizes that it fetched)."""
        self.sent, self.fetched = [], []
        return call(), self.sent.copy(), self.fetched.copy()
