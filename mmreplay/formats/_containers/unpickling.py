"""Reading pickles without running them.

Nothing that a pickle names is imported or called. Arrays and plain containers are rebuilt here, from checked
parts, and all else becomes an inert `PickledObject`. NumPy's own unpickling is not used, since it trusts a
dtype's state, and nor is the C unpickler, which a hostile file can make allocate or recurse without bound.
"""

import io
import math
import pickle
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import IO, Any, ClassVar

import numpy as np

from mmreplay._util.arrays import Array
from mmreplay.errors import FormatError
from mmreplay.formats._containers.file_io import read_up_to

_DEEPEST_ARRAYS = 32
_TORCH_DTYPES = {
    f"torch.{name}Storage": np.dtype(code)
    for name, code in zip("Double Float Half Long Int Short Char Byte Bool".split(), "dfeqihbB?", strict=True)  # noqa: SIM905
}
_DTYPE_CODE = re.compile(r"[biufcSUO]\d{1,6}", re.ASCII)
# Nothing is run in any case. But a file that names these is no data set, and its user should know.
# Those modules also have plain values, such as `os.stat_result` and `subprocess.CompletedProcess`.
_HOSTILE = re.compile(
    r"(os|posix|nt)\.(system|popen|fork.*|(posix_)?spawn.*|exec.*|kill.*|remove.*|unlink|rmdir|rename.*|replace)"
    r"|subprocess\.(Popen|run|call|check_.*|get.*output)|shutil\.(rmtree|move|copy.*)"
    r"|socket\.(socket|create_.*)|importlib\.(import_module|__import__)|ctypes\.(CDLL|PyDLL)"
    r"|(commands|pty|runpy|webbrowser)\..*|builtins\.(eval|exec|execfile|compile|open|__import__)"
)


@dataclass(eq=False, repr=False)
class PickledObject:
    """An object of a class, or the result of a call, that was not rebuilt."""

    kind: str  # Such as "collections.Counter".
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] = field(default_factory=dict)

    @property
    def attributes(self) -> dict[Any, Any]:
        """Its entries, and the attributes that its state would have set."""
        parts = self.state if isinstance(self.state, tuple) else (self.state,)
        return self.entries | {k: v for part in parts if isinstance(part, dict) for k, v in part.items()}

    def __repr__(self) -> str:
        return f"<{self.kind}>"


@dataclass(eq=False, frozen=True)
class Storage:
    """One that is too large to read whole. It makes a tensor from an offset, a shape and strides."""

    tensor: Callable[[int, tuple[int, ...], tuple[int, ...]], Any]


@dataclass(eq=False, frozen=True)
class _Name:
    text: str


Storages = Callable[[str, np.dtype[Any], int], Any]
"""From a key, a dtype and a count to the values that PyTorch has stored beside a pickle."""


def unpickle(file: IO[bytes], name: object, storages: Storages | None = None) -> Any:
    """The next pickle in the file. `name` is for messages."""
    return _Reader(file, name, storages).load()


def _dtype(record: Any) -> np.dtype[Any] | None:
    """None for those that hold neither numbers, text nor objects."""
    if not isinstance(record, PickledObject) or record.kind != "numpy.dtype":
        raise ValueError("an array has no dtype")
    code, order = record.arguments[0], record.state[1]
    if not isinstance(code, str) or not _DTYPE_CODE.fullmatch(code) or order not in ("<", ">", "|", "="):
        return None
    return np.dtype(object if code[0] == "O" else order + code)


def _bytes(data: Any) -> bytes | bytearray:
    if not isinstance(data, (str, bytes, bytearray)):
        raise ValueError("an array has no data")
    return data.encode("latin-1") if isinstance(data, str) else data  # Python 2 wrote text.


def _shape(shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, tuple) or len(shape) > 32 or not all(type(n) is int and n >= 0 for n in shape):
        raise ValueError("an array has no shape")
    return shape


def _from_buffer(data: Any, dtype_record: Any, shape: Any, order: Any = "C", axes: Any = None) -> Any:
    dtype = _dtype(dtype_record)
    if dtype is None or dtype.hasobject:
        return PickledObject("numpy.ndarray")
    array = np.frombuffer(_bytes(data), dtype).reshape(_shape(shape), order="F" if order == "F" else "C")
    return array if axes is None else array.transpose(_shape(axes))


