"""The compiled part: what Python cannot do, or does too slowly. It holds no policy."""

import os
import sys

# Run from a checkout after `pip install .`, this folder has only the sources and stands before the
# installed package on the path. The built module is then found in the installed one.
for _entry in sys.path:
    _installed = os.path.join(_entry, "mmreplay", "_kernel")
    if os.path.isdir(_installed) and os.path.abspath(_installed) not in __path__:
        __path__.append(os.path.abspath(_installed))

try:
    from mmreplay._kernel import core as core
except ImportError as _error:
    raise ImportError(
        f"mmreplay's compiled kernel cannot be loaded ({_error}); run `pip install .` in the checkout"
    ) from _error
