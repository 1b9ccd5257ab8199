"""Warning once of data that may not mean what its author thinks."""

import inspect
import warnings
from collections.abc import Hashable, Mapping

from mmreplay.errors import DataWarning


class Notices:
    """What one open buffer has said about one task. Safe between threads."""

    def __init__(self, task_name: str) -> None:
        self.task_name = task_name
        self.told: set[Hashable] = set()

    def tell(self, findings: Mapping[Hashable, str]) -> None:
        """One warning for all those that are new. If warnings are errors, they stay new."""
        if new := {key: text for key, text in findings.items() if key not in self.told}:
            self.told.update(new)
            try:
                warn(f"task {self.task_name!r}: {' '.join(new.values())}")
            except DataWarning:
                self.told.difference_update(new)
                raise


def warn(message: str) -> None:
    """At the line of the program that called the library."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "mmreplay":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DataWarning, stacklevel=level)
