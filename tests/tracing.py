"""A tracer that stops a call before its lines, so that another party can act at exactly that point."""

import itertools
import sys
from importlib import import_module


class Tracer:
    def __init__(self, modules):
        """Stop only in these modules of the package, each named like "_api/handles"."""
        self._files = {import_module(f"mmreplay.{name.replace('/', '.')}").__file__ for name in modules}

    def traced(self, call, act):
        """Return the call's result. `act(frame)` comes before each of its lines."""

        def trace(frame, event, _):
            if event == "line":
                act(frame)
            return trace if frame.f_code.co_filename in self._files else None

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            return call()
        finally:
            sys.settrace(earlier)

    def interrupted(self, call, place, act):
        """Return the call's result, and whether it had that many lines for `act` to come before."""
        lines = itertools.count()
        return self.traced(call, lambda frame: next(lines) == place and act(frame)), next(lines) > place
