"""This package holds the notebooks' plots. Importing it puts the checkout on the path, so nothing needs installing."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "src"), str(ROOT)]
