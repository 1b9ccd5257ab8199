"""The options that several commands take."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import click

from mmreplay._codecs import canonical_codec
from mmreplay.errors import ArgumentError

_F = TypeVar("_F", bound=Callable[..., Any])


def _parse_pairs(_: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    """Turn the values of a repeated KEY=VALUE option into a dict."""
    # The key must not be empty, so a leading "=" does not count.
    if not all("=" in value.lstrip("=") for value in values):
        raise click.BadParameter(f"write it as {parameter.metavar}")
    pairs: dict[str, str] = {}
    for key, value in (pair.split("=", 1) for pair in values):
        if pairs.setdefault(key, value) != value:
            raise click.BadParameter(f"{key!r:.60} is given twice, with different values")
    return pairs


def _parse_json_pairs(
    context: click.Context, parameter: click.Parameter, values: tuple[str, ...]
) -> dict[str, Any]:
    """Do as `_parse_pairs` does, and decode each value that is valid JSON."""
    options = _parse_pairs(context, parameter, values)
    for key, text in options.items():
        with suppress(ValueError):
            options[key] = json.loads(text)
    return options


flag_option = partial(click.option, is_flag=True)
pairs_option = partial(click.option, multiple=True, callback=_parse_pairs)
"""Makes an option that is given as KEY=VALUE, any number of times. The command gets a dict of text."""

task_option = click.option("--task", help="The task's name. It is needed if the buffer has several.")
json_option = flag_option("--json", "as_json", help="Print JSON, for programs.")
storage_option = pairs_option(
    "--storage-option",
    "storage_options",
    metavar="KEY=VALUE",
    callback=_parse_json_pairs,
    help="An option for fsspec, such as endpoint_url=... VALUE is JSON or text. May be repeated.",
)


def codec_option(help: str, *keywords: str) -> Callable[[_F], _F]:
    """Return the option `--codec`. It accepts a codec's name, or one of `keywords`, which stays text."""
    names = ", ".join(["zstd", "lz4", "png", "jpeg", "jpeg:QUALITY", *keywords])

    def parse(_: click.Context, __: click.Parameter, text: str | None) -> Any:
        try:
            return text if text is None or text in keywords else canonical_codec(text)
        except ArgumentError:
            message = f"{text!r:.60} is none of {names}, with a quality from 1 to 100"
            raise click.BadParameter(message) from None

    return click.option("--codec", metavar="CODEC", callback=parse, help=f"{help} One of {names}.")
