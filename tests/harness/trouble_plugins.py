"""Plugins that raise or hang when a test tells them to. `harness.stage` installs a copy for its processes."""

import os
import time
from pathlib import Path

import numpy as np

from shardsched.engine.framework.plugins import Filter, Plugin, Weigher

GATES = Path(__file__).parent / "gates"


def _misbehave(kind, request):
    name = request.instances[0]
    if name.startswith(f"breaks-{kind}"):
        raise RuntimeError("out of order")
    held = GATES / f"{name}.{kind}.{os.getpid()}"
    try:
        # Only the first process to come is held.
        (GATES / f"{name}.{kind}").rename(held)
    except FileNotFoundError:
        return
    while held.exists():
        time.sleep(0.02)


class TroubleFilter(Filter):
    def passes(self, hosts, request):
        _misbehave("filter", request)
        return np.ones(len(hosts), dtype=bool)


class TroubleWeigher(Weigher):
    def weigh(self, hosts, request):
        _misbehave("weigher", request)
        return np.zeros(len(hosts))


class TroubleBind(Plugin):
    def bind(self, binding):
        _misbehave("bind", binding.request)


class TroubleMatcher:
    def __init__(self, values):
        pass

    def matches(self, request):
        _misbehave("matcher", request)
        return False
