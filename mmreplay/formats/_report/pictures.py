"""Charts as SVG, and film strips as PNG, both to stand inside a page."""

import base64
import math
import struct
import zlib

import numpy as np

from mmreplay._schema.fields import Field
from mmreplay._util.arrays import Array

_MOST_POINTS = 200
_BINS = 32
_FRAME_PIXELS = 128
_GAP_PIXELS = 2


def format_number(value: float) -> str:
    return f"{int(value):,}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def _scale(values: Array, low: float, high: float) -> Array:
    """Map `low` to 0 and `high` to 1. It works in halves, since the distance of two floats may overflow."""
    return (values / 2 - low / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else np.full(len(values), 0.5)


def trend(first_ids: Array, values: Array, title: str) -> str:
    """Chart a value of each episode: the means of runs of episodes, over the band between their extremes."""
    is_finite = np.isfinite(values)
    first_ids, values = first_ids[is_finite], values[is_finite].astype(float)
    if not len(values):
        return ""
    point_count = min(_MOST_POINTS, max(len(values) // 4, 30))
    starts = np.unique(np.linspace(0, len(values), point_count, endpoint=False).astype(int))
    counts = np.diff(starts, append=len(values))
    low, high = values.min(), values.max()
    # The plot goes from x = 64 to 510, and from y = 150 up to 10.
    mean_ids = np.add.reduceat(first_ids.astype(float), starts) / counts
    xs = 64 + 446 * _scale(mean_ids, first_ids[0], first_ids[-1])

    def points(ys: Array) -> list[str]:
        return [f"{x:.1f},{y:.1f}" for x, y in zip(xs, 150 - 140 * _scale(ys, low, high), strict=True)]

    means = points(np.add.reduceat(values / np.repeat(counts, counts), starts))
    band = points(np.maximum.reduceat(values, starts)) + points(np.minimum.reduceat(values, starts))[::-1]
    levels = [(10, high), (80, low / 2 + high / 2), (150, low)] if high > low else [(80, low)]
    grid = "".join(
        f'<path class="grid" d="M64 {y}H510"/>'
        f'<text x="58" y="{y + 4}" text-anchor="end">{format_number(value)}</text>'
        for y, value in levels
    )
    return (
        f'<figure><figcaption>{title}</figcaption><svg viewBox="0 0 520 175" role="img" aria-label="{title}">'
        f'{grid}<polygon class="band" points="{" ".join(band)}"/>'
        f'<polyline class="line" points="{" ".join([*means, means[-1]])}"/>'
        f'<text x="64" y="170">step {first_ids[0]:,}</text>'
        f'<text x="510" y="170" text-anchor="end">{first_ids[-1]:,}</text></svg></figure>'
    )


def histogram(values: Array, low: float, high: float, *, are_integers: bool) -> str:
    """Draw a small histogram. Integers in a short range get a bar each."""
    bins = int(high - low) + 1 if are_integers and high - low < _BINS else _BINS
    counts = np.bincount(np.clip(_scale(values, low, high) * bins, 0, bins - 1).astype(int), minlength=bins)
    width = 192 / max(bins, 8)
    bars = "".join(
        f'<rect x="{i * width:.1f}" y="{28 - height:.1f}" width="{width - 1:.1f}" height="{height:.1f}"/>'
        for i, height in enumerate(1 + 27 * counts / max(counts.max(), 1))
        if counts[i]
    )
    return f'<svg class="histogram" viewBox="0 0 192 28" role="img" aria-label="histogram">{bars}</svg>'


def looks_like_image(field: Field) -> bool:
    return field.form.has_fixed_shape and _as_frame(np.zeros(field.shape, bool), field) is not None


def _as_frame(value: Array, field: Field) -> Array | None:
    """Return a value as a small (height, width, 1 or 3) image, or None. A stack gives its newest frame."""
    if field.stack > 1:
        value = np.split(value, field.stack, field.stack_axis)[-1]
    value = value.squeeze()
    if value.ndim == 4:  # This is a stack of colour frames.
        value = value[-1]
    if value.ndim == 2 and (field.dtype.kind in "bu" or len(field.shape) > 2):
        value = value[..., None]
    if value.ndim != 3 or field.dtype.kind == "c":
        return None
    if value.shape[0] < value.shape[2]:  # The channels come first.
        value = value.transpose(1, 2, 0)
    height, width, channels = value.shape
    if min(height, width) < 8 or channels > 16:
        return None
    stride = math.ceil(max(height, width) / _FRAME_PIXELS)
    # The channels may be several frames, in colour or grey. The last of them is shown.
    return value[::stride, ::stride, -3:] if channels % 3 == 0 else value[::stride, ::stride, -1:]


def film_strip(values: Array, field: Field) -> str:
    """Return a data URL of a PNG that has the values of a field of images side by side."""
    frames = np.array([_as_frame(value, field) for value in values])
    if frames.dtype != np.uint8 or frames.max() < 16:  # It would not be visible as it is.
        floats = np.nan_to_num(frames.astype(float)).ravel()
        frames = (255 * _scale(floats, floats.min(), floats.max())).astype(np.uint8).reshape(frames.shape)
    with_gaps = np.pad(frames, ((0, 0), (0, 0), (0, _GAP_PIXELS), (0, 0)), constant_values=255)
    png = _encode_png(np.concatenate(with_gaps, axis=1)[:, :-_GAP_PIXELS])
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _encode_png(image: Array) -> bytes:
    """Encode grey or RGB bytes. The codecs need an extra, and a report must work without one."""
    height, width, channels = image.shape
    colour_type = 2 if channels == 3 else 0
    scanlines = np.pad(image.reshape(height, -1), ((0, 0), (1, 0)))  # Each begins with 0, for no filter.
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 8, colour_type, 0, 0, 0),
        b"IDAT": zlib.compress(scanlines.tobytes()),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )
