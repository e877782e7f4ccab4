"""One digest of all the source that compiled code depends on.

Numba's cache sees changes only in the file of the function that it compiled, and `torch.compile`'s none inside an op.
"""

import hashlib
from pathlib import Path

_SOURCES = (path for part in ("core", "backends", "ops") for path in Path(__file__).parents[1].glob(f"{part}/**/*.py"))
REVISION = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(_SOURCES))).hexdigest()[:12]
