"""`ResumableRecorder`: lets a wrapper that records an environment be saved and restored along with it."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, ClassVar

from mmreplay.errors import ArgumentError


class ResumableRecorder:
    """The base of the recorders, which remember things such as the last observation between two steps."""

    _REMEMBERED: ClassVar[tuple[str, ...]]  # The names of the attributes that hold them.

    @property
    def recorder_state(self) -> dict[str, Any]:
        """A copy of what the wrapper remembers between two steps, such as the last observation.

        Save it with the environment's own state. When you restore that, set this too and do not call `reset`.
        """
        return {name.removeprefix("_"): deepcopy(getattr(self, name)) for name in self._REMEMBERED}

    @recorder_state.setter
    def recorder_state(self, state: dict[str, Any]) -> None:
        names = {name.removeprefix("_"): name for name in self._REMEMBERED}
        if not isinstance(state, Mapping) or state.keys() != names.keys():
            raise ArgumentError(
                f"recorder_state must be a value read from a {type(self).__name__}, not {state!r:.60}"
            )
        for key, value in deepcopy(dict(state)).items():
            setattr(self, names[key], value)
