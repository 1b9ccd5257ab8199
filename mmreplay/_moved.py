"""The addresses under which the pickles of earlier releases name classes that have moved since."""

import sys

from mmreplay._engine.copies.buffers.backup import Backup
from mmreplay._engine.repair.verify import Damage

__all__ = ["Backup", "Damage"]

for _address in ("_storage", "_storage.backup", "_storage.backup.send", "_storage.verify"):
    sys.modules[f"mmreplay.{_address}"] = sys.modules[__name__]
