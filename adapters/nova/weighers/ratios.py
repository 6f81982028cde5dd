import contextlib
import math
from collections.abc import Iterable


def parse_ratios(entries: Iterable[str]) -> list[tuple[str, float]]:
    """Entries such as `cpu.percent=-1.0`. Like Nova, this passes over any other."""
    ratios = []
    for name, _, text in (entry.partition("=") for entry in entries):
        with contextlib.suppress(ValueError):
            if name and math.isfinite(ratio := float(text)):
                ratios.append((name, ratio))
    return ratios
