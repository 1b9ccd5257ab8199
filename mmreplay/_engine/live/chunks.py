"""The chunk files at the two ends of a task's stored range."""

from mmreplay._engine.live.log import TaskLog
from mmreplay._fields.columns import has_chunk
from mmreplay._format.arrays import ArraySpec, chunk_numbers
from mmreplay._kernel import core


def list_chunks(directory: core.Directory, array: ArraySpec) -> list[int]:
    """The numbers of the array's chunk files, in order."""
    return chunk_numbers(directory.names(array.directory))


def create_blank_chunks(directory: core.Directory, log: TaskLog, array: ArraySpec) -> None:
    """Make the missing chunks that hold no stored step but are expected: those kept behind `start`, and for
    an empty stored range the one that the next append continues."""
    start = log.bounds()[0]
    for chunk in range(
        array.first_needed_row(start) // array.chunk_rows, (start - 1) // array.chunk_rows + 1
    ):
        if not has_chunk(directory, array, chunk):
            log.columns.write_blank(array, min((chunk + 1) * array.chunk_rows, start) - 1)


def remove_unpublished(directory: core.Directory, log: TaskLog) -> None:
    """Free the space past `stop`. No append may run, and every writer must map its tails anew."""
    stop = log.bounds()[1]
    for array in log.arrays:
        directory.remove(
            [array.chunk_name(c) for c in list_chunks(directory, array) if c * array.chunk_rows >= stop]
        )
        log.columns[array].punch_from(stop)