def _scalar(dtype_record: Any, data: Any = b"") -> Any:
    if (dtype := _dtype(dtype_record)) is not None and dtype.itemsize == 0:
        return ""
    value = _from_buffer(data, dtype_record, ())
    return value[()] if isinstance(value, np.ndarray) else value


def _fill(array: Array, state: Any) -> None:
    shape, dtype_record, fortran, data = state[-4:]
    dtype, count = _dtype(dtype_record), math.prod(_shape(shape))
    if array.size or array.base is not None:
        raise ValueError("an array is filled twice")
    if dtype is None:
        shape, dtype, data = (), np.dtype(object), [PickledObject("numpy.ndarray")]
    elif dtype.hasobject:
        if type(data) is not list or len(data) != count:
            raise ValueError("an array has the wrong number of objects")
    elif len(data := bytes(_bytes(data))) != count * dtype.itemsize:
        raise ValueError("an array has the wrong number of bytes")
    checked: Any = (1, shape, dtype, isinstance(fortran, int) and bool(fortran), data)
    array.__setstate__(checked)


def _torch_storage(content: Any) -> Array:
    """Three pickles of PyTorch's own, one that describes the storage, one of keys, a count, and the data."""
    file = io.BytesIO(_bytes(content))
    _, kind, _, _, count, *_ = [unpickle(file, "a tensor") for _ in range(5)][3].arguments[0]
    return np.frombuffer(file.read()[8:], _TORCH_DTYPES[kind.text], count)


def _torch_tensor(storage: Any, offset: Any, shape: Any, strides: Any, *_: Any) -> Any:
    if isinstance(storage, Storage):
        return storage.tensor(_shape((offset,))[0], _shape(shape), _shape(strides))
    if not isinstance(storage, np.ndarray) or storage.dtype.hasobject or not storage.size:
        return PickledObject("torch.Tensor")
    size = storage.itemsize
    # NumPy checks that all of it lies within the buffer.
    steps = tuple(stride * size for stride in _shape(strides))
    return np.ndarray(_shape(shape), storage.dtype, storage, _shape((offset,))[0] * size, steps)


def _listed(items: Any = (), *_: Any) -> list[Any]:
    return list(items) if isinstance(items, (list, tuple)) else []


def _mapping(*arguments: Any) -> dict[Any, Any]:
    return {_key(key): value for key, value in _listed(*arguments)}


def _key(key: Any) -> Any:
    """Hashing nested tuples recurses in C, so only flat ones stay keys."""
    if isinstance(key, tuple) and any(isinstance(part, tuple) for part in key):
        return PickledObject("builtins.tuple", key)
    return key


def _new_object(kind: Any, _base: Any = None, content: Any = None) -> PickledObject:
    return PickledObject(kind.text, content if isinstance(content, tuple) else ())


_BUILDERS: dict[str, Callable[..., Any]] = {
    "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0, np.int8),
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "torch.storage._load_from_bytes": _torch_storage,
    "torch._utils._rebuild_tensor_v2": _torch_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "_codecs.encode": lambda text, *_: _bytes(text),
    "builtins.bytes": lambda data=b"", *_: _bytes(data),
    "builtins.bytearray": lambda data=b"", *_: _bytes(data),
    "builtins.list": _listed,
    "builtins.set": _listed,
    "builtins.frozenset": _listed,
    "collections.deque": _listed,
    "collections.OrderedDict": _mapping,
    "collections.defaultdict": lambda *_: {},
    "copyreg._reconstructor": _new_object,
}
_MODULES_RENAMED = {"__builtin__": "builtins", "copy_reg": "copyreg"}


