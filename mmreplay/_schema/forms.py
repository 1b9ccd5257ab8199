"""The forms that a field's values can have: a fixed shape, text, or ragged.

A form knows how its values are held in memory. (How they lie on the disk is up to the field's kind, in
`_fields`.) Code that handles the values of any field calls `field.form`, and need not know which form that
is. To add a form, write a subclass of `ValueForm`, and return it from `form_for`.

While a batch is being made, values are *unpadded*. For a fixed shape, that is the array that the batch will
hold. For text and ragged values, it is an array of objects with one for each step: a `str`, or an array that
is never written to. Once all the steps of a batch are together, `to_batch` pads them to the longest.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from mmreplay._util.arrays import Array, as_array, cast_exactly, squeezed
from mmreplay._util.trees import Batch, Path, format_path
from mmreplay.errors import ArgumentError, ArgumentTypeError, MissingExtraError

MAX_ROW_BYTES = 1 << 30
MAX_TEXT_BYTES = 16 << 20
TEXT_DTYPE: np.dtype[Any] = np.dtype(str)

_GUESSED_BYTES = 256  # The size that is assumed for a text or ragged value, unless one item is larger.


class ValueForm(ABC):
    """The values of one shape and dtype, and what can be done with them. It never changes."""

    name: ClassVar[str]  # What messages call the form.
    has_fixed_shape: ClassVar[bool]  # Whether every value is an array of numbers of the field's shape.
    is_numeric: ClassVar[bool] = True  # Whether values are made of numbers, which `items` then returns.
    is_filterable: ClassVar[bool] = True  # Whether a filter can compare the unpadded values with a constant.

    # The shape and dtype that one step's value has in an unpadded array.
    unpadded_shape: tuple[int, ...] = ()
    unpadded_dtype: np.dtype[Any] = np.dtype(object)

    def __init__(self, shape: tuple[Any, ...], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype = shape, dtype
        self.item_shape = tuple(size for size in shape if size is not None)  # See `items`.
        self.item_bytes = math.prod(self.item_shape) * dtype.itemsize
        self.row_bytes = self.item_bytes if self.has_fixed_shape else max(self.item_bytes, _GUESSED_BYTES)

    @property
    def dtype_name(self) -> str:
        """The dtype, as output for people shows it."""
        return self.dtype.name

    def empty(self, leading: tuple[int, ...]) -> Array:
        """Allocate an unpadded array for steps that lie along the axes `leading`."""
        return np.empty(leading + self.unpadded_shape, self.unpadded_dtype)

    def items(self, values: Array) -> Array:
        """Return the numbers in some steps' unpadded values, as an array of shape (items, *item_shape).

        A value of a fixed shape is one item. A ragged value has as many items as it is long.
        """
        return values

    def default_rows(self, default: Any, count: int) -> Array:
        """Return a default for `count` steps as `conform` would: encoded, unless the shape is fixed."""
        return object_array([self.to_bytes("default", default)] * count).reshape(-1, 1)

    def can_share_batch(self, other: "ValueForm", may_cast: bool = False) -> bool:
        """Whether values of both forms can go into one array, either as they are or by way of `cast`."""
        is_castable = may_cast and self.is_numeric and other.is_numeric
        return self.shape == other.shape and (self.dtype == other.dtype or is_castable)

    @abstractmethod
    def cast(self, name: str, values: Array) -> Array:
        """Convert the unpadded values of a form that can share a batch with this one to this dtype.

        Floats may be rounded. Any other change raises an `ArgumentError` that calls the values `name`.
        """

    @abstractmethod
    def to_batch(self, values: Array) -> Any:
        """Return unpadded values as users get them in a batch."""

    @abstractmethod
    def zero(self) -> Any:
        """Return the value that stands for padding: zeros, or a value of length 0."""

    @abstractmethod
    def checked_default(self, default: Any) -> Array:
        """Return a user's default as a new array, which is the same for all ways of writing that default."""

    @abstractmethod
    def to_bytes(self, name: str, value: Any) -> bytes:
        """Return the bytes that are stored for a value or a default. Errors call the value `name`."""

    @abstractmethod
    def from_bytes(self, content: bytes) -> Any:
        """Undo `to_bytes`. Raise a `ValueError` if no value has those bytes."""


class FixedForm(ValueForm):
    """Arrays of numbers that all have the same shape."""

    name = "of a fixed shape"
    has_fixed_shape = True

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        super().__init__(shape, dtype)
        self.unpadded_shape, self.unpadded_dtype = shape, dtype

    def default_rows(self, default: Any, count: int) -> Array:
        return np.full((count, *self.shape), default, self.dtype)

    def cast(self, name: str, values: Array) -> Array:
        return cast_exactly(name, values, self.dtype)

    def to_batch(self, values: Array) -> Array:
        return values

    def zero(self) -> Array:
        return np.zeros(self.shape, self.dtype)

    def checked_default(self, default: Any) -> Array:
        array = self.cast("default", as_array("default", default))
        if array.size != 1 and squeezed(array.shape) != squeezed(self.shape):
            raise ArgumentError(f"default has shape {array.shape}; give a scalar or shape {self.shape}")
        # If all elements have the same bytes, keep one scalar, so that equal defaults are stored alike.
        elements = np.ascontiguousarray(array).reshape(-1, 1).view(np.uint8)
        return np.array(array.flat[0] if (elements == elements[0]).all() else array.reshape(self.shape))

    def to_bytes(self, name: str, value: Any) -> bytes:
        return np.asarray(value).tobytes()

    def from_bytes(self, content: bytes) -> Array:
        array = np.frombuffer(content, self.dtype)
        return array.reshape(self.shape if array.size > 1 else ())  # A default may be a scalar.


