"""Looks up a fleet's availability zones, and restricts requests to the default zone."""

from collections.abc import Mapping, Sequence

from shardsched.model.errors import InvalidInput, quoted
from shardsched.model.hosts.fleet import Node
from shardsched.model.hosts.inventory import ZONE_KEY
from shardsched.model.requests.overrides import NodeRule, Waiver
from shardsched.model.requests.request import Request


class AvailabilityZones:
    """A fleet's availability zones.

    `default` is the zone of the hosts whose aggregates name no zone. Only Nova has such a zone.
    """

    def __init__(self, aggregate_metadata: Mapping[str, Mapping[str, str]], default: str | None) -> None:
        self.default = default
        self._zone_of_aggregate = {
            key: metadata[ZONE_KEY] for key, metadata in aggregate_metadata.items() if ZONE_KEY in metadata
        }

    @property
    def names(self) -> list[str]:
        return sorted({*self._zone_of_aggregate.values(), *filter(None, [self.default])})

    def of_node(self, node: Node) -> Sequence[str | None]:
        return sorted(node.metadata.get(ZONE_KEY, ())) or [self.default]

    def require_known(self, zone: str) -> str:
        """Return the zone's name as the fleet spells it, or raise InvalidInput if the zone is unknown.

        In a Nova fleet the comparison ignores case, as Nova does.
        """
        if zone in (names := self.names):
            return zone
        if self.default and (match := next((name for name in names if name.lower() == zone.lower()), None)):
            return match
        hint = f"the zones are {', '.join(names)}" if names else f"no aggregate has the metadata {ZONE_KEY}"
        raise InvalidInput(f"--zone: no zone is named {quoted(zone)}; {hint}")

    def confine(self, request: Request) -> Request:
        """If a request asks for the default zone, restrict the request to that zone's hosts.

        If the fleet has no default zone, a request without a zone is restricted to the hosts that are in no zone.
        That is stricter than the scheduler, which may place a request without a zone on any host. Use this method only
        to count capacity by zone.
        """
        if request.zone != self.default:
            return request
        other_zone_aggregates = tuple(key for key, zone in self._zone_of_aggregate.items() if zone != self.default)
        rule = NodeRule(
            "zone",
            "aggregate",
            other_zone_aggregates,
            "each is in another zone",
            negate=True,
            limits_spread_domains=True,
        )
        # Skip the zone constraint. It reads zones only from aggregates, so it would refuse the default zone's hosts.
        waivers = request.overrides.waivers | {Waiver.ZONE}
        return request.with_overrides(node_rules=(*request.overrides.node_rules, rule), waivers=waivers)
