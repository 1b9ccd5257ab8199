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

_MAX_ARRAY_NESTING = 32
_TORCH_DTYPES = {
    f"torch.{name}Storage": np.dtype(code)
    for name, code in zip("Double Float Half Long Int Short Char Byte Bool".split(), "dfeqihbB?", strict=True)  # noqa: SIM905
}
_DTYPE_CODE = re.compile(r"[biufcSUO]\d{1,6}", re.ASCII)  # Such as "f4", "U12" or "O8".
# Nothing is run in any case. But a file that names these is no data set, and its user should know.
# Most modules are not refused as a whole, since they also have harmless classes, such as `os.stat_result`.
_HOSTILE = re.compile(
    r"(os|posix|nt)\.(system|popen|fork.*|(posix_)?spawn.*|exec.*|kill.*|remove.*|unlink|rmdir|rename.*|replace)"
    r"|subprocess\.(Popen|run|call|check_.*|get.*output)|shutil\.(rmtree|move|copy.*)"
    r"|socket\.(socket|create_.*)|importlib\.(import_module|__import__)|ctypes\.(CDLL|PyDLL)"
    r"|(commands|pty|runpy|webbrowser)\..*|builtins\.(eval|exec|execfile|compile|open|__import__)"
)


@dataclass(eq=False, repr=False)
class PickledObject:
    """Stands for an instance of a class, or the result of a call, that was not rebuilt.

    Attributes:
        kind: The full name of the class or function, such as "collections.Counter".
        arguments: What it would have been called with.
        state: What the object's `__setstate__` would have been given.
        items: What would have been appended to the object, as to a list.
        mapping: What would have been assigned to its keys, as in a dict.
    """

    kind: str
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    mapping: dict[Any, Any] = field(default_factory=dict)

    @property
    def attributes(self) -> dict[Any, Any]:
        """The entries of its `mapping`, and the attributes that its state would have set."""
        parts = self.state if isinstance(self.state, tuple) else (self.state,)
        return self.mapping | {k: v for part in parts if isinstance(part, dict) for k, v in part.items()}

    def __repr__(self) -> str:
        return f"<{self.kind}>"


@dataclass(eq=False, frozen=True)
class LargeTorchStorage:
    """A storage of PyTorch that is too large to read whole."""

    # This makes a tensor from an offset, a shape and strides, all of which count elements.
    make_tensor: Callable[[int, tuple[int, ...], tuple[int, ...]], Any]


@dataclass(eq=False, frozen=True)
class _GlobalName:
    """Stands for a class or function that a pickle names, in place of importing it."""

    text: str


StorageLoader = Callable[[str, np.dtype[Any], int], Any]
"""Takes a key, a dtype and a count, and returns the values that PyTorch has stored beside a pickle."""


def unpickle(file: IO[bytes], where: object, load_storage: StorageLoader | None = None) -> Any:
    """Read the next pickle in the file, without running any of its code."""
    return _InertUnpickler(file, where, load_storage).load()


def _build_dtype(pickled: Any) -> np.dtype[Any] | None:
    """Return the dtype that was pickled, or None if it holds neither numbers, text nor objects."""
    if not isinstance(pickled, PickledObject) or pickled.kind != "numpy.dtype":
        raise ValueError("an array has no dtype")
    code, order = pickled.arguments[0], pickled.state[1]
    if not isinstance(code, str) or not _DTYPE_CODE.fullmatch(code) or order not in ("<", ">", "|", "="):
        return None
    return np.dtype(object if code[0] == "O" else order + code)


def _checked_bytes(data: Any) -> bytes | bytearray:
    if not isinstance(data, (str, bytes, bytearray)):
        raise ValueError("an array has no data")
    return data.encode("latin-1") if isinstance(data, str) else data  # Python 2 wrote text.


def _checked_shape(shape: Any) -> tuple[int, ...]:
    """Return a tuple of sizes, strides or offsets, if it is short and holds only integers from 0 up."""
    if not isinstance(shape, tuple) or len(shape) > 32 or not all(type(n) is int and n >= 0 for n in shape):
        raise ValueError("an array has no shape")
    return shape


def _build_array(data: Any, pickled_dtype: Any, shape: Any, order: Any = "C", axes: Any = None) -> Any:
    dtype = _build_dtype(pickled_dtype)
    if dtype is None or dtype.hasobject:
        return PickledObject("numpy.ndarray")
    flat = np.frombuffer(_checked_bytes(data), dtype)
    array = flat.reshape(_checked_shape(shape), order="F" if order == "F" else "C")
    return array if axes is None else array.transpose(_checked_shape(axes))


