"""Options that several commands take."""

import json
from typing import Any

import click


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
