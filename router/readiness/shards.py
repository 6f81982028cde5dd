"""The readiness check that every router runs: routes must lead to hosts, and those hosts must have workers."""

from collections.abc import Callable, Collection, Sequence

from shardsched.conf.settings import Route
from shardsched.db.ledger import Ledger
from shardsched.model.reports.readiness import Problem, ReadinessCheck
from shardsched.router.status.warnings import route_shards


def shard_check(ledger: Ledger, routes: Callable[[], Sequence[Route]]) -> ReadinessCheck:
    def run() -> list[Problem]:
        with_workers = {worker.shard for worker in ledger.workers.list_live().workers}
        return _find_problems(routes(), ledger.shards_with_hosts(), with_workers)

    return ReadinessCheck("database", "the database", 1.0, run)


def _find_problems(routes: Sequence[Route], with_hosts: set[str], with_workers: Collection[str]) -> list[Problem]:
    routed = with_hosts & {shard for shards in route_shards(routes).values() for shard in shards}
    if with_hosts and not routed:
        message = f"no route leads to a host; the hosts are in {', '.join(sorted(with_hosts))}, so add a route there"
        return [Problem("no_route", message, fails_at_once=True)]
    if unserved := routed.difference(with_workers):
        return [Problem("no_worker", f"no worker serves {', '.join(sorted(unserved))}", is_partial=unserved != routed)]
    return [] if with_workers else [Problem("no_worker", "no shard has a worker")]