def _build_scalar(pickled_dtype: Any, data: Any = b"") -> Any:
    dtype = _build_dtype(pickled_dtype)
    if dtype is not None and dtype.itemsize == 0:
        return ""
    value = _build_array(data, pickled_dtype, ())
    return value[()] if isinstance(value, np.ndarray) else value


def _fill_array(array: Array, state: Any) -> None:
    """Check a pickled state, and give it to the empty array that was built for it."""
    shape, pickled_dtype, fortran, data = state[-4:]
    dtype = _build_dtype(pickled_dtype)
    count = math.prod(_checked_shape(shape))
    if array.size or array.base is not None:
        raise ValueError("an array is filled twice")
    if dtype is None:
        shape, dtype, data = (), np.dtype(object), [PickledObject("numpy.ndarray")]
    elif dtype.hasobject:
        if type(data) is not list or len(data) != count:
            raise ValueError("an array has the wrong number of objects")
    else:
        data = bytes(_checked_bytes(data))
        if len(data) != count * dtype.itemsize:
            raise ValueError("an array has the wrong number of bytes")
    checked: Any = (1, shape, dtype, isinstance(fortran, int) and bool(fortran), data)
    array.__setstate__(checked)


def _build_torch_storage(content: Any) -> Array:
    """Read a storage that lies inside a pickle, in the layout that `pickles.read_old_torch` describes."""
    file = io.BytesIO(_checked_bytes(content))
    pickles = [unpickle(file, "a tensor") for _ in range(5)]
    _, kind, _, _, count, *_ = pickles[3].arguments[0]
    return np.frombuffer(file.read()[8:], _TORCH_DTYPES[kind.text], count)


def _build_tensor(storage: Any, offset: Any, shape: Any, strides: Any, *_: Any) -> Any:
    """Return a view of a storage. `offset` and `strides` count elements."""
    is_array = isinstance(storage, np.ndarray) and not storage.dtype.hasobject and storage.size
    if not is_array and not isinstance(storage, LargeTorchStorage):
        return PickledObject("torch.Tensor")
    (offset,) = _checked_shape((offset,))
    shape, strides = _checked_shape(shape), _checked_shape(strides)
    if isinstance(storage, LargeTorchStorage):
        return storage.make_tensor(offset, shape, strides)
    size = storage.itemsize
    # NumPy checks that all of it lies within the buffer.
    return np.ndarray(shape, storage.dtype, storage, offset * size, tuple(step * size for step in strides))


def _build_list(items: Any = (), *_: Any) -> list[Any]:
    return list(items) if isinstance(items, (list, tuple)) else []


def _safe_key(key: Any) -> Any:
    """Return a key that is safe to hash. Hashing nested tuples recurses in C, so those are wrapped."""
    if isinstance(key, tuple) and any(isinstance(part, tuple) for part in key):
        return PickledObject("builtins.tuple", key)
    return key


def _build_object(kind: Any, _base: Any = None, content: Any = None) -> PickledObject:
    """Stand in for an instance that an old protocol pickled. For a named tuple, `content` has its values."""
    return PickledObject(kind.text, content if isinstance(content, tuple) else ())


# When a pickle calls one of these names, our own function is called in its place.
_BUILDERS: dict[str, Callable[..., Any]] = {
    "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0, np.int8),
    "numpy.core.multiarray.scalar": _build_scalar,
    "numpy.core.numeric._frombuffer": _build_array,
    "torch.storage._load_from_bytes": _build_torch_storage,
    "torch._utils._rebuild_tensor_v2": _build_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "_codecs.encode": lambda text, *_: _checked_bytes(text),
    **dict.fromkeys(["builtins.bytes", "builtins.bytearray"], lambda data=b"", *_: _checked_bytes(data)),
    **dict.fromkeys(["builtins.list", "builtins.set", "builtins.frozenset"], _build_list),
    "collections.deque": _build_list,
    "collections.OrderedDict": lambda *parts: {_safe_key(key): value for key, value in _build_list(*parts)},
    "collections.defaultdict": lambda *_: {},
    "copyreg._reconstructor": _build_object,
}
_MODULES_RENAMED = {"__builtin__": "builtins", "copy_reg": "copyreg"}


