"""Describes which other instances a request's placement depends on.

Each constraint declares its dependencies, which determine what a worker reads, what a claim locks, and which
requests of one call must wait for each other. A "domain" is a topology domain, such as one host or one rack. A
"group" is a server group.
"""

from collections.abc import Iterable
from typing import NamedTuple

from shardsched.model.labels.topology_counts import AffinityTerm


class Dependency(NamedTuple):
    """One set of instances that a rule counts.

    If `term` is set, the rule counts the instances that match the term. If `is_group` is set, it counts the members of
    the request's group. Otherwise it counts the instances whose own anti-affinity matches the request's labels.
    """

    is_required: bool  # False if the rule is only a preference.
    # True if an instance in another shard can change the result. A host is in one shard, but a rack may be in several.
    spans_shards: bool
    term: AffinityTerm | None = None
    is_group: bool = False
    # True if the rule needs counts by domain. False if it needs only the number of group members on each host.
    needs_domains: bool = True
    # True if the rule needs the counted instances to stay where they are, as affinity and spread do. Anti-affinity does
    # not, because the scheduler refuses to move an instance to a place where it would break that rule.
    is_broken_by_moves: bool = True


class Dependencies(NamedTuple):
    """A summary of the dependencies of all of a request's constraints."""

    # True if the request depends on any other instance.
    depends_on_other_instances: bool = False
    # True if the request needs counts by topology domain, beyond the number of group members on each host.
    needs_domain_counts: bool = False
    # True if counts by domain can rule a host out, rather than only lower its score.
    can_exclude_hosts: bool = False
    # True if the members of the request's group must be counted by domain.
    count_group_by_domain: bool = False
    # True if a member of the group in another shard can change the result.
    group_spans_shards: bool = False
    # True if moving another instance can break one of the request's rules.
    is_broken_by_moves: bool = False
    terms: tuple[AffinityTerm, ...] = ()
    cross_shard_terms: tuple[AffinityTerm, ...] = ()
    # The required terms among `cross_shard_terms`. A claim must lock these in every shard.
    locked_terms: tuple[AffinityTerm, ...] = ()

    @classmethod
    def of(cls, dependencies: Iterable[Dependency]) -> "Dependencies":
        if not (all_dependencies := list(dependencies)):
            return NO_DEPENDENCIES
        by_domain = [each for each in all_dependencies if each.needs_domains]
        return cls(
            depends_on_other_instances=True,
            needs_domain_counts=bool(by_domain),
            can_exclude_hosts=any(each.is_required for each in by_domain),
            count_group_by_domain=any(each.is_group for each in by_domain),
            group_spans_shards=any(each.is_group and each.spans_shards for each in all_dependencies),
            is_broken_by_moves=any(each.is_broken_by_moves for each in all_dependencies),
            terms=tuple(each.term for each in all_dependencies if each.term),
            cross_shard_terms=tuple(each.term for each in all_dependencies if each.term and each.spans_shards),
            locked_terms=tuple(
                each.term for each in all_dependencies if each.term and each.spans_shards and each.is_required
            ),
        )


NO_DEPENDENCIES = Dependencies()
