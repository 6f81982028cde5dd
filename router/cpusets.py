"""Looks up a host's current cpusets, which depend on its instances and on its shard's settings."""

from shardsched.conf.rules import resolve
from shardsched.conf.settings import RuleSettings
from shardsched.db.ledger import Ledger
from shardsched.model.errors import InvalidInput, quoted
from shardsched.model.reports.call_results import HostCpus
from shardsched.model.text.names import check_name


def read_cpusets(host: str, ledger: Ledger, rules: RuleSettings) -> HostCpus:
    check_name(host, ("host",))
    if (shard := ledger.shards_of_hosts([host]).get(host)) is None:
        raise InvalidInput(f"no host is named {quoted(host)}")
    shard_rules = resolve(rules, shard, ledger.shard_aggregates()).rules
    # The shard's `pool_sizes` say how many CPUs of each host are for exclusive and for shared use.
    return ledger.cpusets(host, shard_rules.pool_sizes)
