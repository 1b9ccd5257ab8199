"""The pick of each task's newest steps."""

from dataclasses import dataclass

from mmreplay._sampling.picks.pick import Pick
from mmreplay._util.arguments import whole_number


@dataclass(frozen=True)
class Recent(Pick):
    """A pick that is uniform over each task's newest steps. A window or episode counts by its first step.

    Args:
        k: How many of the newest steps.

    Examples:
        >>> task.sample(3, pick=mr.Recent(1))["ids"].tolist()
        [99, 99, 99]
    """

    k: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", whole_number("k", self.k, 1))

    @property
    def newest(self) -> int:
        return self.k
