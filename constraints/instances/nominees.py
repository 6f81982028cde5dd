"""Keeps new instances from breaking the affinity, anti-affinity and spread rules of nominees.

A nominee is a queued request that has preempted other instances (its victims). Hosts are reserved for the nominee while
the victims leave. If another request broke the nominee's rules in the meantime, the victims would have been stopped for
nothing.
"""

from collections.abc import Sequence

import numpy as np

from shardsched.constraints.base import Constraint
from shardsched.engine.columns import Mask
from shardsched.engine.plugins.base import Filter
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import quoted
from shardsched.model.labels import relations
from shardsched.model.labels.topology_counts import domain_of, required_affinity
from shardsched.model.plugins import Rules
from shardsched.model.queue.nominees import Nominee
from shardsched.model.requests.request import Request


class NomineeRules(Constraint):
    """Applies the rules that link a request to the nominees of its project.

    The commit does not check these rules again. If a concurrent claim breaks them, the nominee chooses new victims.
    """

    def applies(self, request: Request) -> bool:
        return relations.has_relations(request)

    def request_filters(self, hosts: HostTable, request: Request, rules: Rules) -> Sequence[Filter]:
        # A request that is itself a nominee needs no check. It was checked against the earlier nominees, and the later
        # nominees were checked against it.
        if hosts.nominees.includes(request) or (request.change and request.change.is_in_place):
            return ()
        filters = []
        for identical_nominees in hosts.nominees.of_project(request.project):
            nominee_request = identical_nominees[0].request
            # Under a spread rule, the request must avoid the nominee's whole domain, because one more instance there
            # might use up the allowed skew.
            keys_to_avoid = relations.spread_keys(nominee_request, request)
            keys_to_avoid |= relations.spread_keys(request, nominee_request)
            keys_to_avoid |= relations.anti_affinity_keys(request, nominee_request)
            keys_to_join = _keys_to_join(hosts, request, nominee_request)
            filters += [ReservedDomains(identical_nominees, key, must_join=False) for key in sorted(keys_to_avoid)]
            filters += [ReservedDomains(identical_nominees, key, must_join=True) for key in keys_to_join]
        return filters


class ReservedDomains(Filter):
    """Passes the hosts outside the nominees' topology domains.

    With `must_join`, it passes the hosts inside those domains instead. `topology_key` is a label such as `rack`.
    """

    name = "held"  # The filter's name in refusals.

    def __init__(self, nominees: Sequence[Nominee], topology_key: str, *, must_join: bool) -> None:
        self._nominees, self._topology_key, self._must_join = nominees, topology_key, must_join

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        codes, code_of = hosts.domains.codes(self._topology_key), hosts.domains.numbering(self._topology_key).code_of
        domains = {domain_of(nominee.host, nominee.labels, self._topology_key) for nominee in self._nominees} - {None}
        return np.isin(codes, [code_of[domain] for domain in domains if domain in code_of], invert=not self._must_join)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        key = self._topology_key
        if self._must_join:
            instance = quoted(self._nominees[0].request.instances[0])
            return f"affinity needs the {key} that is reserved for {instance}, which waits for its victims"
        return f"anti-affinity or a spread rule reserves each host's {key} for a request that awaits its victims"


def _keys_to_join(hosts: HostTable, request: Request, nominee_request: Request) -> list[str]:
    """Return the topology keys, such as `rack`, whose value the request must share with a nominee.

    An affinity rule may match both requests while it matches no placed instance yet. The request that is placed first
    then decides the domain for both. This request must therefore go to the domain that is reserved for the nominee. The
    same is true of two members of a server group with the affinity policy.
    """
    keys = {
        term.over
        for term in (*required_affinity(request), *required_affinity(nominee_request))
        if relations.is_selected(request, term) and relations.is_selected(nominee_request, term)
        if not hosts.domains.topology_counts.matching(term).by_domain
    }
    group = nominee_request.group
    if group and group.policy == "affinity" and request.group_key == nominee_request.group_key:
        keys.add(group.over)
    return sorted(keys)
