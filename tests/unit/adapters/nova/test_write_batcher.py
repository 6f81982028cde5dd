"""Tests how concurrent allocation writes are combined into calls to Placement."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from shardsched.adapters.nova.placement.client import AllocationWrite
from shardsched.adapters.nova.placement.write_batcher import WriteBatcher


class SlowPlacement:
    """Answers no call until three are in progress."""

    def __init__(self):
        self.calls, self._three_calls = [], threading.Event()

    def write(self, claims, _timeout, _request_id):
        self.calls.append([claim.consumer for claim in claims])
        if len(self.calls) >= 3:
            self._three_calls.set()
        assert self._three_calls.wait(30), "no third call started"


def test_a_backlog_of_writes_to_many_providers_goes_out_in_several_small_calls_at_once():
    placement, consumers = SlowPlacement(), [f"vm{number:02}" for number in range(30)]

    def write(consumer):
        amounts = {f"{consumer}'s GPU {number}": {"PGPU": 1} for number in range(12)}
        batcher.write([AllocationWrite(consumer, amounts, "project", "user")], math.inf, "req-1")

    with closing(WriteBatcher(placement)) as batcher, ThreadPoolExecutor(len(consumers)) as callers:
        list(callers.map(write, consumers))
    assert sorted(consumer for call in placement.calls for consumer in call) == consumers
    assert max(map(len, placement.calls)) <= 8
