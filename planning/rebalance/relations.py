"""Finds the instances that are linked by a server group, an affinity rule or a spread rule.

After a move, only the linked instances need to be checked again.
"""

from collections.abc import Iterable, Mapping

from shardsched.constraints.registry import dependencies_of
from shardsched.model.hosts.fleet import PlacedInstance
from shardsched.model.labels.topology_counts import AffinityTerm, LabelIndex, LabelSet, label_set_of


class InstanceRelations:
    """A two-way index of which instances each rule counts, and which rules count each instance.

    A rule "counts" the instances that match its selector, or the members of its server group. The index depends only
    on the instances' requests, so no move changes it.
    """

    def __init__(self, instances: Mapping[str, PlacedInstance]) -> None:
        self._instances = {
            name: placed
            for name, placed in instances.items()
            if dependencies_of(placed.request).depends_on_other_instances
        }
        self._with_labels: dict[LabelSet, list[str]] = {}
        self._with_term: dict[AffinityTerm, list[str]] = {}
        self._members: dict[str | None, list[str]] = {}
        for name, placed in self._instances.items():
            if label_set := label_set_of(placed.request):
                self._with_labels.setdefault(label_set, []).append(name)
            for term in dependencies_of(placed.request).terms:
                self._with_term.setdefault(term, []).append(name)
            if placed.request.group:
                self._members.setdefault(placed.request.group_key, []).append(name)
        self._index = LabelIndex(self._with_term, self._with_labels)

    def related(self) -> list[str]:
        """Return every instance that has a server group, labels, or a rule about other instances."""
        return list(self._instances)

    def instances_with_rules_about(self, names: Iterable[str]) -> set[str]:
        """Return the instances that have a rule which counts any of these instances."""
        requests = [self._instances[name].request for name in names if name in self._instances]
        label_sets = {label_set for request in requests if (label_set := label_set_of(request))}
        terms = {term for label_set in label_sets for term in self._index.terms_matching(label_set)}
        groups = {request.group_key for request in requests if request.group}
        return set().union(*(self._with_term[term] for term in terms), *(self._members[key] for key in groups))

    def instances_counted_by_rules_of(self, names: Iterable[str]) -> set[str]:
        """Return the instances that are counted by a rule of any of these instances."""
        requests = [self._instances[name].request for name in names if name in self._instances]
        terms = {term for request in requests for term in dependencies_of(request).terms}
        label_sets = {label_set for term in terms for label_set in self._index.label_sets_matching(term)}
        groups = {request.group_key for request in requests if request.group}
        return set().union(*(self._with_labels[each] for each in label_sets), *(self._members[key] for key in groups))
