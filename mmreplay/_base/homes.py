"""Giving public names their public address."""

from typing import Any


def adopt(namespace: dict[str, Any]) -> None:
    """Have pickles name this module for what it exports, so that private ones are free to move."""
    for name in namespace["__all__"]:
        if "._" in getattr(namespace[name], "__module__", ""):
            namespace[name].__module__ = namespace["__name__"]