class TextForm(ValueForm):
    """Unicode text of any length. It is stored as UTF-8, and a batch has an array of `StringDType`."""

    name = dtype_name = "text"
    has_fixed_shape = False
    is_numeric = False

    def cast(self, name: str, values: Array) -> Array:
        return values

    def to_batch(self, values: Array) -> Array:
        if not hasattr(np.dtypes, "StringDType"):
            raise MissingExtraError('reading text needs a newer NumPy: pip install "numpy>=2"')
        return np.array(values.ravel().tolist(), np.dtypes.StringDType()).reshape(values.shape)

    def zero(self) -> str:
        return ""

    def checked_default(self, default: Any) -> Array:
        text = self.from_bytes(self.to_bytes("default", default))
        if text.endswith("\0"):  # NumPy would drop it from the array.
            raise ArgumentError("a default cannot end in NUL")
        return np.array(text, self.dtype)

    def to_bytes(self, name: str, value: Any) -> bytes:
        text = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
        if not isinstance(text, str):
            raise ArgumentTypeError(f"{name} must be text, not {value!r:.60}")
        try:
            content = text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(f"{name} is no Unicode text: {error!s:.200}") from None
        if len(content) > MAX_TEXT_BYTES:
            raise ArgumentError(f"{name} takes {len(content)} bytes, over the limit of {MAX_TEXT_BYTES}")
        return content

    def from_bytes(self, content: bytes) -> str:
        return content.decode()


class RaggedForm(ValueForm):
    """Arrays whose first axis has any length. A batch has their padded `"values"` and their `"lengths"`."""

    name = "ragged"
    has_fixed_shape = False
    is_filterable = False

    def items(self, values: Array) -> Array:
        return np.concatenate(values.tolist()) if len(values) else self.zero()

    def cast(self, name: str, values: Array) -> Array:
        arrays = [cast_exactly(name, value, self.dtype) for value in values.flat]
        return object_array(arrays).reshape(values.shape)

    def to_batch(self, values: Array) -> dict[str, Array]:
        arrays = values.ravel().tolist()
        lengths = np.fromiter(map(len, arrays), np.int64, len(arrays))
        padded = np.zeros((len(arrays), lengths.max(initial=0), *self.item_shape), self.dtype)
        for row, array in zip(padded, arrays, strict=True):
            row[: len(array)] = array
        padded = padded.reshape(values.shape + padded.shape[1:])
        return {"values": padded, "lengths": lengths.reshape(values.shape)}

    def zero(self) -> Array:
        return np.zeros((0, *self.item_shape), self.dtype)

    def checked_default(self, default: Any) -> Array:
        return np.array(self.from_bytes(self.to_bytes("default", default)))

    def to_bytes(self, name: str, value: Any) -> bytes:
        array = as_array(name, value)
        has_right_items = array.ndim > 0 and squeezed(array.shape[1:]) == squeezed(self.item_shape)
        if not has_right_items and array.shape != (0,):
            raise ArgumentError(f"{name} has shape {array.shape}, but the field's is {self.shape}")
        if array.size * self.dtype.itemsize > MAX_ROW_BYTES:
            raise ArgumentError(f"{name} has shape {array.shape}, over the limit of {MAX_ROW_BYTES} bytes")
        return cast_exactly(name, array, self.dtype).tobytes()

    def from_bytes(self, content: bytes) -> Array:
        return np.frombuffer(content, self.dtype).reshape(-1, *self.item_shape)


def form_for(shape: tuple[Any, ...], dtype: np.dtype[Any]) -> ValueForm:
    """Return the form of a field that has this shape and dtype."""
    if dtype.kind == "U":
        return TextForm(shape, dtype)
    return RaggedForm(shape, dtype) if None in shape else FixedForm(shape, dtype)


def object_array(items: list[Any]) -> Array:
    """Return a 1-D array that holds the items themselves, even if they are arrays of one shape."""
    return np.fromiter(items, object, len(items))


# The rest is for unpadded arrays whose field is not at hand, since a view computed them or a shard sent them.


def array_to_batch(path: Path, values: Array) -> Any:
    """Like `ValueForm.to_batch`, but infer the form from the values. Refuse values of several forms."""
    if not values.dtype.hasobject or not values.size:
        return values
    shapes_and_dtypes = {
        ((), TEXT_DTYPE) if isinstance(value, str) else ((None, *value.shape[1:]), value.dtype)
        for value in values.ravel().tolist()
    }
    if len(shapes_and_dtypes) > 1:
        name = format_path(path)
        raise ArgumentError(f"{name} differs between the tasks; name those that they share in fields=")
    return form_for(*shapes_and_dtypes.pop()).to_batch(values)


def arrays_to_batch(arrays: Batch, prefix: Path = ()) -> Batch:
    """Apply `array_to_batch` in place to each unpadded array of a nested dict, and return the dict."""
    for key, value in arrays.items():
        if isinstance(value, dict):
            arrays_to_batch(value, (*prefix, key))
        elif type(value) is np.ndarray and value.dtype.kind == "O":
            arrays[key] = array_to_batch((*prefix, key), value)
    return arrays


def resize_windows(windows: Array, length: int, filler: int = 0) -> Array:
    """Cut or extend unpadded values of shape (rows, steps, ...) to `length` steps a row.

    New steps get the number `filler`, or a text or ragged value of length 0.
    """
    if windows.shape[1] == length:
        return windows
    resized = np.empty((len(windows), length, *windows.shape[2:]), windows.dtype)
    # The slice [:0] of a string or an array is an empty one of the same type.
    resized.fill(windows.flat[0][:0] if windows.dtype.kind == "O" else filler)
    resized[:, : windows.shape[1]] = windows[:, :length]
    return resized
