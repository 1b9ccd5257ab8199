"""One HTML page that shows what a buffer holds."""

from mmreplay.formats._report.page import write_report

__all__ = ["write_report"]
