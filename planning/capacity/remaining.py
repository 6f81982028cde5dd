"""Counts how many more copies of a request fit, by placing copies in a dry run until one is refused."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Final

import msgspec
from msgspec.structs import replace

from shardsched.model.hosts.plan import Plan
from shardsched.model.quotas import applicable_quotas
from shardsched.model.requests.request import Request
from shardsched.planning.dry_run import DryRunScheduler
from shardsched.planning.sandbox import GENERATED_NAME, Sandbox
from shardsched.router.routing.routed_request import combine_refusals

# When copies are placed one at a time, stop at this many instances. A very small request might never fill the fleet.
MAX_PLACED: Final = 200_000


class RemainingCapacity(msgspec.Struct, frozen=True):
    """How many more copies of one request fit in the fleet, and what stops further copies."""

    instance: str  # The name of the request's first instance, which identifies the request in the report.
    fits: int  # The number of whole copies of the request that fit.
    instances: int  # The number of instances in those copies.
    by_shard: dict[str, int]  # How many of the copies would go to each shard.
    limited_by: str | None  # The resource or rule that blocks another copy on the most hosts.
    # For each resource or rule, the number of hosts on which it stopped the next copy from fitting.
    stopped: dict[str, int]
    message: str  # Why one more copy is refused.
    at_least: bool = False  # True if counting ended before the fleet was full, so that `fits` is only a lower bound.
    flavor: str | None = None
    zone: str | None = None


def count_capacities(
    sandbox: Sandbox, requests: Sequence[Request], report_progress: Callable[[int], None]
) -> Iterator[RemainingCapacity]:
    """Count how many copies of each request fit, ignoring the other requests. Report progress after each request."""
    scheduler = DryRunScheduler(sandbox)
    for request in requests:
        template = replace(sandbox.with_overhead(request), gang=None, lease=None)
        first_copy = _copy_of(template, sandbox)
        scheduler.set_related_instances(sandbox.ledger.related_instances([first_copy], sandbox.ledger.member_cache()))
        with scheduler.trial():
            capacity = _count(scheduler, sandbox, template)
        yield replace(capacity, flavor=request.flavor.name, zone=request.zone)
        report_progress(1)


def _count(scheduler: DryRunScheduler, sandbox: Sandbox, template: Request) -> RemainingCapacity:
    instances_per_copy, by_shard = len(template.instances), Counter[str]()

    def result(stopped: dict[str, int], message: str) -> RemainingCapacity:
        fits, message = by_shard.total(), GENERATED_NAME.sub("one more instance", message)
        limited_by = next(iter(stopped), None)
        return RemainingCapacity(
            template.instances[0], fits, fits * instances_per_copy, dict(+by_shard), limited_by, stopped, message
        )

    quota = sandbox.ledger.quota_usage(applicable_quotas(sandbox.settings.router.quotas, [template]))
    routed, shards = scheduler.route(_copy_of(template, sandbox))
    removed_at_start = _hosts_removed_by_step(scheduler, routed, shards)
    # Where possible, fill the shards by arithmetic, which is much faster than placing one copy at a time.
    if instances_per_copy == 1 and not quota.limits and not template.group:
        by_shard.update({shard: scheduler.fill(shard, routed) for shard in shards})
    for _ in range(0, MAX_PLACED, instances_per_copy):
        request = _copy_of(template, sandbox)
        if excess := quota.find_excess([request]):
            hosts_on_route = sum(shard in shards for shard in scheduler.shard_of.values())
            return result({"quota": hosts_on_route}, excess)
        if not isinstance(outcome := scheduler.place(request), Plan):
            # If a filter step now removes more hosts than at the start, its resource or rule is what limits the copies.
            increases = _hosts_removed_by_step(scheduler, routed, shards) - removed_at_start
            # If there is no such step, blame the step that removed the last hosts. A funnel lists the filter steps in
            # order, each with the number of hosts left after it.
            *earlier_steps, last_step = outcome[0].funnel
            stopped = dict(increases.most_common()) or {last_step.step: earlier_steps[-1].left if earlier_steps else 0}
            return result(stopped, combine_refusals([refusal.to_refusal(request) for refusal in outcome]).message)
        quota.spend([request])
        by_shard[scheduler.shard_of[outcome.selections[0].node.host]] += 1
    return replace(result({}, "more would fit"), at_least=True)


def _copy_of(template: Request, sandbox: Sandbox) -> Request:
    return replace(template, id=sandbox.new_name(), instances=tuple(sandbox.new_name() for _ in template.instances))


def _hosts_removed_by_step(scheduler: DryRunScheduler, routed: Request, shards: Sequence[str]) -> Counter[str]:
    """Count the hosts that each filter step removes, over all shards that the request may be routed to."""
    removed: Counter[str] = Counter()
    for shard in shards:
        for before, after in itertools.pairwise(scheduler.explain(shard, routed).funnel):
            removed[after.step] += before.left - after.left
    return removed
