"""Time limits for web servers, in the terms of aiohttp, which fsspec uses for them."""

from collections.abc import Mapping
from typing import Any

import aiohttp

_TIMEOUT_S = 30


def options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options by which a request fails when the server falls silent, and only then.

    aiohttp would end each request after five minutes in all. A `ClientTimeout` of the user's is kept.
    """
    client = dict(given.get("client_kwargs") or {})
    timeout = given.get("timeout") or client.get("timeout") or _TIMEOUT_S
    if not isinstance(timeout, aiohttp.ClientTimeout):
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=timeout, sock_read=timeout)
    return {"client_kwargs": client | {"timeout": timeout}}
