"""Builds the `openstack` commands and nova.conf options that make stock nova-scheduler respect isolated shards.

An isolated shard's hosts are only for the requests that are routed to that shard. The shard is open if nova-scheduler
would give its hosts to requests that are routed elsewhere. Otherwise it is closed.
"""

import contextlib
import dataclasses
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, Literal

import msgspec
from msgspec.structs import replace

from shardsched.adapters.nova.check import stock_isolation
from shardsched.adapters.nova.check.stock_isolation import FLAVOR_KEY, TENANT_KEY, OpenShard
from shardsched.adapters.nova.objects.request_spec import RequestSpec
from shardsched.adapters.nova.refusals import Refusal
from shardsched.adapters.nova.releases import CloudRelease
from shardsched.adapters.nova.request_spec.resources import build_resource_request
from shardsched.conf.routing.matching import RouteMatcher, routed_shards
from shardsched.conf.settings import Route, StockSettings
from shardsched.model.errors import quoted
from shardsched.model.hosts.inventory import SHARD_KEY, Aggregate
from shardsched.model.hosts.isolation import isolated_shards
from shardsched.model.requests.request import Flavor, Request, Traits

# The length of Nova's column for a value of aggregate metadata.
_MAX_VALUE_LENGTH: Final = 255
_PLACEMENT_COMMAND: Final = "openstack --os-placement-api-version 1.6"
# The route conditions that a request can meet through its flavor alone.
_ROUTE_KEYS_OF_FLAVOR: Final = frozenset({"flavor", "extra_specs", "resources", "traits"})
_GLOB: Final = re.compile(r"[*?\[]")


class ShardFinding(msgspec.Struct, frozen=True):
    """An isolated shard that is open under nova-scheduler, with the commands and options that would close it."""

    shard: str
    detail: str
    commands: tuple[str, ...]  # Shell commands, in the order in which to run them.
    nova_conf: dict[str, dict[str, str]]  # Options by section. They include those of the earlier findings.
    notes: tuple[str, ...]
    problem: Literal["open_under_stock"] = "open_under_stock"