class _Reader(pickle._Unpickler):  # noqa: SLF001 (the public one, in C, has no hooks for opcodes)
    """Every opcode that could call, hash or allocate something is replaced."""

    stack: list[Any]
    read: Callable[[int], bytes]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, file: IO[bytes], name: object, storages: Storages | None) -> None:
        careful = SimpleNamespace(read=partial(read_up_to, file), readline=file.readline)
        super().__init__(careful, encoding="latin-1")
        self.name, self.storages = name, storages
        self.depths: dict[int, tuple[int, Array]] = {}  # By id; the array is kept so that it stays its own.

    def find_class(self, module: str, name: str) -> _Name:
        text = f"{_MODULES_RENAMED.get(module, module).replace('numpy._core', 'numpy.core')}.{name}"
        if _HOSTILE.fullmatch(text):
            raise FormatError(f"{self.name} is a pickle that asks to run {text:.80}; nothing was run")
        return _Name(text)

    def persistent_load(self, key: Any) -> Any:
        if self.storages and isinstance(key, tuple) and key[0] == "storage" and key[1].text in _TORCH_DTYPES:
            return self.storages(str(key[2]), _TORCH_DTYPES[key[1].text], _shape(key[4:5])[0])
        return PickledObject("persistent", (key,))

    def get_extension(self, code: int) -> None:
        self.stack.append(_Name(f"extension {code}"))

    def _instantiate(self, kind: Any, arguments: Any) -> None:
        text = kind.text if isinstance(kind, _Name) else "unknown"
        if not isinstance(arguments, (tuple, list)):
            raise ValueError("a call has no arguments")
        builder = _BUILDERS.get(text)
        self.stack.append(builder(*arguments) if builder else PickledObject(text, tuple(arguments)))

    def _call(self) -> None:
        arguments = self.stack.pop()
        self._instantiate(self.stack.pop(), arguments)

    def _call_with_keywords(self) -> None:
        self.stack.pop()
        self._call()

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, np.ndarray):
            _fill(target, state)
            self._check_nesting(target)
        elif isinstance(target, PickledObject):
            target.state = state

    def _check_nesting(self, array: Array) -> None:
        """Freeing arrays that hold each other recurses in C."""
        if array.dtype.hasobject:
            inner = [item for item in array.flat if isinstance(item, np.ndarray)]
            depth = 1 + max((self.depths.setdefault(id(item), (0, item))[0] for item in inner), default=0)
            if depth > _DEEPEST_ARRAYS or id(array) in self.depths:
                raise ValueError("its arrays are nested too deep")
            self.depths[id(array)] = (depth, array)

    def _extend(self, items: list[Any]) -> None:
        target = self.stack[-1]
        list.extend(target.items if isinstance(target, PickledObject) else target, items)

    def _update(self, parts: list[Any]) -> None:
        target = self.stack[-1]
        pairs = zip(map(_key, parts[::2]), parts[1::2], strict=True)
        dict.update(target.entries if isinstance(target, PickledObject) else target, pairs)

    def _dict(self) -> None:
        parts = self.pop_mark()
        self.stack.append({})
        self._update(parts)

    def _list(self) -> None:
        items = self.pop_mark()
        self.stack.append(items)

    def _bytearray(self) -> None:
        (size_bytes,) = struct.unpack("<Q", self.read(8))
        self.stack.append(self.read(size_bytes))

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **pickle._Unpickler.dispatch,  # noqa: SLF001 (as above)
        pickle.REDUCE[0]: _call,
        pickle.NEWOBJ[0]: _call,
        pickle.NEWOBJ_EX[0]: _call_with_keywords,
        pickle.BUILD[0]: _build,
        pickle.APPEND[0]: lambda self: self._extend([self.stack.pop()]),
        pickle.APPENDS[0]: lambda self: self._extend(self.pop_mark()),
        pickle.SETITEM[0]: lambda self: self._update([self.stack.pop(-2), self.stack.pop()]),
        pickle.SETITEMS[0]: lambda self: self._update(self.pop_mark()),
        pickle.DICT[0]: _dict,
        # Sets become lists.
        pickle.EMPTY_SET[0]: lambda self: self.stack.append([]),
        pickle.ADDITEMS[0]: lambda self: self._extend(self.pop_mark()),
        pickle.FROZENSET[0]: _list,
        pickle.BYTEARRAY8[0]: _bytearray,
        pickle.READONLY_BUFFER[0]: lambda self: None,
    }