class _InertUnpickler(pickle._Unpickler):  # noqa: SLF001 (the public one, in C, has no hooks for opcodes)
    """Python's own unpickler, with every opcode replaced that could call, hash or allocate something."""

    stack: list[Any]
    read: Callable[[int], bytes]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, file: IO[bytes], where: object, load_storage: StorageLoader | None) -> None:
        bounded = SimpleNamespace(read=partial(read_up_to, file), readline=file.readline)
        super().__init__(bounded, encoding="latin-1")
        self.where, self.load_storage = where, load_storage
        # This has each array's depth of nesting by its `id`. It holds the array, so that no id is reused.
        self.depths: dict[int, tuple[int, Array]] = {}

    def find_class(self, module: str, name: str) -> _GlobalName:
        text = f"{_MODULES_RENAMED.get(module, module).replace('numpy._core', 'numpy.core')}.{name}"
        if _HOSTILE.fullmatch(text):
            raise FormatError(f"{self.where} is a pickle that asks to run {text:.80}; nothing was run")
        return _GlobalName(text)

    def persistent_load(self, key: Any) -> Any:
        """Resolve a reference to data outside the pickle. PyTorch refers to its storages in this way."""
        load = self.load_storage
        if load and isinstance(key, tuple) and key[0] == "storage" and key[1].text in _TORCH_DTYPES:
            return load(str(key[2]), _TORCH_DTYPES[key[1].text], _checked_shape(key[4:5])[0])
        return PickledObject("persistent", (key,))

    def get_extension(self, code: int) -> None:
        self.stack.append(_GlobalName(f"extension {code}"))

    def _instantiate(self, kind: Any, arguments: Any) -> None:
        """Push what stands for the result of calling `kind`."""
        text = kind.text if isinstance(kind, _GlobalName) else "unknown"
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

    def _set_state(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, np.ndarray):
            _fill_array(target, state)
            self._check_nesting(target)
        elif isinstance(target, PickledObject):
            target.state = state

    def _check_nesting(self, array: Array) -> None:
        """Refuse arrays that hold each other too deeply, since freeing them recurses in C."""
        if array.dtype.hasobject:
            inner = [item for item in array.flat if isinstance(item, np.ndarray)]
            depth = 1 + max((self.depths.setdefault(id(item), (0, item))[0] for item in inner), default=0)
            if depth > _MAX_ARRAY_NESTING or id(array) in self.depths:
                raise ValueError("its arrays are nested too deep")
            self.depths[id(array)] = (depth, array)

    def _extend(self, items: list[Any]) -> None:
        target = self.stack[-1]
        list.extend(target.items if isinstance(target, PickledObject) else target, items)

    def _update(self, parts: list[Any]) -> None:
        """Add entries to the dict on top of the stack. In `parts`, keys and values alternate."""
        target = self.stack[-1]
        pairs = zip(map(_safe_key, parts[::2]), parts[1::2], strict=True)
        dict.update(target.mapping if isinstance(target, PickledObject) else target, pairs)

    def _load_dict(self) -> None:
        parts = self.pop_mark()
        self.stack.append({})
        self._update(parts)

    def _load_bytearray(self) -> None:
        (size_bytes,) = struct.unpack("<Q", self.read(8))
        self.stack.append(self.read(size_bytes))

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **pickle._Unpickler.dispatch,  # noqa: SLF001 (as above)
        pickle.REDUCE[0]: _call,
        pickle.NEWOBJ[0]: _call,
        pickle.NEWOBJ_EX[0]: _call_with_keywords,
        pickle.BUILD[0]: _set_state,
        pickle.APPEND[0]: lambda self: self._extend([self.stack.pop()]),
        pickle.APPENDS[0]: lambda self: self._extend(self.pop_mark()),
        pickle.SETITEM[0]: lambda self: self._update([self.stack.pop(-2), self.stack.pop()]),
        pickle.SETITEMS[0]: lambda self: self._update(self.pop_mark()),
        pickle.DICT[0]: _load_dict,
        # Sets become lists.
        pickle.EMPTY_SET[0]: lambda self: self.stack.append([]),
        pickle.ADDITEMS[0]: lambda self: self._extend(self.pop_mark()),
        pickle.FROZENSET[0]: pickle._Unpickler.dispatch[pickle.LIST[0]],  # noqa: SLF001 (as above)
        pickle.BYTEARRAY8[0]: _load_bytearray,
        pickle.READONLY_BUFFER[0]: lambda self: None,
    }
