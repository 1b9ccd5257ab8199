"""Reading and writing other people's files."""

from mmreplay.formats._exporting import export_data
from mmreplay.formats._importing import import_data

__all__ = ["export_data", "import_data"]
