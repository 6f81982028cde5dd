"""Sums the hosts, capacity and usage of each availability zone."""

from collections import Counter

import msgspec
import sqlalchemy as sa

from shardsched.db.reporting.listings import add_nodes
from shardsched.db.schema import aggregate_hosts, aggregate_metadata, nodes
from shardsched.model.hosts.inventory import ZONE_KEY

_ZONES = (
    sa.select(aggregate_hosts.c.host, aggregate_metadata.c.value.label("zone"))
    .join_from(aggregate_hosts, aggregate_metadata, aggregate_hosts.c.aggregate_id == aggregate_metadata.c.aggregate_id)
    .where(aggregate_metadata.c.key == ZONE_KEY)
)
_NODES = sa.select(nodes.c.host, nodes.c.enabled, nodes.c.resources, nodes.c.children, nodes.c.usage)


class ZoneSummary(msgspec.Struct):
    zone: str
    hosts: int = 0
    disabled: int = 0
    instances: int = 0
    capacity: dict[str, int] = {}  # Includes disabled hosts.
    used: dict[str, int] = {}


def zone_summaries(connection: sa.Connection, default_zone: str) -> list[ZoneSummary]:
    """Summarize each zone that has hosts. A host whose aggregates name no zone is in `default_zone`."""
    zones_of: dict[str, set[str]] = {}
    for host, zone in connection.execute(_ZONES):
        zones_of.setdefault(host, set()).add(zone)
    rows_by_zone: dict[str, list[sa.Row[str, bool, str, str, str]]] = {}
    for row in connection.execute(_NODES):
        for zone in zones_of.get(row.host) or (default_zone,):
            rows_by_zone.setdefault(zone, []).append(row)
    all_summaries = []
    for zone, rows in sorted(rows_by_zone.items()):
        disabled_hosts = {row.host for row in rows if not row.enabled}
        summary = ZoneSummary(zone, hosts=len({row.host for row in rows}), disabled=len(disabled_hosts))
        identical_nodes = Counter((resources, children, usage) for _, _, resources, children, usage in rows)
        for (resources, children, usage), count in identical_nodes.items():
            add_nodes(summary, resources, children, usage, count)
        all_summaries.append(summary)
    return all_summaries
