"""Finds the hard affinity, anti-affinity and spread rules that link two requests.

The `*_keys` functions return the topology keys of those rules, such as `host` or `rack`. A rule stores its topology
key in the field `over`.
"""

from shardsched.model.labels.topology_counts import (
    AffinityTerm,
    label_set_of,
    matches_term,
    required_affinity,
    required_anti_affinity,
    term_of,
)
from shardsched.model.requests.request import HOST, Request


def has_relations(request: Request) -> bool:
    """Return whether the `*_keys` functions can link the request to any other request.

    To learn whether any constraint depends on other instances, use `dependencies_of` in `constraints.registry`.
    """
    return bool(request.labels or request.group or request.affinity or request.anti_affinity or request.spread)


def anti_affinity_keys(request: Request, other: Request) -> set[str]:
    """Return the keys of the anti-affinity rules that keep the two requests apart.

    A rule may come from either request, or from a server group that both are in.
    """
    keys = {term.over for term in required_anti_affinity(request) if is_selected(other, term)}
    keys |= {term.over for term in required_anti_affinity(other) if is_selected(request, term)}
    if (group := request.group) and request.group_key == other.group_key:
        if group.policy == "anti-affinity":
            keys.add(group.over)
        elif group.host_limit:
            keys.add(HOST)
    return keys


def affinity_keys(request: Request, other: Request) -> set[str]:
    """Return the keys of the affinity rules that `other` matches.

    A rule may come from `request` or from its server group.
    """
    keys = {term.over for term in required_affinity(request) if is_selected(other, term)}
    if (group := request.group) and group.policy == "affinity" and request.group_key == other.group_key:
        keys.add(group.over)
    return keys


def spread_keys(request: Request, other: Request) -> set[str]:
    """Return the keys of the hard spread rules of `request` that count the instances of `other`."""
    return {
        rule.over
        for rule in request.spread
        if not rule.soft
        and (is_selected(other, term_of(request, rule)) if rule.selector else request.group_key == other.group_key)
    }


def is_selected(request: Request, term: AffinityTerm) -> bool:
    """Return whether the term's selector matches the request's instances."""
    label_set = label_set_of(request)
    return label_set is not None and matches_term(label_set, term)
