"""Text that comes from files, and is shown to people."""


def printable(text: str) -> str:
    """Escape the control characters in a text. Names come from files, and must not steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
