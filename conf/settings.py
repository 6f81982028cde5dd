"""The parsed configuration. Other code receives these objects, and reads no configuration file or global."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardsched.model.hosts.load import HostLoadSettings
from shardsched.model.out_of_tree import OutOfTreeSettings


@dataclass(frozen=True)
class DatabaseSettings:
    connection: str = field(repr=False)  # An SQLAlchemy URL, which may contain a password.
    connection_parameters: str = field(default="", repr=False)
    max_pool_size: int = 5
    max_overflow: int = 50
    connection_recycle_time: int = 3600

    @property
    def url(self) -> str:
        """`connection`, with `connection_parameters` added to its query."""
        if not (parameters := self.connection_parameters.lstrip("?&")):
            return self.connection
        return f"{self.connection}{'&' if '?' in self.connection.rpartition('@')[2] else '?'}{parameters}"


@dataclass(frozen=True)
class Route:
    """A rule that sends matching requests to shards. `match` maps the name of a matcher plugin to its patterns."""

    name: str
    match: Mapping[str, tuple[str, ...]]
    shards: tuple[str, ...]
    fallback: tuple[str, ...] = ()  # These shards are tried after `shards`.
    profile: str | None = None

    @property
    def all_shards(self) -> tuple[str, ...]:
        return (*self.shards, *self.fallback)


@dataclass(frozen=True)
class QueueSettings:
    """The [queue] options. Their help texts are in conf/opts/service.py, and the times are in seconds."""

    order: str = "Priority"
    initial_backoff: float = 1.0
    max_backoff: float = 10.0
    reserve_after: float = 60.0
    gang_timeout: float = 300.0
    preemption_hold: float = 120.0
    max_waiting: int = 100_000
    keep_outcomes: float = 86_400.0


@dataclass(frozen=True)
class RouterSettings:
    """The [router] options, whose help texts are in conf/opts/service.py, and other sections that a router uses."""

    topic: str = "scheduler"
    timeout: float = 50.0
    routes: tuple[Route, ...] = ()
    max_calls_per_shard: int = 128
    max_requests_per_shard: int = 16_000
    nova_protocol: bool = False
    history_size: int = 100_000
    queue: QueueSettings = QueueSettings()
    quotas: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # Each project's limits.
    runtime_classes: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # Each runtime class's overhead.
    step_back_after: float = 15.0  # Seconds of failure before a router leaves Nova's requests to other schedulers.
    detailed_faults: bool = False
    load: HostLoadSettings = field(default_factory=HostLoadSettings)


@dataclass(frozen=True)
class RuleOptionValue:
    """The value of one filter or weigher option, and a description of where the option was set."""

    value: Any
    source: str = "default"

    @property
    def is_default(self) -> bool:
        return self.source == RuleOptionValue.source


@dataclass(frozen=True)
class RuleSettings:
    """The filter and weigher options. `base` has every option. `shards` and `profiles` have only overrides."""

    base: Mapping[str, RuleOptionValue]
    shards: Mapping[str, Mapping[str, RuleOptionValue]]
    profiles: Mapping[str, Mapping[str, RuleOptionValue]] = field(default_factory=dict)
    is_dry_run: bool = False  # True in a simulation, which skips the plugins that act on a placement or observe it.
    # How to load out-of-tree filters and weighers. Set only in Nova mode, where shardsched replaces nova-scheduler.
    out_of_tree: OutOfTreeSettings | None = None


@dataclass(frozen=True)
class NovaRequestSettings:
    """The nova.conf options that affect how a RequestSpec is translated, with Nova's names and defaults."""

    default_availability_zone: str = "nova"
    limit_tenants_to_placement_aggregate: bool = False
    placement_aggregate_required_for_tenants: bool = False
    query_placement_for_image_type_support: bool = False
    query_placement_for_routed_network_aggregates: bool = False
    enable_isolated_aggregate_filtering: bool = False
    image_metadata_prefilter: bool = False
    disable_fallback_pcpu_query: bool = False
    packing_host_numa_cells_allocation_strategy: bool = False
    pci_in_placement: bool = False
    pci_aliases: tuple[str, ...] = ()  # The values of `[pci] alias`, which are JSON.


@dataclass(frozen=True)
class StockSettings:
    """The options that decide whether Nova's own ("stock") scheduler would respect an isolated shard.

    An isolated shard reserves its hosts for the requests that are routed to it. These options come only from Nova's own
    files, without the overrides in shardsched's files.
    """

    enabled_filters: tuple[str, ...] = (
        "ComputeFilter",
        "ComputeCapabilitiesFilter",
        "ImagePropertiesFilter",
        "ServerGroupAntiAffinityFilter",
        "ServerGroupAffinityFilter",
    )
    enable_isolated_aggregate_filtering: bool = False
    limit_tenants_to_placement_aggregate: bool = False
    placement_aggregate_required_for_tenants: bool = False


@dataclass(frozen=True)
class NovaSettings:
    api_database: DatabaseSettings
    cell0_database: DatabaseSettings  # Nova's `[database]`, whose options apply to every cell.
    placement_database: DatabaseSettings
    placement: Mapping[str, str] = field(default_factory=dict, repr=False)  # The keystoneauth options of `[placement]`.
    neutron: Mapping[str, str] = field(default_factory=dict, repr=False)  # The keystoneauth options of `[neutron]`.
    requests: NovaRequestSettings = NovaRequestSettings()
    service_down_time: int = 60
    report_interval: int = 10
    discover_hosts_in_cells_interval: int = -1
    stock: StockSettings = StockSettings()
    release: int | None = None  # Nova's major version, or None to detect it.
    notification_format: str = "unversioned"
    versioned_notifications_topics: tuple[str, ...] = ("versioned_notifications",)
    reports_dir: str | None = None  # The folder for Guru Meditation reports, or None for stderr.
    skip_hypervisor_version_check_on_lm: bool = False  # True if the conductor live-migrates to older hypervisors.


@dataclass(frozen=True)
class Settings:
    host: str
    transport_url: str | None = field(repr=False)  # None if the router and workers run in the command's own process.
    database: DatabaseSettings  # Always shardsched's own database.
    router: RouterSettings
    rules: RuleSettings
    nova: NovaSettings | None = None  # Set only in Nova mode.
    status_listen: tuple[str, int] | None = None  # A host and a port.
