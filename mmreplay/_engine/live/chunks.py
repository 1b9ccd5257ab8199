"""Lists an array's chunk files, and puts those at the two ends of the stored range in order."""

from mmreplay._engine.live.log import TaskLog
from mmreplay._fields.columns import has_chunk
from mmreplay._format.arrays import ArraySpec, chunk_numbers
from mmreplay._kernel import core


def list_chunks(directory: core.Directory, array: ArraySpec) -> list[int]:
    """Return the sorted numbers of the chunk files that the array has on the disk."""
    return chunk_numbers(directory.names(array.directory))


def create_blank_chunks(directory: core.Directory, log: TaskLog, array: ArraySpec) -> None:
    """Create the chunks that hold no stored step, but that readers and writers expect to exist.

    These are the chunks that are kept behind `start` and, if the task is empty, the one that the next append
    continues.
    """
    start = log.bounds()[0]
    first_chunk = array.first_needed_row(start) // array.chunk_rows
    for chunk in range(first_chunk, (start - 1) // array.chunk_rows + 1):
        if not has_chunk(directory, array, chunk):
            log.columns.write_blank(array, min((chunk + 1) * array.chunk_rows, start) - 1)


def remove_unpublished(directory: core.Directory, log: TaskLog) -> None:
    """Free the disk space of the rows from `stop` on, which no append has published.

    No append may run meanwhile, and afterwards every writer must map its last chunks anew.
    """
    stop = log.bounds()[1]
    for array in log.arrays:
        unpublished = [chunk for chunk in list_chunks(directory, array) if chunk * array.chunk_rows >= stop]
        directory.remove([array.chunk_name(chunk) for chunk in unpublished])
        log.columns[array].punch_from(stop)
