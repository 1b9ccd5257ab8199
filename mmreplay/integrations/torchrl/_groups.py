"""A tensordict of agents has more batch axes than its parent. Fields do not tell, so the task's attrs do."""

from typing import Any

from tensordict import TensorDictBase, is_tensor_collection

from mmreplay._api import internal
from mmreplay._api.base.task import BaseTask
from mmreplay._api.mix import Mix
from mmreplay._api.selection import LocalSteps

_ATTR = "torchrl_groups"

Groups = list[list[Any]]  # [the key, its further axes] of each, parents first.


def note_groups(task: BaseTask, data: TensorDictBase) -> None:
    keys = sorted(([key] if isinstance(key, str) else [*key] for key in data.keys(True)), key=len)
    nested = [(key, data.get(tuple(key))) for key in keys]
    groups = [
        [key, [*td.shape[data.ndim :]]]
        for key, td in nested
        if is_tensor_collection(td) and td.ndim > data.ndim
    ]
    if groups and groups != task.attrs.get(_ATTR):
        task.update_attrs(**{_ATTR: groups})


def groups_of(source: Any) -> Groups:
    source = next(iter(source.sources)) if isinstance(source, Mix) else source
    attrs = internal.attrs_of(source) if isinstance(source, LocalSteps) else getattr(source, "attrs", {})
    return list(attrs.get(_ATTR, ()))


def with_groups(data: TensorDictBase, groups: Groups) -> TensorDictBase:
    for key, axes in groups:
        if (group := data.get(tuple(key), None)) is not None:
            group.batch_size = [*data.shape, *axes]
    return data
