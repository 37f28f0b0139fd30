"""Tests and measures logitfit on a card, within a deadline, and reports in Markdown.

python -m benchmarks.gpu --out report                      # every stage, on CuPy
python -m benchmarks.gpu fits profile --workloads tall     # a part
python -m benchmarks.gpu --backend numpy --scale 1e-4      # a trial on a CPU
"""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "src"))  # a borrowed machine has the checkout, and no installation
