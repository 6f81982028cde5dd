"""Splits a list of requests into batches, each of which can be claimed in one database transaction."""

from collections.abc import Iterable

from shardsched.model import limits
from shardsched.model.requests.request import Request


def count_that_fits_one_batch(requests: Iterable[Request]) -> int:
    """Return how many requests from the start of the list fit in one batch. The first request always fits.

    A batch stays within the size limits and names no instance twice. A resize or move gets a batch of its own, because
    it needs its own view of the fleet. That view leaves out the instance that is being resized or moved.
    """
    instances: set[str] = set()
    count = sent_bytes = stored_bytes = 0
    for request in requests:
        instance_count = len(instances) + len(request.instances)
        # `shape` is the request as JSON. It is sent once, and stored once for each instance.
        sent_bytes += len(request.shape) + len(request.overrides.original_request) + sum(map(len, request.instances))
        stored_bytes += len(request.shape) * len(request.instances)
        has_too_many_bytes = sent_bytes > limits.BATCH_BYTES or stored_bytes > limits.STORED_BYTES_PER_REQUEST
        is_full = (
            has_too_many_bytes or count == limits.REQUESTS_PER_CALL or instance_count > limits.INSTANCES_PER_REQUEST
        )
        if count and (is_full or request.change or not instances.isdisjoint(request.instances)):
            break
        instances.update(request.instances)
        count += 1
        if request.change:
            break
    return count
