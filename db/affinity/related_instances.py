"""Reads the placed instances, in any shard, that affect the server group, affinity and spread constraints of a batch.

Instances are counted by label set: the labels and the anti-affinity terms that some instances have in common.
"""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from shardsched.constraints.registry import dependencies_of
from shardsched.db.affinity import groups, label_index
from shardsched.db.affinity.member_cache import MemberCache
from shardsched.db.schema import claims
from shardsched.db.sql.database import rows_among
from shardsched.model.hosts.fleet import GroupMembers
from shardsched.model.labels import topology_counts
from shardsched.model.labels.topology_counts import LabelIndex, LabelSet, TopologyCounts
from shardsched.model.requests.request import Request

_CLAIMS = sa.select(claims.c.instance, claims.c.kind.label("label_set_key"), claims.c.node_id)


class RelatedInstances(NamedTuple):
    groups: dict[str, GroupMembers]  # The members of the requests' server groups, by group key.
    counts: TopologyCounts  # The instance counts by topology domain.


def read(connection: sa.Connection, requests: Sequence[Request], cache: MemberCache) -> RelatedInstances:
    with cache.lock:
        return _read(connection, requests, cache)


def _read(connection: sa.Connection, requests: Sequence[Request], cache: MemberCache) -> RelatedInstances:
    members, cached_keys = _read_groups(connection, requests, cache)
    if not (needing_counts := [request for request in requests if dependencies_of(request).needs_domain_counts]):
        return RelatedInstances(members, TopologyCounts())
    host_cache = cache.host_cache
    label_sets = _relevant_label_sets(connection, needing_counts)
    by_label_set = cache.read_label_sets(connection, label_sets)
    # Load the labels of the hosts that have group members. Skip cached groups, whose hosts are already loaded.
    group_keys = groups.keys_of(request for request in needing_counts if dependencies_of(request).count_group_by_domain)
    group_hosts = [host for key in group_keys - cached_keys for host in members[key].by_host]
    group_hosts += [host for request in needing_counts for host in request.overrides.known_members]
    if group_hosts:
        host_cache.load(connection, hosts=group_hosts)
    counts = TopologyCounts(host_cache.labels)
    for key, by_host in by_label_set.items():
        counts.add_label_set(label_sets[key], by_host)
    # An instance that is being moved must not count against itself. Record its current hosts, so that the constraints
    # can leave it out of the counts.
    names = [name for it in needing_counts if by_label_set and it.may_have_claims for name in it.instances]
    for instance, key, node_id in rows_among(connection, _CLAIMS, claims.c.instance, names):
        if host_cache.host_of.get(node_id) in by_label_set.get(key, ()):
            counts.moving.setdefault(instance, []).append((label_sets[key], host_cache.host_of[node_id]))
    return RelatedInstances(members, counts)


def _read_groups(
    connection: sa.Connection, requests: Sequence[Request], cache: MemberCache
) -> tuple[dict[str, GroupMembers], set[str]]:
    """Return the members of each server group, and the keys of the groups that came from the cache."""
    keys = groups.keys_of(requests)
    if requests and requests[0].change:
        # An instance that is being resized or moved must not count against itself.
        return groups.members(connection, keys, excluding=requests[0].instances[0]), set()
    # Groups that are counted by domain can be large, and the cache reads large groups faster.
    by_domain = (request for request in requests if dependencies_of(request).count_group_by_domain)
    cached = cache.read_groups(connection, groups.keys_of(it for it in by_domain if not it.may_have_claims))
    colocating = (request for request in requests if request.group and request.group.prefers_colocation)
    for key in groups.keys_of(colocating) & cached.keys():
        cached[key].shard_of = {host: cache.host_cache.shard_of[host] for host in cached[key].by_host}
    return cached | groups.members(connection, keys - cached.keys()), set(cached)


def _relevant_label_sets(connection: sa.Connection, requests: Sequence[Request]) -> dict[str, LabelSet]:
    """Return the label sets that affect the requests, by key.

    A stored label set affects a request if it matches one of the request's terms, or if its anti-affinity
    matches the request's labels.
    """
    terms = {term for request in requests for term in dependencies_of(request).terms}
    request_label_sets = {label_set for it in requests if it.labels and (label_set := topology_counts.label_set_of(it))}
    batch_index = LabelIndex(terms, request_label_sets)

    # `find_label_sets` tests only one requirement of each selector, so the whole selector is checked here.
    def is_relevant(label_set: LabelSet) -> bool:
        repelled = (each for term in label_set.anti_affinity for each in batch_index.label_sets_matching(term))
        return bool(batch_index.terms_matching(label_set)) or any(repelled)

    index_matches = label_index.find_label_sets(connection, terms, request_label_sets)
    return {key: label_set for key, label_set in index_matches.items() if is_relevant(label_set)}
