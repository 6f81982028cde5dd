"""Sends one call's requests to their shards in parallel, with the same results as if they were sent one by one.

If a shard refuses a request, the request falls back to the next shard of its route. A request waits for an earlier
request if the two share an instance, or if the earlier one may still fall back to the later one's shard. Requests in
different shards also keep their order if a constraint or a nearly exhausted quota links them. Within a shard, a request
can be overtaken only while it is "deferred", which means that its worker is waiting for a slow plugin.
"""

import queue
import time
from collections.abc import Callable, Hashable, Sequence

from shardsched.constraints.registry import dependencies_of
from shardsched.db.history import StoredVisit
from shardsched.model.decision import Failed, Placed
from shardsched.model.errors import ErrorCode
from shardsched.model.labels.topology_counts import LabelIndex, label_set_of
from shardsched.model.requests.batching import count_that_fits_one_batch
from shardsched.router.dispatch.shard_batch import DeferredJob, ShardBatch
from shardsched.router.routing.routed_request import RoutedRequest, combine_refusals

# How long to wait for a batch after its deadline. Only a hung broker or database delays a batch for longer.
_OVERRUN_SECONDS = 4.0


def decide_in_order(
    requests: Sequence[RoutedRequest], submit: Callable[[ShardBatch], None], deadline: float, call_token: str | None
) -> None:
    """Set the `decision` of every request. `submit` sends a batch to a worker of its shard, and does not wait."""
    finished: queue.SimpleQueue[ShardBatch] = queue.SimpleQueue()
    in_flight: dict[ShardBatch, list[RoutedRequest]] = {}

    def send(members: list[RoutedRequest], deferred: Sequence[DeferredJob] = ()) -> None:
        shard, batch_requests = members[0].shards[0], [routed.request for routed in members]
        batch = ShardBatch(shard, batch_requests, deadline, finished.put, call_token, dict(enumerate(deferred)))
        in_flight[batch] = members
        submit(batch)

    while undecided := [routed for routed in requests if routed.decision is None]:
        busy_shards = {batch.shard for batch, members in in_flight.items() if not members[0].is_deferred}
        for ready in _find_ready(undecided, busy_shards).values():
            send(ready[: count_that_fits_one_batch(routed.request for routed in ready)])
        try:
            batch = finished.get(timeout=max(0, deadline + _OVERRUN_SECONDS - time.monotonic()))
        except queue.Empty:
            message = "the broker or the database did not reply in time; repeat the request to learn its outcome"
            for routed in undecided:
                routed.decision = Failed(ErrorCode.DEADLINE_EXCEEDED, message, routed.shards[0])
            return
        members = in_flight.pop(batch)
        for index, routed in enumerate(members):
            _apply_result(routed, batch, index)
        # If a worker has deferred some of the requests, ask that worker again for their decisions.
        for worker in {job.worker for job in batch.deferred_jobs.values()}:
            indexes = [index for index, job in batch.deferred_jobs.items() if job.worker == worker]
            send([members[index] for index in indexes], [batch.deferred_jobs[index] for index in indexes])


def _find_ready(undecided: Sequence[RoutedRequest], blocked_shards: set[str]) -> dict[str, list[RoutedRequest]]:
    """Return, by shard, the requests that need not wait for an earlier request."""
    ready: dict[str, list[RoutedRequest]] = {}
    earlier_instances: set[str] = set()
    all_shards = {shard for routed in undecided for shard in routed.shards}
    dependencies = _CrossShardDependencies() if len(all_shards) > 1 else None
    for routed in undecided:
        request, shard = routed.request, routed.shards[0]
        is_ready = (
            not routed.is_deferred and shard not in blocked_shards and earlier_instances.isdisjoint(request.instances)
        )
        # Wait if a linked earlier request may be placed in another shard. Within one shard, the batch keeps the order.
        if dependencies and not dependencies.add(routed) <= {shard}:
            is_ready = False
        if is_ready:
            ready.setdefault(shard, []).append(routed)
        if not routed.is_deferred:
            # Block the shards that this request may be sent to later, so that no later request gets there first.
            blocked_shards.update(routed.shards[1:] if is_ready else routed.shards)
        earlier_instances.update(request.instances)
    return ready


class _CrossShardDependencies:
    """Finds the earlier requests that are linked to a request by a server group, a label selector or a quota.

    Each server group, selector and quota is a key. A request "reads" the keys that its decision depends on, and
    "writes" the keys that its placement changes. Two requests are linked if one reads a key that the other writes. For
    each key, only the shards of its readers and writers are recorded.
    """

    def __init__(self) -> None:
        self._readers: dict[Hashable, set[str]] = {}
        self._writers: dict[Hashable, set[str]] = {}
        self._labels = LabelIndex()

    def add(self, routed: RoutedRequest) -> set[str]:
        """Add a request, and return the shards of the earlier requests that are linked to it."""
        request, dependencies = routed.request, dependencies_of(routed.request)
        reads: list[Hashable] = list(dependencies.cross_shard_terms)
        writes: list[Hashable] = []
        for term in dependencies.cross_shard_terms:
            if term not in self._readers:
                # The term (a selector) is new, so its writers are the earlier requests whose labels it matches.
                matches = self._labels.label_sets_matching(term)
                self._writers[term] = {shard for label_set in matches for shard in self._writers[label_set]}
                self._labels.add_term(term)
        if label_set := label_set_of(request):
            self._labels.add_label_set(label_set)
            writes += [label_set, *self._labels.terms_matching(label_set)]
        if request.group:
            writes.append(request.group_key)
            if dependencies.group_spans_shards:
                reads.append(request.group_key)
        if routed.short_of_quota:
            reads.append(("quota", request.project))
            writes.append(("quota", request.project))
        shards = {shard for key in reads for shard in self._writers.get(key, ())}
        shards.update(shard for key in writes for shard in self._readers.get(key, ()))
        for keys, shards_by_key in ((reads, self._readers), (writes, self._writers)):
            for key in keys:
                shards_by_key.setdefault(key, set()).update(routed.shards)
        return shards


def _apply_result(routed: RoutedRequest, batch: ShardBatch, index: int) -> None:
    """Give the request its decision, move it to its next shard, or leave it to be sent again."""
    decision = batch.decisions.get(index)
    worker, resends, scores = batch.trace(index)
    routed.is_deferred = index in batch.deferred_jobs
    routed.resends, routed.timed_out = routed.resends + resends, routed.timed_out or batch.timed_out
    if routed.is_deferred or (result := decision or batch.failure) is None:
        return
    refusal = None if isinstance(result, Placed) else result
    routed.visits.append(StoredVisit(batch.shard, worker, routed.resends, scores, refusal))
    if isinstance(result, Placed):
        routed.decision = result
        return
    routed.refusals.append(result)
    # A request never falls back after a `Failed` decision from the worker, or after it exceeds a quota. It may be able
    # to fall back after any other refusal, or if the shard gave no decision at all.
    if isinstance(decision, Failed) or result.error is ErrorCode.OVER_QUOTA:
        routed.decision = result
    elif routed.can_fall_back(result):
        routed.fall_back()
    else:
        routed.decision = combine_refusals(routed.refusals)
        routed.no_worker_answered = decision is None and result.error is not ErrorCode.OVERLOADED
