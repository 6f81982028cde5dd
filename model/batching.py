"""Cutting a list of requests into batches that one transaction can take."""

from collections.abc import Iterable

from shardsched.model import limits
from shardsched.model.request import Request


def leading_batch(requests: Iterable[Request]) -> int:
    """How many of the first requests go together: within the limits, and with no instance twice. At least one does.

    A change to an instance goes alone, since it is decided on a view of the fleet that leaves that instance out.
    """
    instances: set[str] = set()
    count = 0
    for request in requests:
        full = (
            count == limits.REQUESTS_PER_CALL or len(instances) + len(request.instances) > limits.INSTANCES_PER_REQUEST
        )
        if count and (full or request.change or not instances.isdisjoint(request.instances)):
            break
        instances.update(request.instances)
        count += 1
        if request.change:
            break
    return count
