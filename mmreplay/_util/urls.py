"""Checking fsspec's URLs, and keeping their secrets out of messages and stored data."""

import os
import re
from typing import Any
from urllib.parse import unquote

from mmreplay.errors import ArgumentError, ArgumentTypeError

Url = str | os.PathLike[str]
"""A URL as a user gives it, or a local path in its place."""

# This matches the login in a URL, such as `user:password@`. A login usually ends at the last @ before the
# path. But a colon that no port follows begins a password, which may hold slashes. The login then ends at the
# last @ in the whole URL.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/:\[]*:(?!:|\d*/).*@|[^/]*@)", re.DOTALL)
# The query parameters by which S3, Google, Azure, CloudFront and others grant access. They name no file.
_GRANT = re.compile(
    r"x-(amz|goog|oss)-.*|.*(token|signature|secret|password|credential|accesskeyid|api[-_]?key).*|auth|jwt"
    r"|expires|policy|key-pair-id|googleaccessid|sig|s[eprstv]|sip|spr|srt|sk([estv]|[ot]id)",
    re.IGNORECASE,
)
# A URL that has been a pathlib.Path has one slash in the place of two.
_COLLAPSED = re.compile(r"(?:\w+::)*(s3a?|gs|gcs|az|abfs|hf|https?|s?ftp|ssh|file|memory):/(?!/)")


def checked_url(name: str, url: Any) -> str:
    """Return a user's path or URL as text. `name` is the argument's name, for the message."""
    if not isinstance(url, (str, os.PathLike)):
        raise ArgumentTypeError(f"{name} must be a path or a URL, not {redact_url(repr(url)):.60}")
    text = os.fsdecode(url)
    if not text or "\0" in text:
        raise ArgumentError(f"{name} must be a path or a URL, not {redact_url(text)!r}")
    refuse_collapsed_url(name, text)
    return text


def absolute_url(name: str, url: Any) -> str:
    """Do as `checked_url` does, and make a local path absolute, so that it needs no working directory."""
    text = checked_url(name, url)
    return text if "://" in text else os.path.abspath(os.path.expanduser(text))


def refuse_collapsed_url(name: str, text: str) -> None:
    """Refuse a URL that has lost a slash. It would name a local folder, with any password in the name."""
    if collapsed := _COLLAPSED.match(text):
        raise ArgumentError(
            f"{name} begins with {collapsed[0]!r}, as a URL does once it has been a pathlib.Path; give a URL "
            f"as a str with {collapsed[1]}://, or a local folder of that name by its absolute path"
        )


def protocols(url: str) -> list[str]:
    """Return a URL's protocols, the outermost first: a chained URL has several. A local path has "file"."""
    if "://" not in url or url.startswith("file://"):
        return ["file"]
    # The links of a chain are joined by "::". Each is a URL, or a bare protocol such as `simplecache`.
    links = (re.match(r"([\w+.-]+)://|([a-z]+)$", link) for link in redact_url(url).split("::"))
    return [(link[1] or link[2]) if link else "file" for link in links]


def redact_url(url: str) -> str:
    """Return a URL without its login and its query, which may hold a signature."""
    return _CREDENTIALS.sub("", url).partition("?")[0] if "://" in url else url


def url_identity(url: str) -> str:
    """Return the URL without its login or signature, but with the parameters that may choose a file.

    One of those may be a secret of an unknown kind, so the result may be hashed, but never shown or stored.
    """
    parameters = _CREDENTIALS.sub("", url).partition("?")[2].split("&")
    kept = sorted(pair for pair in parameters if pair and not _GRANT.fullmatch(pair.partition("=")[0]))
    return f"{redact_url(url)}?{'&'.join(kept)}" if kept else redact_url(url)


def redact_message(message: str, url: str = "") -> str:
    """Return the message with each URL redacted, and without the login of `url` wherever that is quoted."""
    for login in _CREDENTIALS.findall(url):
        message = message.replace(login, "").replace(unquote(login), "")
    # A URL in a message ends at white space, without any closing quote, bracket or comma before that.
    return re.sub(r"\w+://\S*[^\s'\")>,]", lambda match: redact_url(match[0]), message)


def hides_separator(url: str) -> bool:
    """Return whether a URL's password holds one of the characters by which a URL is split."""
    return any(re.search(r"[/?#\[\]]|::", part) for part in _CREDENTIALS.findall(url))
