"""One HTML page that shows what a buffer holds."""

from mmreplay.report.page import write_report

__all__ = ["write_report"]
