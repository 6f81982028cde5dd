"""Predicts the migrations that Nova's API or conductor would refuse. Nothing here does I/O.

The scheduler's own rules are checked elsewhere. The conductor also keeps a server in its cell, but that rule is already
part of every stored request (see `mirror/stored_specs.py`).
"""

from collections.abc import Iterator, Mapping
from typing import Final

from shardsched.adapters.nova.migration.server_states import ComputeHost, ServerState
from shardsched.model.hosts.fleet import hypervisor_of
from shardsched.model.requests.overrides import NodeRule
from shardsched.model.requests.request import Request

_POWER_STATE_RUNNING: Final = 1
# The oldest nova-compute service version that can live-migrate a server with a TPM.
_LIVE_TPM_SERVICE_VERSION: Final = 72
# The oldest nova-compute service version that can cold-migrate a server with a Manila share.
_COLD_SHARE_SERVICE_VERSION: Final = 74
# The oldest QEMU version (8.1.0) that can live-migrate a server with a vGPU.
_LIVE_VGPU_QEMU_VERSION: Final = 8_001_000


def needs_live_migration(state: ServerState) -> bool:
    """Return whether the server needs a live migration. A stopped server needs a cold migration."""
    return state.vm_state == "active"


class MigrationRestrictions:
    def __init__(self, hosts: Mapping[str, ComputeHost], *, skips_version_check: bool = False) -> None:
        self._hosts, self._skips_version_check = hosts, skips_version_check
        self._oldest_service_version = min((host.service_version for host in hosts.values()), default=0)
        self._hypervisors = sorted({(host.hypervisor_type, host.hypervisor_version) for host in hosts.values()})
        self._multi_node_hosts = tuple(sorted(name.lower() for name, host in hosts.items() if host.node_count > 1))

    def obstacle(self, state: ServerState, request: Request) -> str | None:
        """Return why the server must stay where it is, or None if it can be migrated."""
        host = self._hosts.get(state.server.host or "")
        if host is None or not host.is_up:
            return "its host is down, so it can only be evacuated"
        if host.hypervisor_type == "ironic":
            return "it is a bare metal server"
        if obstacle := _state_obstacle(state):
            return obstacle
        if request.group and request.group.policy == "affinity":
            return f"it is in the affinity group {request.group.name}, whose members cannot move one at a time"
        if request.flavor.extra_specs.get("accel:device_profile") or state.has_accelerator_port:
            return "Nova cannot migrate a server that has an accelerator"
        if state.has_share and self._oldest_service_version < _COLD_SHARE_SERVICE_VERSION:
            return "this release of Nova cannot migrate a server that has a share attached"
        if not needs_live_migration(state):
            return None
        if state.power_state != _POWER_STATE_RUNNING:
            return "it is active, but its guest is not running"
        if feature := self._feature_that_prevents_live_migration(state, request, host):
            return f"Nova cannot live-migrate a server that has {feature}; it can move once it is stopped"
        return None

    def destination_rules(self, state: ServerState) -> Iterator[NodeRule]:
        """Yield the rules that the server's destination must pass. Call this only if `obstacle` returned None.

        A rule's reason is shown when no host passes it, so "each" and "none" in a reason refer to hosts.
        """
        source = self._hosts[state.server.host or ""]
        # The conductor checks the hypervisor's type only for a live migration. shardsched checks it for a cold
        # migration too, because the guest's disks would not work on another type of hypervisor.
        same_type = [(kind, version) for kind, version in self._hypervisors if kind == source.hypervisor_type]
        if len(same_type) < len(self._hypervisors):
            yield _hypervisor_rule("hypervisor type", same_type, f"none has the hypervisor {source.hypervisor_type}")
        new_enough = [(kind, version) for kind, version in same_type if version >= source.hypervisor_version]
        if needs_live_migration(state) and not self._skips_version_check and new_enough != same_type:
            reason = f"each has an older hypervisor than the source's {source.hypervisor_version}"
            yield _hypervisor_rule("hypervisor version", new_enough, reason)
        if hosts := self._multi_node_hosts:
            reason = "each has several nodes, and the compute API cannot name a destination node"
            yield NodeRule("nodes", "lowercase_host", hosts, reason, negate=True, blocks_only_new_instances=True)

    def _feature_that_prevents_live_migration(
        self, state: ServerState, request: Request, host: ComputeHost
    ) -> str | None:
        extra_specs = request.flavor.extra_specs
        resources = request.resources | request.overrides.provider_resources
        if "MEM_ENCRYPTION_CONTEXT" in resources:
            return "encrypted memory"
        if extra_specs.get("hw:tpm_version") or request.image.properties.get("hw_tpm_version"):
            if self._oldest_service_version < _LIVE_TPM_SERVICE_VERSION:
                return "a TPM"
            if extra_specs.get("hw:tpm_secret_security") != "host":
                return "a TPM without hw:tpm_secret_security=host"
        # A PCI request without an alias is for a Neutron port. Nova reattaches such a port, so it is no obstacle.
        for pci in state.pci_requests:
            if pci.alias_name and not (pci.spec and all(tags.get("live_migratable") == "true" for tags in pci.spec)):
                return f"a PCI device whose alias {pci.alias_name} is not live_migratable"
        if "VGPU" in resources and host.hypervisor_type == "QEMU" and host.hypervisor_version < _LIVE_VGPU_QEMU_VERSION:
            return "a vGPU on a QEMU older than 8.1"
        return "a share attached" if state.has_share else None


def _state_obstacle(state: ServerState) -> str | None:
    if state.task_state:
        return f"it is busy with the task {state.task_state}"
    if state.vm_state == "resized":
        return "its last resize or migration is not yet confirmed"
    if state.vm_state not in ("active", "stopped"):
        return f"it is {state.vm_state}, and only active and stopped servers are moved"
    return "it is locked" if state.is_locked else None


def _hypervisor_rule(step: str, hypervisors: list[tuple[str, int]], reason: str) -> NodeRule:
    values = tuple(hypervisor_of(kind, version) for kind, version in hypervisors)
    return NodeRule(step, "hypervisor", values, reason, blocks_only_new_instances=True)
