"""The kernel's checksum, for the layers that may not import the kernel."""

from mmreplay._kernel import core


def checksum(content: bytes) -> int:
    """Return the CRC-32C of the bytes."""
    return core.crc32c(content)
