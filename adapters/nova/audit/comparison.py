"""Finds the allocations that disagree with Nova's records, and builds the command that repairs each of them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Final, Literal

from shardsched.adapters.nova.audit import commands
from shardsched.adapters.nova.audit.nova_records import Amounts, MigrationRecord, NovaRecords, ServerRecord, ServerSize
from shardsched.adapters.nova.audit.placement_records import PlacementRecords, ProviderRecord
from shardsched.adapters.nova.placement.client import AmountsByProvider
from shardsched.db.reporting.audit import Finding
from shardsched.model.errors import quoted

# Only the flavor decides these amounts. Ports, PCI devices and accelerators may add to any other class.
_FLAVOR_CLASSES: Final = frozenset(("VCPU", "PCPU", "MEMORY_MB", "DISK_GB"))
_NOVA_CONSUMER_TYPES: Final = (None, "INSTANCE", "MIGRATION")
# If a repair command's provider cannot be determined, this prefix and the resource class stand in for its UUID.
_PLACEHOLDER_PREFIX: Final = "PROVIDER_OF_"


class AllocationComparison:
    """Compares one snapshot of Nova's records with one snapshot of Placement's. It does no I/O.

    In the methods below, `held` is a consumer's allocations. `root` is the root provider's UUID for the compute node
    that Nova says the server is on. A server's `size` has the amounts that its flavor needs.
    """

    def __init__(self, nova: NovaRecords, placement: PlacementRecords) -> None:
        self._nova, self._placement, self._providers = nova, placement, placement.providers
        self._node_uuids = {(node.host, node.name): node.uuid for node in nova.nodes.values() if not node.is_deleted}
        self._is_bare_metal_by_root = _find_compute_providers(nova, placement)
        self._trees: dict[str, list[ProviderRecord]] = defaultdict(list)
        for provider in placement.providers.values():
            self._trees[provider.root].append(provider)
        self._sharing_providers = [provider for provider in placement.providers.values() if provider.is_sharing]
        # A server counts as moving only if its unfinished migration still has an allocation, because old clouds have
        # many migrations that never got a final status.
        migrations = (nova.migrations[uuid] for uuid in nova.migrations.keys() & placement.allocations.keys())
        self._moving_servers = {migration.server for migration in migrations if migration.is_in_progress}
        self._evacuated_from: dict[str, set[tuple[str, str]]] = defaultdict(set)
        for migration in nova.migrations.values():
            if migration.is_uncleaned_evacuation:
                self._evacuated_from[migration.server].add(migration.source)

    def findings(self) -> Iterator[Finding]:
        nova = self._nova
        for consumer in {*self._placement.allocations, *nova.servers} - nova.unavailable_servers:
            held = self._placement.allocations.get(consumer, {})
            if server := nova.servers.get(consumer):
                finding = None if self.is_in_flight(server) else self._check_server(server, held)
            elif migration := nova.migrations.get(consumer):
                finding = self._check_migration(migration, held)
            else:
                finding = self._check_unknown_consumer(consumer, held)
            if finding:
                yield finding

    def is_in_flight(self, server: ServerRecord) -> bool:
        """Return whether an operation on the server is in progress, so that its allocations may still change."""
        return server.is_busy or server.uuid in self._moving_servers

    def _check_unknown_consumer(self, consumer: str, held: AmountsByProvider) -> Finding | None:
        def holds_server_resources(provider: str) -> bool:
            if provider not in self._is_bare_metal_by_root:  # The provider is not a compute node.
                return False
            return self._is_bare_metal_by_root[provider] or not _FLAVOR_CLASSES.isdisjoint(held[provider])

        if self._placement.consumer_types.get(consumer) in _NOVA_CONSUMER_TYPES and any(
            map(holds_server_resources, held)
        ):
            message = f"{consumer} holds {self._describe(held)}, but Nova has no such server or migration"
            return Finding("fault", "leaked_allocation", consumer, message, (commands.delete_allocations(consumer),))
        return None

    def _check_migration(self, migration: MigrationRecord, held: AmountsByProvider) -> Finding | None:
        server = self._nova.servers.get(migration.server)
        if migration.server in self._nova.unavailable_servers or (server and server.is_busy):
            return None
        name = server.name if server else None
        subject = f"the migration {migration.uuid} of {_label(server) if server else migration.server}"
        message = f"{subject} holds {self._describe(held)}"
        if migration.is_in_progress:
            # Only the operator can tell whether the hypervisors are still working, so no command is given.
            message += f" and has the status {migration.status}, but the server has no task; check whether it is stuck"
            return Finding("notice", "migration", migration.uuid, message, name=name)
        message += f", but has ended with the status {migration.status}"
        fix = (commands.delete_allocations(migration.uuid),)
        return Finding("fault", "leaked_allocation", migration.uuid, message, fix, name)

    def _check_server(self, server: ServerRecord, held: AmountsByProvider) -> Finding | None:
        if server.is_deleted or server.host is None:
            if not held:
                return None
            problem = f"holds {self._describe(held)}, but {'is deleted' if server.is_deleted else 'is on no host'}"
            return _finding("fault", "leaked_allocation", server, problem, commands.delete_allocations(server.uuid))
        root = self._node_uuids.get((server.host, server.node or ""))
        if root is None or root not in self._providers:
            lacking = "Nova has no compute node" if root is None else "Placement has no resource provider"
            problem = f"is on {server.host}, but {lacking} for {quoted(server.node)}; check that host's nova-compute"
            return _finding("notice", "node", server, problem)
        return self._check_placed_server(server, root, held)

    def _check_placed_server(self, server: ServerRecord, root: str, held: AmountsByProvider) -> Finding | None:
        on_own_host, on_evacuation_sources, misplaced = self._split_by_host(server, root, held)
        if not any(self._providers[uuid].root == root for uuid in on_own_host):
            if misplaced:
                check, problem = "wrong_host", f"is on {server.host}, but holds {self._describe(misplaced)}"
            else:
                check, problem = "missing_allocation", f"is on {server.host}, but has no allocation there"
            if not held and self._can_nova_heal(server, root):
                return _finding("fault", check, server, problem, commands.heal_allocations(server))
            # Amounts that the flavor does not explain, such as a port's bandwidth, move to the right host too.
            wanted = _totals(misplaced) | _totals(on_own_host)
            if server.size:
                wanted = _with_size(wanted, self._size_on(root, server.size))
            return self._fault_with_set_command(
                check, server, problem, {**on_evacuation_sources, **self._choose_providers(wanted, root, on_own_host)}
            )
        wanted = totals = _totals(on_own_host)
        problems = [f"is on {server.host}, but also holds {self._describe(misplaced)}"] if misplaced else []
        # `legacy_resources` counts a pinned server's dedicated CPUs as VCPU. Totals that match it are accepted on any
        # host. Other totals are compared with what the flavor needs on this host.
        if server.size and totals != _with_size(totals, server.size.legacy_resources):
            wanted = _with_size(totals, self._size_on(root, server.size))
        if server.size and wanted != totals:
            differing = {name for name in (*totals, *wanted) if totals.get(name) != wanted.get(name)}
            has, needs = (_format({name: amounts.get(name, 0) for name in differing}) for amounts in (totals, wanted))
            problems.append(f"holds {has} on {server.host}, but its flavor {quoted(server.size.flavor)} needs {needs}")
            corrected = {**on_evacuation_sources, **self._choose_providers(wanted, root, on_own_host)}
            return self._fault_with_set_command("wrong_size", server, "; it ".join(problems), corrected)
        if misplaced:
            fix = commands.remove_providers(server.uuid, misplaced)
            return _finding("fault", "wrong_host", server, problems[0], fix)
        return None

    def _split_by_host(self, server: ServerRecord, root: str, held: AmountsByProvider) -> list[AmountsByProvider]:
        """Split the allocations into three: on the server's host, on hosts that it was evacuated from, and elsewhere.

        Sharing providers, and providers that belong to no compute node, count as being on the server's host.
        """
        on_own_host, on_evacuation_sources, misplaced = {}, {}, {}
        for uuid, amounts in held.items():
            provider = self._providers[uuid]
            node = self._nova.nodes.get(provider.root)
            # A provider tree with CPUs belongs to a compute node, even if the node's record is archived or unreadable.
            is_on_node = node is not None or not self._providers[provider.root].classes.isdisjoint(("VCPU", "PCPU"))
            node_name = node.name if node else self._providers[provider.root].name
            if provider.root == root or provider.is_sharing or not is_on_node:
                on_own_host[uuid] = amounts
            elif any(name == node_name for _, name in self._evacuated_from.get(server.uuid, ())):
                on_evacuation_sources[uuid] = amounts
            else:
                misplaced[uuid] = amounts
        return [on_own_host, on_evacuation_sources, misplaced]

    def _size_on(self, root: str, size: ServerSize) -> Amounts:
        """Return the amounts that the flavor needs on this node, which depend on whether the node has PCPU."""
        has_pcpu = any("PCPU" in provider.classes for provider in self._trees[root])
        return size.resources if has_pcpu else size.legacy_resources

    def _can_nova_heal(self, server: ServerRecord, root: str) -> bool:
        """Return whether `nova-manage placement heal_allocations` would create the right allocation.

        That command is preferred, because it also restores the allocations of ports. However, it ignores the image's
        properties and allocates only from the root provider.
        """
        if server.size is None:
            return True
        return not server.image_has_pinning_property and server.size.resources.keys() <= self._providers[root].classes

    def _choose_providers(self, wanted: Amounts, root: str, current: AmountsByProvider) -> AmountsByProvider:
        """Choose providers for the wanted amounts. A class whose total is already right stays where it is."""
        allocations: dict[str, dict[str, int]] = defaultdict(dict)
        tree = self._trees[root]
        aggregates = set().union(*(provider.aggregates for provider in tree))
        sharing_providers = (provider for provider in self._sharing_providers if provider.aggregates & aggregates)
        reachable = [*tree, *(provider for provider in sharing_providers if provider.root != root)]
        for name, amount in wanted.items():
            amount_by_provider = {uuid: amounts[name] for uuid, amounts in current.items() if name in amounts}
            if sum(amount_by_provider.values()) != amount:
                with_inventory = [provider.uuid for provider in reachable if name in provider.classes]
                candidates = list(amount_by_provider) or with_inventory
                amount_by_provider = {candidates[0] if len(candidates) == 1 else _PLACEHOLDER_PREFIX + name: amount}
            for uuid, provider_amount in amount_by_provider.items():
                allocations[uuid][name] = provider_amount
        return allocations

    def _fault_with_set_command(
        self, check: str, server: ServerRecord, problem: str, corrected: AmountsByProvider
    ) -> Finding:
        """Return a fault whose repair command sets the allocations to `corrected`.

        If `corrected` is empty, the repair command is `heal_allocations` instead.
        """
        if not corrected:
            return _finding("fault", check, server, problem, commands.heal_allocations(server))
        if unknown := sorted(uuid for uuid in corrected if uuid not in self._providers):
            problem += f"; replace {' and '.join(unknown)} in the command with the provider that the server uses"
        return _finding("fault", check, server, problem, commands.set_allocations(server, corrected))

    def _describe(self, held: AmountsByProvider) -> str:
        by_name = sorted((self._providers[uuid].name, _format(amounts)) for uuid, amounts in held.items())
        return " and ".join(f"{amounts} on {name}" for name, amounts in by_name)


def _find_compute_providers(nova: NovaRecords, placement: PlacementRecords) -> dict[str, bool]:
    """Map the UUID of each compute node's root provider to whether the node is bare metal."""
    recorded = {uuid: node.is_bare_metal for uuid, node in nova.nodes.items() if uuid in placement.providers}
    # A provider that still has allocations stays in Placement after Nova archives its node's record. Such a provider is
    # recognized by the trait COMPUTE_NODE. But a record is also missing if its cell cannot be read, and all records are
    # missing if Nova's and Placement's databases belong to different clouds. In those two cases the allocations are not
    # leaks, so only the recorded nodes are returned.
    if nova.cell_errors or not recorded:
        return recorded
    with_trait = (provider for provider in placement.providers.values() if provider.is_compute_node)
    # A bare metal node has no inventory of CPUs, memory or disk.
    return {provider.uuid: _FLAVOR_CLASSES.isdisjoint(provider.classes) for provider in with_trait} | recorded


def _with_size(totals: Amounts, size: Amounts) -> dict[str, int]:
    """Return the totals, corrected to fit the flavor's amounts in `size`.

    Each class in `_FLAVOR_CLASSES` gets exactly the flavor's amount. Any other class gets at least the flavor's amount.
    """
    others = {name: amount for name, amount in totals.items() if name not in _FLAVOR_CLASSES}
    return others | {name: max(amount, others.get(name, 0)) for name, amount in size.items()}


def _totals(allocations: AmountsByProvider) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for amounts in allocations.values():
        totals.update(amounts)
    return dict(totals)


def _format(amounts: Amounts) -> str:
    return ", ".join(f"{amount} {name}" for name, amount in sorted(amounts.items()))


def _label(server: ServerRecord) -> str:
    return f"the server {quoted(server.name)} ({server.uuid})"


def _finding(level: Literal["fault", "notice"], check: str, server: ServerRecord, problem: str, *fix: str) -> Finding:
    return Finding(level, check, server.uuid, f"{_label(server)} {problem}", fix, server.name)
