"""`Throttle`: how many rows an iterator with a `replay_ratio` may have drawn, also across rewinds.

A rewind takes steps back, and with them the rows that they have paid for. So an iterator is as far behind the
writers after a rewind as it was before.
"""

from collections.abc import Callable, Hashable

StepCounter = Callable[[], tuple[int, int]]
"""A function that returns (the number of steps that were evicted, the number that were ever added).

If it can, it goes on counting the steps that a rewind has taken back since its first call.
"""


class Rewound(Exception):
    """The source has been rewound, so the caller must go on with `Throttle.after_rewind`."""


class Throttle:
    """The limit on the rows that are drawn within one timeline."""

    def __init__(
        self,
        new_counter: Callable[[], StepCounter],
        timeline: Callable[[], Hashable],
        ratio: float,
        tolerance: float,
    ) -> None:
        self._new_counter, self._timeline = new_counter, timeline
        self._ratio, self._tolerance = ratio, tolerance
        while True:
            self._first_timeline, self._count = timeline(), new_counter()
            evicted, self.added = self._count()  # `added` is the highest count so far.
            if not self.is_out_of_date():
                break
        # Evicted steps earn no batches. Otherwise a resumed run would go unthrottled for a long time.
        self.forfeited_rows = int(ratio * evicted)

    def is_out_of_date(self) -> bool:
        """Return whether the source has been rewound since this object was made."""
        return self._timeline() != self._first_timeline

    def allows(self, rows: int) -> bool:
        """Return whether that many rows may have been drawn by now. Raise `Rewound` if it cannot tell."""
        _, added = self._count()
        if added < self.added and self.is_out_of_date():
            raise Rewound
        self.added = max(added, self.added)
        return rows <= self._ratio * added + self._tolerance

    def renewed(self) -> "Throttle":
        """Return the throttle for the present timeline."""
        return Throttle(self._new_counter, self._timeline, self._ratio, self._tolerance)

    def after_rewind(self, rows: int) -> tuple["Throttle", int]:
        """Return the throttle for the present timeline, and how many of the rows drawn count in it."""
        renewed = self.renewed()
        taken_back = max(self._count()[1], self.added, renewed.added) - renewed.added
        return renewed, max(rows - round(self._ratio * taken_back), renewed.forfeited_rows)