@dataclass
class _AccessRule:
    """One way to limit the requests that nova-scheduler admits to a shard's hosts."""

    metadata: dict[str, str]  # The metadata to set on the shard's aggregates.
    filter_name: str | None = None  # None if the rule is a required trait, which a pre-filter enforces.
    commands: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class StockIsolationCheck:
    """Finds the open shards, and works out how to close each of them."""

    aggregates: Sequence[Aggregate]
    routes: Sequence[Route]
    stock: StockSettings
    flavors: Mapping[str, RequestSpec]  # For each flavor id, a RequestSpec that has only that flavor.
    providers_of: Callable[[str], Iterable[str]]  # Returns the uuids of a host's root providers.
    release: CloudRelease = field(default_factory=CloudRelease)

    def findings(self) -> Iterator[ShardFinding]:
        stock = self.stock
        for shard in stock_isolation.find_open_shards(self.aggregates, self.routes, self.stock):
            rules, notes = self._choose_access_rules(shard)
            stock = _with_access_rules(stock, rules)
            removals, removal_notes = self._host_removal_commands(shard)
            commands = [*removals, *(command for rule in rules for command in rule.commands)]
            # Change the aggregates last. If an aggregate required a trait before the flavors and images had it, the
            # shard's requests would be refused.
            commands += self._metadata_commands(shard, rules)
            notes += [*removal_notes, *(note for rule in rules for note in rule.notes)]
            yield ShardFinding(
                shard.name, _describe(shard), tuple(commands), self._changed_options(stock), tuple(notes)
            )

    def _choose_access_rules(self, shard: OpenShard) -> tuple[list[_AccessRule], list[str]]:
        """Return the simplest rules that close the shard, and any notes for the operator.

        A limit by flavor is tried before a required trait, because a trait cannot be added to the requests of existing
        servers.
        """
        if self._is_closed_by(shard, []):
            return [], []
        routes = [route for route in self.routes if shard.name in route.all_shards]
        project_rules = self._project_rules(routes)
        alternatives = [[], self._flavor_rules(routes), self._trait_rules(shard, routes)]
        # Try each alternative alone, and then each together with the rules that admit only the routes' projects.
        for rules in (*alternatives, *([*project_rules, *alternative] for alternative in alternatives)):
            if self._is_closed_by(shard, rules):
                return rules, []
        if not routes:
            return [], ["No route leads to the shard. Add one, and check again."]
        note = (
            "No command can close the shard. nova-scheduler can restrict a host only if it is in one of the shard's "
            "aggregates, and only by flavor, by trait, or by project if each of the shard's routes lists project ids. "
            "Change the routes, or disable the hosts before nova-scheduler runs."
        )
        return [], [note]

    def _is_closed_by(self, shard: OpenShard, rules: Sequence[_AccessRule]) -> bool:
        metadata = {key: value for rule in rules for key, value in rule.metadata.items()}
        aggregates = [
            replace(aggregate, metadata=aggregate.metadata | metadata)
            if _has_open_hosts(aggregate, shard)
            else aggregate
            for aggregate in self.aggregates
        ]
        still_open = stock_isolation.find_open_shards(aggregates, self.routes, _with_access_rules(self.stock, rules))
        return not any(other.name == shard.name and other.admits_requests_routed_elsewhere for other in still_open)

    def _project_rules(self, routes: Sequence[Route]) -> list[_AccessRule]:
        projects = sorted({project for route in routes for project in route.match.get("project", ("*",))})
        if not projects or any(map(_GLOB.search, projects)):
            return []
        # Nova's pre-filter `limit_tenants_to_placement_aggregate` reads each value as a single project, so it needs one
        # key for each project. Without that pre-filter, each key lists as many projects as fit, because Nova 29's
        # AggregateMultiTenancyIsolation reads only the first key.
        per_key = _MAX_VALUE_LENGTH // (max(map(len, projects)) + 1) or 1
        per_key = 1 if self.stock.limit_tenants_to_placement_aggregate else per_key
        values = (",".join(projects[start : start + per_key]) for start in range(0, len(projects), per_key))
        metadata = {f"{TENANT_KEY}{number or ''}": value for number, value in enumerate(values)}
        notes = [f"Nova 29 reads only {TENANT_KEY}, and ignores the numbered keys."] if len(metadata) > 1 else []
        return [_AccessRule(metadata, stock_isolation.TENANT_FILTER, notes=notes)]

    def _flavor_rules(self, routes: Sequence[Route]) -> list[_AccessRule]:
        globs = tuple(glob for route in routes for glob in route.match.get("flavor", ()))
        if not globs or not all("flavor" in route.match for route in routes):
            return []
        matcher = RouteMatcher(Route("flavors", {"flavor": globs}, ()))
        names = sorted(
            request.flavor.name or "" for request in self._flavor_requests().values() if matcher.matches(request)
        )
        value = ",".join(names)
        if not value or len(value) > _MAX_VALUE_LENGTH or any("," in name for name in names):
            return []
        note = f"Add each new flavor of the shard to {FLAVOR_KEY}, because both schedulers apply that key."
        return [_AccessRule({FLAVOR_KEY: value}, stock_isolation.FLAVOR_FILTER, notes=[note])]

    def _trait_rules(self, shard: OpenShard, routes: Sequence[Route]) -> list[_AccessRule]:
        route_traits = {trait for route in routes for trait in route.match.get("traits", ("*",))}
        if len(route_traits) == 1 and not _GLOB.search(trait := min(route_traits)):
            # Every request of the shard already requires this trait.
            return [_AccessRule({f"trait:{trait}": "required"})]
        trait = f"CUSTOM_SHARD_{shard.name.upper().replace('-', '_')}"
        trait_property = f"trait:{trait}=required"
        rule = _AccessRule({f"trait:{trait}": "required"}, commands=[f"{_PLACEMENT_COMMAND} trait create {trait}"])
        hosts = {
            host
            for aggregate in self.aggregates
            if aggregate.metadata.get(SHARD_KEY) == shard.name
            for host in aggregate.hosts
        }
        rule.commands += [_add_trait_command(uuid, trait) for host in sorted(hosts) for uuid in self.providers_of(host)]
        for flavor_id, request in self._flavor_requests().items():
            if shard.name in routed_shards(self.routes, request) and trait not in request.traits.required:
                rule.commands.append(f"openstack flavor set --property {trait_property} -- {shlex.quote(flavor_id)}")
        for route in routes:
            if image_commands := list(_image_property_commands(route, trait_property)):
                rule.commands += image_commands
            elif not route.match.keys() <= _ROUTE_KEYS_OF_FLAVOR:
                rule.notes.append(
                    f"Give the route {route.name} flavors or images of its own that have {trait_property}."
                )
        rule.notes.append(
            f"The shard's new hosts need {trait}, and its new flavors, images and volumes need {trait_property}."
        )
        # A request whose flavor or image has the trait may match an earlier route, and so go to another shard.
        possible_routes = self.routes[: self.routes.index(routes[-1]) + 1] if routes else ()
        possible_shards = {name for route in possible_routes for name in route.all_shards}
        if other_shards := ", ".join(sorted(possible_shards - {shard.name})):
            rule.notes.append(
                f"If a request that requires {trait} is routed to {other_shards}, it fits only hosts with that trait."
            )
        rule.notes.append(
            "The shard's existing servers do not require the trait, so they cannot move within it while "
            "enable_isolated_aggregate_filtering is on. Turning that option off in shardsched.conf affects only "
            "shardsched."
        )
        return [rule]

    def _flavor_requests(self) -> dict[str, Request]:
        """Return a request for each flavor, by flavor id. Each request has only the fields that routes match on."""
        requests = {}
        for flavor_id, spec in sorted(self.flavors.items()):
            with contextlib.suppress(Refusal):
                wanted = build_resource_request(spec, self.release)
                flavor, traits = Flavor(spec.flavor.name, spec.flavor.extra_specs), tuple(wanted.group_traits)
                requests[flavor_id] = Request((), dict(wanted.resources), flavor=flavor, traits=Traits(traits))
        return requests

    def _metadata_commands(self, shard: OpenShard, rules: Sequence[_AccessRule]) -> Iterator[str]:
        for aggregate in (aggregate for aggregate in self.aggregates if _has_open_hosts(aggregate, shard)):
            entries = (entry for rule in rules for entry in rule.metadata.items())
            if new_entries := [f"{key}={value}" for key, value in entries if aggregate.metadata.get(key) != value]:
                options = (word for entry in new_entries for word in ("--property", entry))
                yield shlex.join(["openstack", "aggregate", "set", *options, "--", aggregate.name])

    def _host_removal_commands(self, shard: OpenShard) -> tuple[list[str], list[str]]:
        """Return commands that remove this shard's hosts from other shards, and notes for the operator.

        If the other shard is isolated too, only the operator can choose between them, so the host gets a note instead.
        """
        isolated, commands, notes = isolated_shards(self.aggregates), [], []
        for aggregate in self.aggregates:
            other_shard = aggregate.metadata.get(SHARD_KEY, shard.name)
            if other_shard == shard.name:
                continue
            for host in sorted(set(shard.shared_hosts).intersection(aggregate.hosts)):
                if other_shard in isolated:
                    notes.append(f"Remove the host {quoted(host)} from either this shard or the shard {other_shard}.")
                else:
                    commands.append(f"openstack aggregate remove host -- {shlex.join([aggregate.name, host])}")
        return commands, notes

    def _changed_options(self, wanted: StockSettings) -> dict[str, dict[str, str]]:
        options = {}
        if wanted.enable_isolated_aggregate_filtering != self.stock.enable_isolated_aggregate_filtering:
            options["scheduler"] = {"enable_isolated_aggregate_filtering": "true"}
        if wanted.enabled_filters != self.stock.enabled_filters:
            options["filter_scheduler"] = {"enabled_filters": ",".join(wanted.enabled_filters)}
        return options


