"""What a report says of labels, discards and a selection. It gives HTML."""

from html import escape

import numpy as np

from mmreplay._api import internal
from mmreplay._api.selection import LocalSteps
from mmreplay._sampling.steps import Steps, StepSet
from mmreplay._schema.labels import DISCARDED, KIND_NAMES, OWN_COLUMNS, LabelColumn
from mmreplay._util.arrays import Array
from mmreplay.formats._report.pictures import number

_MOST_VALUES = 10


def left_out(task: LocalSteps) -> str:
    def of(steps: Steps, chosen: StepSet | None) -> str:
        kept, start = steps.undiscarded(), steps.bounds()[0]
        text = ""
        if kept is not None and (count := kept.step_count.excluded):
            discarded = internal.labels_of(task)[DISCARDED]
            first_ids = discarded.first_ids[discarded.values]
            shown = [f"{id:,}" for id in first_ids[first_ids >= start][: _MOST_VALUES + 1].tolist()]
            shown[_MOST_VALUES:] = ["…"] * len(shown[_MOST_VALUES:])
            text += f"{count:,} of them are discarded, and left out below"
            text += f" (the episodes that begin at {', '.join(shown)})" * bool(shown) + ". "
        if chosen is not None and chosen.key:
            text += f"{chosen.step_count.included:,} are selected, by {chosen.key}. "
        return escape(text)

    return internal.run_on_steps(task, of)


def label_table(episodes: dict[str, Array], task: LocalSteps) -> str:
    labels = internal.labels_of(task)
    rows = "".join(
        f"<tr><th>{escape(name)}</th><td>{KIND_NAMES[labels[name].dtype.kind]}</td>"
        f"<td>{escape(_spread(labels[name].column(episodes['first_ids'])))}</td></tr>"
        for name in episodes
        if name not in (*OWN_COLUMNS, DISCARDED)
    )
    head = "<thead><tr><th>label</th><th>type</th><th>episodes by value</th></tr></thead>"
    return f'<div class="scroll"><table class="labels">{head}<tbody>{rows}</tbody></table></div>' * bool(rows)


def _spread(column: LabelColumn) -> str:
    values = column.values[column.is_set & (column.values == column.values)]
    found, counts = np.unique(values, return_counts=True)
    if len(found) > _MOST_VALUES and values.dtype.kind in "if" and len(finite := values[np.isfinite(values)]):
        least, most, mean = map(number, (finite.min(), finite.max(), finite.mean()))
        return f"{len(finite):,} from {least} to {most}, mean {mean}"
    shown = [f"{found[i]}: {counts[i]:,}" for i in np.argsort(-counts, kind="stable")[:_MOST_VALUES]]
    if len(values) < len(column.values):
        shown.append(f"none: {len(column.values) - len(values):,}")
    if len(found) > _MOST_VALUES:
        shown.append(f"and {len(found) - _MOST_VALUES:,} other values")
    return ", ".join(shown)
