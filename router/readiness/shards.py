"""The readiness check that every router runs: routes must lead to hosts, and those hosts must have workers."""

from collections.abc import Callable, Collection, Sequence

from shardsched.conf.settings import Route
from shardsched.db.ledger import Ledger
from shardsched.model.reports.readiness import ReadinessCheck, ReadinessProblem
from shardsched.router.status.warnings import route_shards


def shard_check(ledger: Ledger, routes: Callable[[], Sequence[Route]]) -> ReadinessCheck:
    def run() -> list[ReadinessProblem]:
        shards_with_workers = {worker.shard for worker in ledger.workers.list_live().workers}
        return _find_problems(routes(), ledger.shards_with_hosts(), shards_with_workers)

    # `run` reads the database, so if `run` raises or hangs, the router reports that the database does not answer.
    return ReadinessCheck(kind="database", subject="the database", interval=1.0, run=run)


def _find_problems(
    routes: Sequence[Route], shards_with_hosts: set[str], shards_with_workers: Collection[str]
) -> list[ReadinessProblem]:
    routed_shards = shards_with_hosts & {shard for shards in route_shards(routes).values() for shard in shards}
    if shards_with_hosts and not routed_shards:
        names = ", ".join(sorted(shards_with_hosts))
        message = f"no route leads to a host; the hosts are in {names}, so add a route to one of these shards"
        return [ReadinessProblem("no_route", message, fails_at_once=True)]
    if unserved_shards := routed_shards.difference(shards_with_workers):
        message = f"no worker serves {', '.join(sorted(unserved_shards))}"
        return [ReadinessProblem("no_worker", message, is_partial=unserved_shards != routed_shards)]
    return [] if shards_with_workers else [ReadinessProblem("no_worker", "no shard has a worker")]
