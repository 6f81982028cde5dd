"""The benchmarks. Run one from the root of a clone, as in `python -m bench.speed.throughput`."""

import sys
import warnings
from pathlib import Path

# The benchmarks start servers and clouds with the tests' packages `harness` and `stack`.
_TESTS = Path(__file__).resolve().parent.parent / "tests"
sys.path[:0] = [str(_TESTS), str(_TESTS / "nova")]
warnings.simplefilter("ignore", DeprecationWarning)
