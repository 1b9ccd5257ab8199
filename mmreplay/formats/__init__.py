"""Reading and writing other people's files."""

from mmreplay.formats._exporting import Exported, export_data
from mmreplay.formats._importing import import_data
from mmreplay.formats._intake import Imported
from mmreplay.formats._report.page import write_report
from mmreplay.formats._tables import checked_rows, load_arrays, save_arrays

__all__ = [
    "Exported",
    "Imported",
    "checked_rows",
    "export_data",
    "import_data",
    "load_arrays",
    "save_arrays",
    "write_report",
]
