"""`Sink`: the base class of everything that steps are added to, and the protocol of its writers."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol

from numpy.typing import ArrayLike

from mmreplay._schema.fields import Field
from mmreplay._util.arrays import Ids
from mmreplay._util.classes import PicklesByPublicName
from mmreplay._util.trees import Path, nest


class BaseWriter(Protocol):
    """The calls that a `Writer` and a `ShardedWriter` both have."""

    def add(
        self, step: Mapping[str, Any] | None = None, /, *, where: ArrayLike | None = None, **values: Any
    ) -> Any:
        """Store one step, or one for each environment in the mask `where`."""

    def extend(self, steps: Mapping[str, Any] | None = None, /, **values: Any) -> Ids:
        """Store consecutive steps, and return their ids."""

    def end_episode(self, where: ArrayLike | None = None) -> None:
        """End the open episodes of the environments in the mask `where`, or of all."""

    def close(self) -> None:
        """Stop writing, and leave the open episodes cut."""


class Sink(metaclass=PicklesByPublicName):
    """Anything that steps are added to: a local or a sharded task. For annotations.

    `add`, `extend` and `end_episode` write one stream. For several environments or threads, use `writer`.
    """

    _writer: BaseWriter  # It writes the sink's own stream.

    @abstractmethod
    def _known_fields(self) -> Mapping[Path, Field]:
        """Return the fields by path. There are none until they are declared or inferred."""

    @abstractmethod
    def _declare(self, fields: dict[Path, Field]) -> object:
        """Set the fields. Do nothing if there are fields already."""

    @property
    def fields(self) -> dict[str, Any]:
        """The `Field` objects, nested like a step. The dict is empty until they are declared or inferred."""
        return nest(self._known_fields().items())

    @abstractmethod
    def add(self, step: Mapping[str, Any] | None = None, /, **values: Any) -> Any:
        """Store one step, which is given as a mapping or as keywords."""

    def extend(self, steps: Mapping[str, Any] | None = None, /, **values: Any) -> Ids:
        """Store consecutive steps of one environment, which may span episodes. It stores all or none.

        Args:
            steps: A mapping with an array for each field. The steps lie along axis 0.
            values: The same arrays as keywords.

        Returns:
            The steps' ids.

        Raises:
            ArgumentError: A field is missing or unknown, or its values do not fit its shape or dtype.
            StorageError: The disk is full, or the buffer is open for reading only.

        Examples:
            >>> buffer.task("counts").extend(obs=np.zeros((3, 4)), terminals=[False, False, True])
            array([0, 1, 2])
        """
        return self._writer.extend(steps, **values)

    def end_episode(self) -> None:
        """End the open episode, if there is one, without setting a flag in the data."""
        self._writer.end_episode()

    @abstractmethod
    def writer(self, num_envs: int | None = None, *, cut_on_jump: bool = False) -> BaseWriter:
        """Return a writer with its own open episode, or with one for each of `num_envs` environments.

        With `cut_on_jump`, an `obs` that differs from its stream's last `next_obs` starts a new episode.
        """
