"""Plugins that raise or block when a test tells them to. `harness.pausable` installs a copy for its processes."""

import os
import time
from pathlib import Path

import numpy as np

from shardsched.engine import Reject
from shardsched.engine.plugins.base import Filter, Plugin, Weigher

GATES = Path(__file__).parent / "gates"


def _misbehave(kind, request):
    name = request.instances[0]
    if name.startswith(f"breaks-{kind}"):
        raise RuntimeError("out of order")
    held = GATES / f"{name}.{kind}.{os.getpid()}"
    try:
        # The rename ensures that only the first process to arrive blocks.
        (GATES / f"{name}.{kind}").rename(held)
    except FileNotFoundError:
        return
    while held.exists():
        time.sleep(0.02)


class FaultFilter(Filter):
    def passes(self, hosts, request):
        _misbehave("filter", request)
        return np.ones(len(hosts), dtype=bool)


class FaultWeigher(Weigher):
    def weigh(self, hosts, request):
        _misbehave("weigher", request)
        return np.zeros(len(hosts))


class FaultBind(Plugin):
    def bind(self, binding):
        _misbehave("bind", binding.request)
        is_rejected = binding.request.instances[0].startswith("rejected")
        return Reject("no volume is named " + os.fsdecode(b"caf\xe9")) if is_rejected else None


class FaultMatcher:
    def __init__(self, values):
        pass

    def matches(self, request):
        _misbehave("matcher", request)
        return False
