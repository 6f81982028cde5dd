"""Finds the hard rules that link two requests. Each function returns the topology keys of those rules."""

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
    """Return whether the request can be linked to any other request by a rule."""
    return bool(request.labels or request.group or request.affinity or request.anti_affinity or request.spread)


def anti_affinity_keys(request: Request, other: Request) -> set[str]:
    """Return the keys over which the anti-affinity of either request, or of their group, keeps them apart."""
    keys = {term.over for term in required_anti_affinity(request) if is_selected(other, term)}
    keys |= {term.over for term in required_anti_affinity(other) if is_selected(request, term)}
    if (group := request.group) and request.group_key == other.group_key:
        keys |= {group.over} if group.policy == "anti-affinity" else {HOST} if group.host_limit else set()
    return keys


def affinity_keys(request: Request, other: Request) -> set[str]:
    """Return the keys over which the affinity of `request`, or of its group, counts `other`."""
    keys = {term.over for term in required_affinity(request) if is_selected(other, term)}
    if (group := request.group) and group.policy == "affinity" and request.group_key == other.group_key:
        keys.add(group.over)
    return keys


def spread_keys(request: Request, other: Request) -> set[str]:
    """Return the keys over which a hard spread of `request` counts `other`."""
    return {
        rule.over
        for rule in request.spread
        if not rule.soft
        and (is_selected(other, term_of(request, rule)) if rule.selector else request.group_key == other.group_key)
    }


def is_selected(request: Request, term: AffinityTerm) -> bool:
    label_set = label_set_of(request)
    return label_set is not None and matches_term(label_set, term)
