"""Options that several commands take."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import click

from mmreplay._codecs.registry import canonical_codec
from mmreplay.errors import ArgumentError

_F = TypeVar("_F", bound=Callable[..., Any])


def pairs(_: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    """A callback for a repeated KEY=VALUE option."""
    if not all("=" in value.lstrip("=") for value in values):
        raise click.BadParameter(f"write it as {parameter.metavar}")
    return {key: value for key, _, value in (pair.partition("=") for pair in values)}


def _decoded(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, text in pairs(context, parameter, values).items():
        try:
            options[key] = json.loads(text)
        except ValueError:
            options[key] = text
    return options


storage_options = click.option(
    "--storage-option",
    "storage_options",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_decoded,
    help="For fsspec, such as endpoint_url=...; VALUE is JSON or text. May be repeated.",
)


def codec(help: str, *more: str) -> Callable[[_F], _F]:
    def checked(_: click.Context, __: click.Parameter, text: str | None) -> Any:
        try:
            return text if text is None or text in more else canonical_codec(text)
        except ArgumentError:
            raise click.BadParameter(
                f"{text!r:.60} is none of {names}, with a quality from 1 to 100"
            ) from None

    names = ", ".join(["zstd", "lz4", "png", "jpeg", "jpeg:QUALITY", *more])
    return click.option("--codec", metavar="CODEC", callback=checked, help=f"{help} One of {names}.")
