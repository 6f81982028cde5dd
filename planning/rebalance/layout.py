"""Where every instance will be once the moves that are planned have ended, and which rules then do not hold."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Final, NamedTuple

from msgspec.structs import replace

from shardsched.db.sql.database import chunks
from shardsched.engine.filters.silence import NotSilent
from shardsched.engine.filters.terms import CellAnswers
from shardsched.engine.violations import find_violations
from shardsched.model.daemon_sets import INSTANCE_PREFIX
from shardsched.model.fleet import Node, PlacedInstance
from shardsched.model.request import Request
from shardsched.planning.sandbox import Sandbox

# These say that a host takes no more for now, and not that an instance is wrong to be there.
_PASSING: Final = (NotSilent.name, CellAnswers.name, "max_instances_per_host")


class Cause(NamedTuple):
    """Why an instance should move. `rule` is a word for programs, and `how` goes on from the instance's name."""

    rule: str
    how: str


class Layout:
    """Daemons are in no one's way and never move, so they count only for others' rules.

    In a mirror, `asked` has for each instance the request that Nova would send to move it.
    """

    def __init__(self, sandbox: Sandbox, asked: Mapping[str, Request] | None = None) -> None:
        self._sandbox = sandbox
        self.shards = sandbox.shards()
        self.nodes = {node.id: node for state in self.shards.values() for node in state.hosts.nodes}
        self.shard_of = {node.host: shard for shard, state in self.shards.items() for node in state.hosts.nodes}
        self.nodes_of: dict[str, list[Node]] = {}
        for node in self.nodes.values():
            self.nodes_of.setdefault(node.host, []).append(node)
        self.occupants = {
            each.instance: each for each in sandbox.database.list_instances() if each.node_id in self.nodes
        }
        for instance, each in self.occupants.items() if asked is not None else ():
            request = asked and asked.get(instance)
            self.occupants[instance] = each._replace(request=request) if request else each._replace(is_final=False)
        self.on: dict[str, set[str]] = {host: set() for host in self.nodes_of}
        self._groups: dict[str, list[str]] = {}
        for each in self.occupants.values():
            if not each.instance.startswith(INSTANCE_PREFIX):
                self.on[self.host_of(each.instance)].add(each.instance)
            if each.group_key:
                self._groups.setdefault(each.group_key, []).append(each.instance)
        self._related = [name for name, each in self.occupants.items() if _is_related(each.request)]

    def host_of(self, instance: str) -> str:
        return self.nodes[self.occupants[instance].node_id].host

    def hosts_of_group(self, occupant: PlacedInstance) -> set[str]:
        return set(map(self.host_of, self._groups.get(occupant.group_key or "", ())))

    def put(self, occupant: PlacedInstance) -> None:
        self.on[self.host_of(occupant.instance)].remove(occupant.instance)
        self.occupants[occupant.instance] = occupant
        self.on[self.host_of(occupant.instance)].add(occupant.instance)

    def misplaced(self) -> dict[str, Cause]:
        """The instances that their own shard or host no longer suits, whoever else is where."""
        causes: dict[str, Cause] = {}
        settled = (each for each in self.occupants.values() if each.is_final)
        # Like shapes side by side, so that the engine prepares each once.
        listed = sorted((it for it in settled if not it.instance.startswith(INSTANCE_PREFIX)), key=_shape)
        for some in chunks(listed):
            routed = self._sandbox.routed([self._as_new(each) for each in some])
            for each, (request, shards) in zip(some, routed, strict=True):
                node = self.nodes[each.node_id]
                if (shard := self.shard_of[node.host]) not in shards:
                    how = f"is in the shard {shard}, and its route leads to {', '.join(sorted(shards))}"
                    causes[each.instance] = Cause("shard", how)
                    continue
                steps = self.shards[shard].engine(request.profile).objections(replace(request, host=None), node)
                if steps := [step for step in steps if step not in _PASSING]:
                    causes[each.instance] = Cause(steps[0], f"would not pass {', '.join(steps)} on {node.host}")
        return dict(sorted(causes.items()))

    def at_odds(self, projects: Collection[str | None] | None = None) -> dict[str, Cause]:
        """The instances that break a rule by where others are. Such rules never reach beyond a project."""
        related = [self.occupants[name] for name in self._related]
        related = [each for each in related if projects is None or each.request.project in projects]
        found = find_violations(related, {shard: state.hosts.nodes for shard, state in self.shards.items()})
        causes = {breach.instance: Cause(breach.rule, breach.how) for breach in reversed(found)}
        for key in {each.group_key for each in related if each.group_key}:
            causes.update(self._against_group(self._groups[key]))
        return {name: cause for name, cause in sorted(causes.items()) if not name.startswith(INSTANCE_PREFIX)}

    def _against_group(self, members: list[str]) -> Iterator[tuple[str, Cause]]:
        """The rules over hosts, which only adoption and forcing can break."""
        counts = Counter(map(self.host_of, members))
        home = max(sorted(counts), key=counts.__getitem__)
        for instance in members:
            group, host = self.occupants[instance].request.group, self.host_of(instance)
            if group and group.binds_host and host != home:
                yield instance, Cause("group", f"is on {host}, and the group {group.name} is on {home}")
            elif group and group.host_limit and counts[host] > group.host_limit:
                yield instance, Cause("group", f"is one of {counts[host]} members of the group {group.name} on {host}")

    def _as_new(self, occupant: PlacedInstance) -> Request:
        """Its request as if it came now. Only a host that it asked for and is still on decides its shard."""
        request = occupant.request
        if request.terms:
            return replace(request, exclude=(), terms=replace(request.terms, present_host=None))
        return replace(request, instances=(occupant.instance,), host=request.host if self.is_pinned(occupant) else None)

    def is_pinned(self, occupant: PlacedInstance) -> bool:
        return not occupant.is_excused and occupant.request.host == self.nodes[occupant.node_id].host


def _is_related(request: Request) -> bool:
    return request.group is not None or request.has_neighbours


def _shape(occupant: PlacedInstance) -> int:
    return id(occupant.request)
