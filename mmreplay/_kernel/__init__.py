"""The compiled part of mmreplay, for what Python cannot do or does too slowly. It holds no policy.

`core.pyx` is the place to start reading. This module only loads it, and refuses a build that is out of date.
"""

import os
import sys

from mmreplay._kernel import sources

# When Python runs in a checkout after `pip install .`, it finds this folder before the installed one, but
# only the installed one has the built module. So that folder is searched too.
for _entry in sys.path:
    _installed = os.path.join(_entry, "mmreplay", "_kernel")
    if os.path.isdir(_installed) and os.path.abspath(_installed) not in __path__:
        __path__.append(os.path.abspath(_installed))

try:
    from mmreplay._kernel import core as core
except ImportError as _error:
    _remedy = "use WSL 2" if sys.platform in ("win32", "cygwin") else "run `pip install .` in the checkout"
    raise ImportError(f"mmreplay's compiled kernel cannot be loaded ({_error}); {_remedy}") from _error

if sources.checksum(os.path.dirname(__file__)) not in (None, getattr(core, "SOURCES", -1)):
    raise ImportError(
        f"mmreplay's compiled kernel, {core.__file__}, was built from other sources than those in "
        f"{os.path.dirname(__file__)}; reinstall mmreplay: run `pip install .` in the checkout, with `-e` if "
        "you installed it so"
    )

# A free-threaded Python turns the GIL on for the kernel, unless it is told not to.
if not getattr(sys, "_is_gil_enabled", lambda: True)():
    raise ImportError("mmreplay's kernel needs the GIL; run Python without PYTHON_GIL=0 and -X gil=0")
