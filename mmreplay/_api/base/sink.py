"""The contract of whatever can be written to."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol

from numpy.typing import ArrayLike

from mmreplay._schema.fields import Field
from mmreplay._schema.jumps import CutPolicy
from mmreplay._util.arrays import Ids
from mmreplay._util.classes import PicklesByPublicName
from mmreplay._util.trees import Path, nest


class BaseWriter(Protocol):
    """What a `Writer` and a `ShardedWriter` both do."""

    def add(
        self, step: Mapping[str, Any] | None = None, /, *, where: ArrayLike | None = None, **values: Any
    ) -> Any: ...

    def extend(self, steps: Mapping[str, Any] | None = None, /, **values: Any) -> Ids: ...

    def end_episode(self, where: ArrayLike | None = None) -> None: ...

    def close(self) -> None: ...


class Sink(metaclass=PicklesByPublicName):
    """Whatever steps are added to: a task, local or sharded. For annotations.

    `add`, `extend` and `end_episode` write one stream. For several environments or threads, use `writer`.
    """

    _writer: BaseWriter

    @abstractmethod
    def _known_fields(self) -> Mapping[Path, Field]: ...

    @abstractmethod
    def _declare(self, fields: dict[Path, Field]) -> object:
        """Does nothing if it has fields."""

    @abstractmethod
    def _new_writer(self, num_envs: int | None, cutting: CutPolicy) -> BaseWriter: ...

    @abstractmethod
    def _commit(self) -> None:
        """When it returns, the steps are on the disk."""

    @property
    def fields(self) -> dict[str, Any]:
        """The `Field` objects, nested like a step. Empty until they are declared or inferred."""
        return nest(self._known_fields().items())

    @abstractmethod
    def add(self, step: Mapping[str, Any] | None = None, /, **values: Any) -> Any:
        """Store one `step`, given as a mapping or as keyword `values`."""

    def extend(self, steps: Mapping[str, Any] | None = None, /, **values: Any) -> Ids:
        """Store consecutive steps of one environment: all of them, or none. They may span episodes.

        Args:
            steps, values: An array for each field with the steps along axis 0, as a mapping or as keywords.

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
        """End the open episode, if there is one, without a flag in the data."""
        self._writer.end_episode()

    @abstractmethod
    def writer(self, num_envs: int | None = None, *, cut_on_jump: bool = False) -> BaseWriter:
        """Return a writer with its own open episode, or one for each of `num_envs` environments.

        With `cut_on_jump`, an `obs` that differs from its stream's last `next_obs` starts a new episode.
        """
