"""Writes one request's allocations to Placement idempotently, with retries."""

import time
from collections.abc import Sequence
from dataclasses import replace

from shardsched.adapters.nova.placement import client
from shardsched.adapters.nova.placement.client import AllocationWrite, PlacementRejected
from shardsched.adapters.nova.placement.write_batcher import WriteBatcher
from shardsched.concurrency.retry import Backoff
from shardsched.model.errors import Unreachable

_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 1.0
_MIN_READ_TIMEOUT_SECONDS = 2.0


class AllocationWriter:
    def __init__(self, placement: client.PlacementClient) -> None:
        self._placement, self.batcher = placement, WriteBatcher(placement)

    def write(self, claims: Sequence[AllocationWrite], deadline: float, request_id: str, *, read_first: bool) -> None:
        """Write all allocations or none. Raises PlacementRejected, or Unreachable if the outcome is unknown.

        With `read_first`, the consumers' existing allocations are read and kept. A new server has no allocations, so it
        does not need that read. Every write includes the consumer's generation, so a retry is safe: at most one attempt
        succeeds.
        """
        backoff = Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, deadline=deadline)
        no_response: Unreachable | None = None
        while True:
            last_error: PlacementRejected | Unreachable
            try:
                writes = self._merge_with_existing(claims, deadline) if read_first else claims
                if writes:
                    self.batcher.write(writes, deadline, request_id)
                return
            except (client.ConsumerChanged, client.ProviderBusy) as error:
                last_error = error
            except Unreachable as error:
                last_error = no_response = error
            except PlacementRejected:
                # An earlier attempt that got no response may still succeed, so the caller must not try another host.
                if no_response is None:
                    raise
                last_error = no_response
            if not backoff.pause():
                raise no_response or last_error
            read_first = read_first or not isinstance(last_error, client.ProviderBusy)

    def get_allocations(self, consumer: str, deadline: float) -> client.ConsumerAllocations:
        return self._placement.get_allocations(consumer, max(_MIN_READ_TIMEOUT_SECONDS, deadline - time.monotonic()))

    def _merge_with_existing(self, claims: Sequence[AllocationWrite], deadline: float) -> list[AllocationWrite]:
        """Add each consumer's existing allocations, and skip the consumers that already have the new allocations.

        An evacuated instance keeps its source allocation. A provider that both hosts share is allocated once.
        """
        writes = []
        for claim in claims:
            existing = self.get_allocations(claim.consumer, deadline)
            if not claim.amounts_by_provider.keys() <= existing.amounts_by_provider.keys():
                merged = {**claim.amounts_by_provider, **existing.amounts_by_provider}
                writes.append(replace(claim, amounts_by_provider=merged, generation=existing.generation))
        return writes
