"""The text of fsspec's URLs."""

import os
import re
from typing import Any

from mmreplay.errors import ArgumentError, ArgumentTypeError

# Up to the last @ before the path or, if a colon is followed by no port, up to the last of all.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/:\[]*:(?!:|\d*/).*@|[^/]*@)", re.DOTALL)


def checked_url(name: str, url: Any) -> str:
    if not isinstance(url, (str, os.PathLike)):
        raise ArgumentTypeError(f"{name} must be a path or a URL, not {shown(repr(url)):.60}")
    text = os.fsdecode(url)
    if not text or "\0" in text:
        raise ArgumentError(f"{name} must be a path or a URL, not {shown(text)!r}")
    return text


def protocols(url: str) -> list[str]:
    """Of a chained URL, the outermost first."""
    if "://" not in url or url.startswith("file://"):
        return ["file"]
    links = (re.match(r"([\w+.-]+)://|([a-z]+)$", link) for link in shown(url).split("::"))
    return [(link[1] or link[2]) if link else "file" for link in links]


def shown(url: str) -> str:
    """Without a password or a signature."""
    return _CREDENTIALS.sub("", url).partition("?")[0] if "://" in url else url


def scrubbed(message: str) -> str:
    """With each URL in it as `shown`."""
    return re.sub(r"\w+://\S+", lambda url: shown(url[0]), message)


def hides_separator(url: str) -> bool:
    """Whether its password has a character by which a URL is split."""
    return any(re.search(r"[/?#\[\]]|::", part) for part in _CREDENTIALS.findall(url))
