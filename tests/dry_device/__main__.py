"""Run a program on the dry device: python -m tests.dry_device (SCRIPT | -m MODULE) [ARGUMENTS]."""

import runpy
import sys
from pathlib import Path

from tests.dry_device import install

as_module = sys.argv[1:2] == ["-m"]
del sys.argv[: 1 + as_module]
if not sys.argv:
    sys.exit(__doc__)
install()
if as_module:
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
