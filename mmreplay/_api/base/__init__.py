"""The base classes that local and sharded tasks, selections and buffers share.

Each base class has the public calls, with their docstrings and the checks of their arguments. It leaves the
work to abstract private methods, which the local classes in `_api` and the sharded ones implement.

- `Source` is anything that batches are drawn from, and `Sink` is anything that steps are added to.
- `Selectable` is a source over some steps of one task.
- `BaseTask` is a `Selectable` and a `Sink`.
- `BaseBuffer` is a source over named tasks.
- `SourceWrapper` passes the calls on to another source, and changes how its batches are made.
"""
