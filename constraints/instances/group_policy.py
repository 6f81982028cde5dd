"""The constraint that all members of a server group (the request's `group`) state the same policy."""

from collections.abc import Iterator

from shardsched.constraints.base import Constraint, ProposedClaim
from shardsched.constraints.validation import check_positive
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import Conflict, InvalidInput, quoted
from shardsched.model.hosts.fleet import GroupMembers
from shardsched.model.labels.dependencies import Dependency
from shardsched.model.requests.overrides import Waiver
from shardsched.model.requests.request import HOST, Group, Request
from shardsched.model.text.names import check_name


class GroupPolicy(Constraint):
    """Validates the request's server group, and checks that its policy matches the policy of the placed members.

    The policies themselves are enforced in group_affinity.py and group_anti_affinity.py.
    """

    # No waiver skips the whole constraint. `Waiver.GROUP_POLICY` skips only the check in `_find_conflict`.
    waived_by = frozenset()

    def validate(self, request: Request) -> None:
        if not (group := request.group):
            return
        check_name(group.name, ("group", "name"))
        if group.max_per_host is not None:
            check_positive(group.max_per_host, ("group", "max_per_host"))
        check_name(group.over, ("group", "over"))
        if group.over != HOST and group.policy is None:
            cause = "`over` needs a `policy`; to spread a group, use the request's `spread`"
            raise InvalidInput(cause, ("group", "over"))
        if group.over != HOST and group.policy == "anti-affinity" and (group.max_per_host or 1) > 1:
            cause = f"anti-affinity over {quoted(group.over)} allows one member per domain; to allow more, use `spread`"
            raise InvalidInput(cause, ("group", "max_per_host"))

    def applies(self, request: Request) -> bool:
        return request.group is not None

    def dependencies(self, request: Request) -> Iterator[Dependency]:
        group = group_of(request)
        is_required = group.policy in ("affinity", "anti-affinity")
        needs_domains = group.over != HOST
        spans_shards = group.policy == "affinity" or needs_domains
        yield Dependency(
            is_required,
            spans_shards,
            is_group=True,
            needs_domains=needs_domains,
            is_broken_by_moves=group.policy == "affinity",
        )

    def prepare(self, hosts: HostTable, request: Request) -> None:
        # Add the members that Nova listed in the request, because shardsched's database may not have them yet.
        hosts.include_members(request, request.overrides.known_members)
        if conflict := _find_conflict(request, hosts.group(request)):
            raise Conflict(conflict)

    def allows(self, claim: ProposedClaim) -> bool:
        return not _find_conflict(claim.request, claim.group)


def group_of(request: Request) -> Group:
    assert request.group
    return request.group


def _find_conflict(request: Request, members: GroupMembers) -> str | None:
    """Return a message if the request's policy differs from that of the group's placed members."""
    return None if Waiver.GROUP_POLICY in request.waivers else members.policy_conflict(group_of(request))
