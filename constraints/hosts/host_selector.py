"""The request's `host_selector` and `host_preferences`, which match the labels of hosts."""

from collections.abc import Iterator

import numpy as np

from shardsched.constraints.audit import FleetSnapshot, Violation, is_verified
from shardsched.constraints.base import PreferenceWeigher, ProposedClaim, SimpleConstraint
from shardsched.constraints.validation import check_at, check_each, check_selector, check_weight
from shardsched.engine.columns import Mask, Vector
from shardsched.engine.table.host_table import HostTable
from shardsched.model import selectors
from shardsched.model.errors import InvalidInput, quoted, suggestion
from shardsched.model.hosts.fleet import Node, PlacedInstance
from shardsched.model.plugins import Option
from shardsched.model.requests.request import Preference, Request
from shardsched.model.selectors import Requirement, Selector
from shardsched.model.text.phrases import abbreviate

_MAX_REQUIREMENTS_TESTED = 16


class HostSelector(SimpleConstraint):
    name = "host_selector"
    reads_use = False  # The filter does not read resource usage, so its result is cached.

    def validate(self, request: Request) -> None:
        if isinstance(request.host_selector, tuple):
            if not request.host_selector:
                raise InvalidInput("list at least one selector, or leave the field out", ("host_selector",))
            check_each(request.host_selector, check_selector, ("host_selector",))
        elif request.host_selector is not None:
            check_at(("host_selector",), check_selector, request.host_selector)
        if request.host_preferences:
            check_each(request.host_preferences, _check_preference, ("host_preferences",))

    def applies(self, request: Request) -> bool:
        return bool(request.host_selector)

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return _matching_hosts(hosts, *selectors.alternatives(request.host_selector))

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        """Say why the hosts in `left`, which passed the earlier filters, all fail."""
        alternatives = selectors.alternatives(request.host_selector)
        if len(alternatives) == 1:
            # Look for one requirement that every remaining host fails. Testing a requirement reads every host, so test
            # only the requirements that the first remaining host fails.
            labels = hosts.nodes[int(left.argmax())].labels if left.any() else {}
            failed = [requirement for requirement in alternatives[0].requirements if not requirement.matches(labels)]
            for requirement in failed[:_MAX_REQUIREMENTS_TESTED]:
                selector = Selector((requirement,))
                if not (_matching_hosts(hosts, selector) & left).any():
                    has_label = Selector((Requirement(requirement.key, "exists"),))
                    if _matching_hosts(hosts, has_label).any():
                        return f"none matches {quoted(str(selector))}"
                    return describe_missing_label(hosts, requirement.key)
        return f"none matches {' or '.join(quoted(str(selector)) for selector in alternatives)}"

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        alternatives, labels = selectors.alternatives(request.host_selector), hosts.nodes[row].labels
        unmet_keys = (
            requirement.key
            for selector in alternatives
            for requirement in selector.requirements
            if not requirement.matches(labels)
        )
        values = [f"{key}={labels[key]}" if key in labels else f"no label {key}" for key in dict.fromkeys(unmet_keys)]
        required = " or ".join(quoted(str(selector)) for selector in alternatives)
        return f"it has {abbreviate(values)}, which does not match {required}"

    def allows(self, claim: ProposedClaim) -> bool:
        return _matches(claim.request, claim.selection.node)

    def needs_audit(self, request: Request, node: Node) -> bool:
        return True

    def violations(self, placed: PlacedInstance, node: Node, fleet: FleetSnapshot) -> Iterator[Violation]:
        if not _matches(placed.request, node):
            detail = f"is on {node.host}, which its host_selector does not match"
            # The scheduler is at fault only if it checked the rule and the host has not changed since.
            yield Violation.of(placed, self.name, detail, is_scheduler_fault=is_verified(placed))


class HostPreferenceWeigher(PreferenceWeigher):
    """Weighs a host by the sum of the weights of the `host_preferences` that it matches."""

    multiplier_option = "host_preference_weight_multiplier"
    options = (Option(multiplier_option, float, 2.0, "How much a request's host_preferences count.", 0),)
    minval = 0.0

    def applies(self, request: Request) -> bool:
        return bool(request.host_preferences)

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        total = np.zeros(len(hosts))
        for preference in request.host_preferences:
            total += preference.weight * _matching_hosts(hosts, selectors.parse(preference.selector))
        return total


def describe_missing_label(hosts: HostTable, key: str) -> str:
    label_keys = {name for node in hosts.nodes for name in node.labels}
    return f"none has the label {quoted(key)}{'' if key in label_keys else suggestion(key, label_keys)}"


def _matching_hosts(hosts: HostTable, *alternatives: Selector) -> Mask:
    return hosts.where((HostSelector, alternatives), lambda node: selectors.any_matches(alternatives, node.labels))


def _matches(request: Request, node: Node) -> bool:
    return selectors.any_matches(selectors.alternatives(request.host_selector), node.labels)


def _check_preference(preference: Preference) -> None:
    check_weight(preference.weight)
    check_at(("selector",), check_selector, preference.selector)