def _has_open_hosts(aggregate: Aggregate, shard: OpenShard) -> bool:
    return aggregate.metadata.get(SHARD_KEY) == shard.name and not set(shard.open_hosts).isdisjoint(aggregate.hosts)


def _with_access_rules(stock: StockSettings, rules: Sequence[_AccessRule]) -> StockSettings:
    filters = dict.fromkeys((*stock.enabled_filters, *(rule.filter_name for rule in rules if rule.filter_name)))
    uses_traits = stock.enable_isolated_aggregate_filtering or any(not rule.filter_name for rule in rules)
    return dataclasses.replace(stock, enabled_filters=tuple(filters), enable_isolated_aggregate_filtering=uses_traits)


def _add_trait_command(provider: str, trait: str) -> str:
    """Return a command that adds a trait to a resource provider.

    `trait set` replaces all of the provider's traits, so the command first reads them with `trait list`. If that fails,
    `trait set` is not run, because it would erase the existing traits.
    """
    command, uuid = f"{_PLACEMENT_COMMAND} resource provider trait", shlex.quote(provider)
    all_traits = f"$(printf '%s\\n' $traits {trait} | sort -u | sed 's/^/--trait /')"
    return f"traits=$({command} list -f value {uuid}) && {command} set {all_traits} {uuid}"


def _image_property_commands(route: Route, image_property: str) -> Iterator[str]:
    """Yield commands that set a property on the route's images.

    This is possible only if the route's only key is `image` or `image_properties`, and its patterns have no globs.
    """
    option = {"image": "--name", "image_properties": "--property"}.get(",".join(route.match))
    patterns = [pattern for patterns in route.match.values() for pattern in patterns]
    if option and not any(map(_GLOB.search, patterns)):
        for pattern in patterns:
            value = pattern if option == "--name" else "=".join(part.strip() for part in pattern.split("=", 1))
            images = f"openstack image list --all {shlex.quote(f'{option}={value}')} -f value -c ID"
            yield f"{images} | xargs -r -n 1 openstack image set --property {image_property}"


def _describe(shard: OpenShard) -> str:
    causes = []
    if shard.admits_requests_routed_elsewhere:
        causes.append("nova-scheduler would give its hosts to requests that are routed elsewhere")
    if shard.shared_hosts:
        count = len(shard.shared_hosts)
        causes.append(f"nova-scheduler would use its hosts that are also in another shard ({count:,} in all)")
    return ", and ".join(causes)
