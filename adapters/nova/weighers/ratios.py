import contextlib
import math
from collections.abc import Iterable


def parse_ratios(entries: Iterable[str]) -> list[tuple[str, float]]:
    """Parse entries such as `cpu.percent=-1.0`. Like Nova, ignore entries in any other form."""
    ratios = []
    for name, _, text in (entry.partition("=") for entry in entries):
        with contextlib.suppress(ValueError):
            if name and math.isfinite(ratio := float(text)):
                ratios.append((name, ratio))
    return ratios
