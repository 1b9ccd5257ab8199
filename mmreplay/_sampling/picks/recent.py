"""The pick of each task's newest steps."""

from dataclasses import dataclass

from mmreplay._sampling.picks.independent import Uniform
from mmreplay._util.arguments import whole_number


@dataclass(frozen=True)
class Recent(Uniform):
    """A pick that draws uniformly from each task's newest steps.

    A window or an episode is among them if its first step is.

    Args:
        k: The number of newest steps to draw from.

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
