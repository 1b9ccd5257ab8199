"""Reading what one of our own exports says about itself. `Export.describe` writes that description."""

import json
from typing import Any

from mmreplay._format.task_metadata import LABELS
from mmreplay._schema.meaning import ROLES
from mmreplay._util.trees import Path
from mmreplay.errors import FormatError
from mmreplay.formats._reading.context import DESCRIPTION_KEY, ImportContext


def read_description_of(context: ImportContext, tree: Any) -> dict[Path, Path] | None:
    """Call `read_description` on what a file's tree has in its attrs, or in the comment of its npz."""
    description = getattr(tree, "attrs", {}).get(DESCRIPTION_KEY) or getattr(tree, "comment", None)
    return read_description(context, description)


def read_description(context: ImportContext, description: Any) -> dict[Path, Path] | None:
    """Return the field that each array of an export is, or None if this is no description of ours.

    The rest of the description goes into the context.
    """
    if description == "unfinished":
        raise FormatError(f"{context.source.name} is an export that did not finish")
    if not isinstance(description, str) or not description.startswith('{"fields": '):
        return None
    content = json.loads(description)
    context.add_attrs(content["attrs"])
    context.is_export = context.takes_text = True
    context.allows_jumps |= content.get("jumps") == "allow"
    context.absent_roles = [role for role in ROLES if role in content.get("absent_roles", ())]
    context.ragged_groups = content.get("ragged", [])
    context.utf8_groups = content.get("utf8", [])
    context.vector_arrays = content.get("vectors", [])
    context.labels = LABELS.apply_entries({}, [content.get("labels", [])])
    return {tuple(key.split("/")): tuple(path) for key, path in content["fields"].items()}
