"""`Reservoir` and `Best`: what a full task keeps, if that is not its newest steps.

Both give each *offer*, which is an episode or a step, a score. The task holds the offers with the highest.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from mmreplay._util.arguments import checked_flag
from mmreplay._util.classes import PicklesByPublicName
from mmreplay._util.trees import Path, field_path
from mmreplay.errors import ArgumentError, ArgumentTypeError

Unit = Literal["episode", "step"]


@dataclass(frozen=True, kw_only=True)
class Reservoir(metaclass=PicklesByPublicName):
    """Has a task hold an even sample of all the episodes that were ever offered to it.

    Pass it to `Buffer.task` as `keep`. The sample covers all writers and all runs. The seed of the buffer
    that creates the task decides which offers are held.

    Args:
        unit: With "step", the sample is of single steps. Such a task has no episodes and no windows.

    Examples:
        >>> memory = buffer.task("memory", 100, keep=mr.Reservoir(unit="step"))
        >>> ids = memory.extend(obs=np.arange(10_000))
        >>> len(memory), memory.offered
        (100, 10000)
    """

    unit: Unit = "episode"

    def __post_init__(self) -> None:
        _check_unit(self.unit)


@dataclass(frozen=True)
class Best(metaclass=PicklesByPublicName):
    """Has a task hold the best of all the episodes that were ever offered to it.

    Pass it to `Buffer.task` as `keep`. An episode's score is fixed when it is offered. Of equal scores the
    older wins, and NaN is the worst.

    Args:
        by: The column "returns", "lengths" or "terminated" of `episodes()`. Or it is the name of a field that
            holds one number, whose value in the episode's last step counts.
        lowest: Whether lower scores are better.
        unit: With "step", it holds the best single steps, by a field. Such a task has no episodes and no
            windows.

    Examples:
        >>> best = buffer.task("best", 4, keep=mr.Best("returns"))
        >>> ids = best.extend(rewards=[1, 1, 5, 5, 3, 3], terminals=[0, 1, 0, 1, 0, 1])
        >>> best.episodes()["returns"]
        array([10.,  6.])
    """

    by: str | Path = "returns"
    _: KW_ONLY
    lowest: bool = False
    unit: Unit = "episode"

    def __post_init__(self) -> None:
        path = field_path(self.by)
        object.__setattr__(self, "by", path[0] if len(path) == 1 else path)
        object.__setattr__(self, "lowest", checked_flag("lowest", self.lowest))
        _check_unit(self.unit)


Keep = Reservoir | Best


def checked_keep(keep: object) -> Keep | None:
    if keep is None or isinstance(keep, Keep):
        return keep
    raise ArgumentTypeError(f'keep must be mr.Reservoir() or mr.Best("returns"), not {keep!r:.60}')


def _check_unit(unit: object) -> None:
    if unit not in ("episode", "step"):
        raise ArgumentError(f'unit must be "episode" or "step", not {unit!r:.60}')
