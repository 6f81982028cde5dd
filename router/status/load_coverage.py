"""Counts the hosts whose measured load is fresh, stale or missing, in the shards that are meant to have load."""

from shardsched.conf.rules import resolve
from shardsched.conf.settings import Settings
from shardsched.db.inventory.loads import LoadCoverage
from shardsched.db.ledger import Ledger

_LOAD_PLUGINS = frozenset({"LoadFilter", "LoadWeigher"})


def read_load_coverage(ledger: Ledger, settings: Settings) -> dict[str, LoadCoverage]:
    """Return the counts of the shards that have samples or enable a load plugin.

    If Prometheus is configured, return the counts of all shards.
    """
    aggregates = ledger.shard_aggregates()

    def expects_load(shard: str) -> bool:
        rules = resolve(settings.rules, shard, aggregates).rules
        return bool(settings.router.load.prometheus_url or _LOAD_PLUGINS & {*rules.filters, *rules.weighers})

    return {shard: it for shard, it in ledger.loads.coverage().items() if it.fresh or it.stale or expects_load(shard)}
