"""See one request's claims into Placement: merged where the instance already holds a host, and never twice."""

import random
import time
from collections.abc import Sequence
from dataclasses import replace

from shardsched.adapters.nova.placement.claim_queue import ClaimQueue
from shardsched.adapters.nova.placement.client import (
    Claim,
    ConsumerChanged,
    Declined,
    Holdings,
    Placement,
    ProviderBusy,
)
from shardsched.model.errors import Unreachable

_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 1.0
_LEAST_READ_SECONDS = 2.0


class Claimer:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._queue = ClaimQueue(placement)

    def claim(self, wanted: Sequence[Claim], deadline: float, request_id: str | None, *, read_first: bool) -> None:
        """Returns once Placement holds all. Raises Declined if it holds none, and Unreachable if that is unknown.

        A boot's consumers are new, so its one write needs no read before it. Every write names the consumer's
        generation, which makes sending it again harmless: at most one copy lands.
        """
        pause = _FIRST_PAUSE_SECONDS
        unanswered: Unreachable | None = None
        while True:
            trouble: Declined | Unreachable
            try:
                claims = self._still_needed(wanted, deadline) if read_first else wanted
                if claims:
                    self._queue.write(claims, deadline, request_id)
            except (ConsumerChanged, ProviderBusy) as error:
                trouble = error
            except Unreachable as error:
                trouble = unanswered = error
            except Declined:
                # An earlier copy that got no answer may yet land, so another host must not be tried.
                if unanswered is None:
                    raise
                trouble = unanswered
            else:
                return
            if time.monotonic() + pause >= deadline:
                raise unanswered or trouble
            time.sleep(random.uniform(0, pause))
            read_first = read_first or not isinstance(trouble, ProviderBusy)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def await_turn(self, deadline: float) -> None:
        self._queue.await_turn(deadline)

    def holdings(self, consumer: str, deadline: float) -> Holdings:
        return self._placement.holdings(consumer, max(_LEAST_READ_SECONDS, deadline - time.monotonic()))

    def close(self) -> None:
        self._queue.close()

    def _still_needed(self, wanted: Sequence[Claim], deadline: float) -> list[Claim]:
        """An evacuated instance keeps its source's share. Where both ends use one provider, it is counted once."""
        needed = []
        for claim in wanted:
            held = self.holdings(claim.consumer, deadline)
            if not claim.shares.keys() <= held.shares.keys():
                needed.append(replace(claim, shares={**claim.shares, **held.shares}, generation=held.generation))
        return needed
