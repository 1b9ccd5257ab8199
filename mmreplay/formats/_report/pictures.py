"""Charts as SVG, and film strips as PNG, both to stand inside a page."""

import base64
import struct
import zlib

import numpy as np

from mmreplay._schema.fields import Field
from mmreplay._util.arrays import Array

_POINTS = 200
_BINS = 32
_FRAME_PIXELS = 128


def number(value: float) -> str:
    return f"{int(value):,}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def _scaled(values: Array, low: float, high: float) -> Array:
    """From 0 to 1. In halves, since the distance between two floats may be none."""
    return (values / 2 - low / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else np.full(len(values), 0.5)


def trend(steps: Array, values: Array, title: str) -> str:
    """The mean of each run of episodes, over the band from their least to their greatest."""
    steps, values = steps[finite := np.isfinite(values)], values[finite].astype(float)
    if not len(values):
        return ""
    starts = np.unique(
        np.linspace(0, len(values), min(_POINTS, max(len(values) // 4, 30)), False).astype(int)
    )
    counts, low, high = np.diff(starts, append=len(values)), values.min(), values.max()
    xs = 64 + 446 * _scaled(np.add.reduceat(steps / 1, starts) / counts, steps[0], steps[-1])

    def points(ys: Array) -> list[str]:
        return [f"{x:.1f},{y:.1f}" for x, y in zip(xs, 150 - 140 * _scaled(ys, low, high), strict=True)]

    means = points(np.add.reduceat(values / np.repeat(counts, counts), starts))
    band = points(np.maximum.reduceat(values, starts)) + points(np.minimum.reduceat(values, starts))[::-1]
    levels = [(10, high), (80, low / 2 + high / 2), (150, low)] if high > low else [(80, low)]
    grid = "".join(
        f'<path class="grid" d="M64 {y}H510"/>'
        f'<text x="58" y="{y + 4}" text-anchor="end">{number(value)}</text>'
        for y, value in levels
    )
    return (
        f'<figure><figcaption>{title}</figcaption><svg viewBox="0 0 520 175" role="img" aria-label="{title}">'
        f'{grid}<polygon class="band" points="{" ".join(band)}"/>'
        f'<polyline class="line" points="{" ".join([*means, means[-1]])}"/>'
        f'<text x="64" y="170">step {steps[0]:,}</text>'
        f'<text x="510" y="170" text-anchor="end">{steps[-1]:,}</text></svg></figure>'
    )


def histogram(values: Array, low: float, high: float, is_whole: bool) -> str:
    bins = int(high - low) + 1 if is_whole and high - low < _BINS else _BINS
    counts = np.bincount(np.clip(_scaled(values, low, high) * bins, 0, bins - 1).astype(int), minlength=bins)
    width = 192 / max(bins, 8)
    bars = "".join(
        f'<rect x="{i * width:.1f}" y="{28 - height:.1f}" width="{width - 1:.1f}" height="{height:.1f}"/>'
        for i, height in enumerate(np.where(counts, 1 + 27 * counts / max(counts.max(), 1), 0))
        if height
    )
    return f'<svg class="histogram" viewBox="0 0 192 28" role="img" aria-label="histogram">{bars}</svg>'


def picture(value: Array, field: Field) -> Array | None:
    """(height, width, 1 or 3) of a value that looks like an image; of a stack, the newest frame."""
    if field.stack > 1:
        value = np.split(value, field.stack, field.stack_axis)[-1]
    value = value.squeeze()
    value = value[-1] if value.ndim == 4 else value
    if value.ndim == 2 and (field.dtype.kind in "bu" or len(field.shape) > 2):
        value = value[..., None]
    if value.ndim != 3 or field.dtype.kind == "c":
        return None
    value = value.transpose(1, 2, 0) if value.shape[0] < value.shape[2] else value
    if min(value.shape[:2]) < 8 or value.shape[2] > 16:
        return None
    value = value[..., -3:] if value.shape[2] % 3 == 0 else value[..., -1:]
    stride = -(-max(value.shape[:2]) // _FRAME_PIXELS)
    return value[::stride, ::stride]


def film_strip(frames: list[Array]) -> str:
    """As a data URL."""
    strip = np.stack(frames)
    if strip.dtype != np.uint8 or strip.max() < 16:
        values = np.nan_to_num(strip.astype(float)).ravel()
        strip = (255 * _scaled(values, values.min(), values.max())).astype(np.uint8).reshape(strip.shape)
    image = np.concatenate(np.pad(strip, ((0, 0), (0, 0), (0, 2), (0, 0)), constant_values=255), axis=1)[
        :, :-2
    ]
    height, width, channels = image.shape
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 8, 2 * (channels == 3), 0, 0, 0),
        b"IDAT": zlib.compress(np.pad(image.reshape(height, -1), ((0, 0), (1, 0))).tobytes()),
        b"IEND": b"",
    }
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
