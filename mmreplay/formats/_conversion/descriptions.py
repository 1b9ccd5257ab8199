"""Reading what one of our own exports says about itself."""

import json
from typing import Any

from mmreplay._format.task_metadata import LABELS
from mmreplay._schema.meaning import ROLES
from mmreplay._util.trees import Path
from mmreplay.errors import FormatError
from mmreplay.formats._conversion.reading import NOTE_KEY, Reading


def exported_names(reading: Reading, tree: Any) -> dict[Path, Path] | None:
    """For one of our own exports, the field that each array is."""
    return names_in(reading, getattr(tree, "attrs", {}).get(NOTE_KEY) or getattr(tree, "comment", None))


def names_in(reading: Reading, description: Any) -> dict[Path, Path] | None:
    if description == "unfinished":
        raise FormatError(f"{reading.source.name} is an export that did not finish")
    if not isinstance(description, str) or not description.startswith('{"fields": '):
        return None
    content = json.loads(description)
    reading.add_attrs(content["attrs"])
    reading.is_export = reading.takes_text = True
    reading.allows_jumps |= content.get("jumps") == "allow"
    reading.absent_roles = [role for role in ROLES if role in content.get("absent_roles", ())]
    reading.ragged = content.get("ragged", [])
    reading.utf8 = content.get("utf8", [])
    reading.vectors = content.get("vectors", [])
    reading.labels = LABELS.apply_entries({}, [content.get("labels", [])])
    return {tuple(key.split("/")): tuple(path) for key, path in content["fields"].items()}
