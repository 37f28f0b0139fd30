"""With this folder on PYTHONPATH, every Python process starts on the dry device, workers too."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[3]))

from tests.dry_device import install

install()
