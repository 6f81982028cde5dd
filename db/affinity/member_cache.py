"""Where the members of kinds and of large groups are, as a worker last read it.

A batch may ask about most of a fleet's instances, and a row for each would cost more than deciding it. So the
database lists the nodes of a kind or a group in one value, from an index alone.
"""

import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import chain

import sqlalchemy as sa

from shardsched.db.affinity import label_index
from shardsched.db.affinity.host_label_cache import HostLabelCache
from shardsched.db.claims.records import MAIN_SLOT
from shardsched.db.documents import decode_ids
from shardsched.db.feed import changelog
from shardsched.db.schema import claims
from shardsched.db.sql.database import rows_among
from shardsched.model.fleet import GroupMembers, Plan

# A second key, which no claim has. Asked for one alone, MariaDB sorts its rows, and takes ten times as long.
_NO_KEY = ""
_NODES = sa.func.aggregate_strings(sa.cast(claims.c.node_id, sa.String(20)), ",")
_OF_KINDS = sa.select(claims.c.kind, _NODES).group_by(claims.c.kind)
_ALIKE = (claims.c.group_key, claims.c.group_rule, claims.c.excused)
_OF_GROUPS = sa.select(*_ALIKE, _NODES, sa.func.max(claims.c.slot)).group_by(*_ALIKE)


class MemberCache:
    """What it gives is the caller's own to change. It cannot tell of a transaction's uncommitted claims.

    Whatever takes a scope to add a member also advances a stream. So a claim that finds, under its scopes' locks, no
    stream of any shard advanced need not read again what its batch was decided on. Nor need the next batch, if the
    only commit since is the worker's own.
    """

    def __init__(self, atlas: HostLabelCache) -> None:
        self.atlas, self.made_at = atlas, time.monotonic()
        self._heads: set[tuple[str, str, int]] = set()
        self._uncovered: set[int] = set()
        self._kinds: dict[str, dict[str, int]] = {}
        self._groups: dict[str, GroupMembers | None] = {}

    def of_kinds(self, connection: sa.Connection, keys: Collection[str]) -> dict[str, dict[str, int]]:
        """By host, for those of the kinds that have any instance."""
        if unread := self._unread(connection, keys, self._kinds):
            rows = rows_among(connection, _OF_KINDS, claims.c.kind, [*unread, _NO_KEY])
            listed = self._by_host(connection, {key: _ids(text) for key, text in rows})
            self._kinds |= {key: listed.get(key, {}) for key in unread}
        return {key: by_host.copy() for key in keys if (by_host := self._kinds[key])}

    def of_groups(self, connection: sa.Connection, keys: Collection[str]) -> dict[str, GroupMembers]:
        """Those of the groups in which no member can have two claims, so that counting claims counts members.

        They come without `shard_of`, which the atlas has.
        """
        if unread := self._unread(connection, keys, self._groups):
            self._groups |= dict.fromkeys(unread) | self._read_groups(connection, unread)
        found = ((key, self._groups[key]) for key in keys)
        return {key: GroupMembers(it.by_host.copy(), rule=it.rule) for key, it in found if it}

    def count_own(self, plans: Sequence[Plan], shard: str, stream: str, head: int) -> None:
        """These plans were committed as the entry after `head`."""
        if (shard, stream, head) not in self._heads or any(it.request.change or it.request.terms for it in plans):
            # After a restore, this commit might bring the heads back to those that are remembered.
            self._heads = set()
            return
        self._heads ^= {(shard, stream, head), (shard, stream, head + 1)}
        for plan in plans:
            request = plan.request
            of_kind, members = (
                self._kinds.get(label_index.key_of(request) or ""),
                self._groups.get(request.group_key or ""),
            )
            for pick in plan.picks if of_kind is not None or members is not None else ():
                self._uncovered.add(pick.node.id)
                if of_kind is not None:
                    of_kind[pick.node.host] = of_kind.get(pick.node.host, 0) + 1
                if members is not None and request.group:
                    members.add(request.group, pick.node.host)

    def has_group(self, key: str) -> bool:
        """Just after `of_groups`, the atlas then has its hosts as they are, since relabelling advances a stream."""
        return self._groups.get(key) is not None

    def _unread(self, connection: sa.Connection, keys: Collection[str], known: Collection[str]) -> list[str]:
        if not keys:
            return []
        if (heads := changelog.all_heads(connection)) != self._heads:
            self._heads = heads
            self._kinds.clear()
            self._groups.clear()
        elif self._uncovered:
            self.atlas.cover(connection, self._uncovered)
        self._uncovered.clear()
        return [key for key in keys if key not in known]

    def _read_groups(self, connection: sa.Connection, keys: Sequence[str]) -> dict[str, GroupMembers]:
        rows = rows_among(connection, _OF_GROUPS, claims.c.group_key, [*keys, _NO_KEY])
        nodes_of: dict[str, list[int]] = {key: [] for key in keys}
        rules: dict[str, str | None] = {}
        for key, rule, _, text, _ in sorted(rows, key=lambda row: (row.excused, row.group_rule or "")):
            nodes_of[key] += _ids(text)
            rules[key] = rules.get(key) or rule
        for key, *_, last_slot in rows:
            if last_slot != MAIN_SLOT:
                nodes_of.pop(key, None)
        return {key: GroupMembers(it, rule=rules.get(key)) for key, it in self._by_host(connection, nodes_of).items()}

    def _by_host(self, connection: sa.Connection, nodes_of: Mapping[str, list[int]]) -> dict[str, dict[str, int]]:
        """The atlas then has all those hosts as they now are."""
        if any(nodes_of.values()):
            self.atlas.cover(connection, chain.from_iterable(nodes_of.values()))
        # A node that has just been removed took its claims with it.
        host_of = self.atlas.host_of.get
        return {key: _counted(list(filter(None, map(host_of, node_ids)))) for key, node_ids in nodes_of.items()}


def _counted(hosts: list[str]) -> dict[str, int]:
    """Most have one instance to a host, for which there is a quicker way."""
    once = dict.fromkeys(hosts, 1)
    return once if len(once) == len(hosts) else dict(Counter(hosts))


def _ids(text: str) -> list[int]:
    return decode_ids(f"[{text}]")
