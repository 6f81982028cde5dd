"""Counts the hosts whose measured load is fresh, stale or missing, in the shards that use measured load."""

from shardsched.conf.rules import resolve
from shardsched.conf.settings import Settings
from shardsched.db.inventory.loads import LoadCoverage
from shardsched.db.ledger import Ledger

_LOAD_PLUGINS = frozenset({"LoadFilter", "LoadWeigher"})


def read_load_coverage(ledger: Ledger, settings: Settings) -> dict[str, LoadCoverage]:
    """Return the host counts for each shard that has load samples or enables a load plugin.

    If the router is configured to read load from Prometheus, return the counts for every shard.
    """
    aggregates = ledger.shard_aggregates()

    def expects_load(shard: str) -> bool:
        rules = resolve(settings.rules, shard, aggregates).rules
        return bool(settings.router.load.prometheus_url or _LOAD_PLUGINS & {*rules.filters, *rules.weighers})

    coverage = ledger.loads.coverage()
    return {shard: counts for shard, counts in coverage.items() if counts.fresh or counts.stale or expects_load(shard)}
