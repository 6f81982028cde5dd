"""The configuration, inventory and requests from which the first release writes its ledger.

Everything here must be valid in that release. Every timeout is a day, so that nothing expires during a test.
"""

from compatibility.command_line import request

DAY = 86_400

CONFIG = f"""\
[database]
connection = {{url}}
[DEFAULT]
host = controller
[router]
routes = numa, spill
nova_protocol = true
[route:numa]
flavor = numa.*
shard = numa
[route:spill]
flavor = spill.*
shard = numa
fallback = default
[queue]
reserve_after = {DAY}
gang_timeout = {DAY}
preemption_hold = {DAY}
[filter_scheduler]
random_seed = 1
max_report_age = {DAY}
[shard:batch]
plugins = Preemption
[profile:pack]
ram_weight_multiplier = -1.0
cpu_weight_multiplier = -1.0
[quota:metered]
limits = VCPU:20
[quota:capped]
limits = VCPU:1
[runtime_class:kata]
overhead = VCPU:1, MEMORY_MB:256
"""


def _host(name, vcpu, **fields):
    return {"name": name, "resources": {"VCPU": vcpu, "MEMORY_MB": 1024 * vcpu}} | fields


def _general_host(name, vcpu, **fields):
    """Return a host of the default shard. The first letter of its name is its rack."""
    return _host(name, vcpu, labels={"rack": name[0], "disk": "ssd"}, traits=["HW_CPU_X86_AVX2"], **fields)


def _numa_host(name, vcpu=16, **fields):
    first = {"cores": [[0, 8], [1, 9], [2, 10], [3, 11]], "memory_mb": 8192}
    second = {
        "id": 1,
        "socket": 1,
        "cores": [[4, 12], [5, 13], [6, 14], [7, 15]],
        "memory_mb": 8192,
        "huge_pages": [{"size_kb": 2048, "count": 1024}],
        "cache_clusters": [[4, 5, 12, 13], [6, 7, 14, 15]],
        "cpu_kinds": [
            {"cpus": [4, 5, 12, 13], "mhz": 3000},
            {"cpus": [6, 7, 14, 15], "type": "efficiency", "mhz": 2400},
        ],
        "devices": [{"model": "a100", "count": 2}, {"model": "nic", "id": "0000:3b:00.0"}],
    }
    return _host(name, vcpu, numa=[first, second], reserved_cpus=[0, 8], **fields)


_BOUNDED = {"total": 22, "reserved": 2, "allocation_ratio": 1.5, "min_unit": 2, "max_unit": 8, "step_size": 2}
# Each of these hosts serves one purpose, and requests name it.
_BATCH_HOSTS = {"preempted": 4, "reserved": 4, "blocked": 4, "spare": 16, "spared": 1, "source": 16, "destination": 15}

INVENTORY = {
    "hosts": [
        _general_host("a1", 64, architecture="x86_64", bandwidth_mbps=80, images=["debian:13"]),
        _general_host("a2", 61, architecture="x86_64", attributes={"hypervisor_type": "QEMU", "cpu": {"bits": [46]}}),
        _general_host("b1", 57, architecture="aarch64"),
        _general_host("b2", 52),
        _general_host("c1", 47),
        _host("tainted", 9, taints=["dedicated=ml:NoSchedule", "old:PreferNoSchedule"], conditions=["DiskPressure"]),
        _host("disabled", 8, enabled=False),
        _host("overcommitted", 2),
        {"name": "bounded ü 😀", "resources": {"VCPU": _BOUNDED, "CUSTOM_FPGA": 2}},
        _numa_host("numa-1"),
        _numa_host("numa-2", 17, pool_sizes={"exclusive": 8, "shared": 6}),
        _numa_host("numa-3", 18),
        *(_host(name, vcpu) for name, vcpu in _BATCH_HOSTS.items()),
    ],
    "aggregates": [
        {"name": "east", "hosts": ["a1", "a2", "b1", "b2", "c1"], "metadata": {"availability_zone": "east"}},
        {
            "name": "numa",
            "hosts": ["numa-1", "numa-2", "numa-3"],
            "metadata": {"shard": "numa", "conf:ram_weight_multiplier": "2.5"},
        },
        {"name": "batch", "hosts": list(_BATCH_HOSTS), "metadata": {"shard": "batch"}},
        {"name": "empty"},
    ],
    "images": [
        {"name": "debian:13", "size": {"amd64": 50_000_000}},
        {"name": "web", "size": {"amd64": 500_000_000, "arm64": 480_000_000}},
        {
            "name": "shop/api:2",
            "size": {"amd64": 600_000_000},
            "layers": {"amd64": [{"digest": "sha256:4f4f", "size": 400_000_000}]},
        },
    ],
    "daemon_sets": [
        {
            "name": "logs",
            "resources": {"VCPU": 1},
            "host_selector": "disk=ssd",
            "traits": {"required": ["HW_CPU_X86_AVX2"], "forbidden": ["CUSTOM_BROKEN"]},
            "zone": "east",
            "tolerations": ["*"],
            "project": "system",
            "labels": {"app": "logs"},
            "runtime_class": "kata",
            "priority": 1000,
        }
    ],
}


def _request(*instances, **fields):
    """Return a request whose id is `req-` and the name of its first instance."""
    return request(*instances, id=f"req-{instances[0]}", **fields)


WEB_GROUP = {"name": "web", "policy": "anti-affinity"}
PAIR_GROUP = {"name": "pair", "policy": "affinity"}
RACK_GROUP = {"name": "quorum", "policy": "anti-affinity", "over": "rack"}
LIMITED_GROUP = {"name": "limited", "policy": "soft-anti-affinity", "max_per_host": 2}
SPREAD = {"over": "rack", "max_skew": 2, "selector": "app=api", "min_domains": 2}
CACHE_BUDGET = {"name": "cache", "max_unavailable": 2}
_EXCLUSIVE = {"name": "app", "type": "exclusive", "cpus": 2}

SCHEDULED = [
    _request("plain"),
    _request("name ü 😀", vcpu=2, host="bounded ü 😀", project="größe", labels={"team": "größe"}),
    _request(
        "described",
        resources={"VCPU": 2, "MEMORY_MB": 2048},
        flavor={"name": "general.small", "extra_specs": {"hw:watchdog_action": "reset"}},
        image={"name": "unknown", "properties": {"os_distro": "debian"}},
        project="shop",
        zone="east",
        traits={"required": ["HW_CPU_X86_AVX2"], "forbidden": ["CUSTOM_BROKEN"]},
        hints={"one": "value", "several": ["x", "y"]},
        exclude=["a1"],
        profile="pack",
        priority=7,
        host_selector=["disk in (ssd,nvme)", {"disk": "tape"}],
        host_preferences=[{"selector": "rack=b", "weight": 50}],
        disruption_budget={"name": "described", "min_available": 1},
    ),
    _request("fallback", vcpu=19, flavor={"name": "spill.large"}),
    _request("tolerant", host="tainted", tolerations=["dedicated=ml", "DiskPressure"]),
    _request("web-1", "web-2", project="shop", zone="east", group=WEB_GROUP),
    _request("pair-1", "pair-2", project="shop", zone="east", group=PAIR_GROUP),
    _request("quorum-1", "quorum-2", project="shop", group=RACK_GROUP),
    _request("limited-1", "limited-2", project="shop", host="c1", group=LIMITED_GROUP),
    _request("near-1", "near-2", project="shop", group={"name": "near", "policy": "soft-affinity"}),
    _request("even-1", "even-2", project="shop", group={"name": "even"}, spread=[{"over": "rack", "soft": True}]),
    _request(
        "db",
        project="shop",
        host="a1",
        labels={"app": "db"},
        anti_affinity=[{"selector": "app=noisy", "over": "rack"}, {"selector": "app=api", "weight": 5}],
    ),
    _request("sidecar", project="shop", affinity=[{"selector": {"app": "db"}, "over": "rack"}]),
    _request("api-1", "api-2", project="shop", host="b1", labels={"app": "api"}),
    _request("api-3", project="shop", labels={"app": "api"}, host_selector="rack", exclude=["c1"], spread=[SPREAD]),
    _request("pulling", host="a1", image={"name": "web"}, images=["shop/api:2", "debian:13"]),
    _request(
        "pinned",
        host="numa-1",
        resources={"MEMORY_MB": 1024},
        memory={"policy": "bound", "huge_pages": {"size_kb": 2048, "count": 256}},
        cpu_pools=[
            _EXCLUSIVE
            | {
                "siblings": "required",
                "same_cache": "preferred",
                "near_devices": "required",
                "core_type": {"required": "performance"},
                "min_mhz": {"required": 2000, "preferred": 3000},
            },
            {"name": "metrics", "type": "shared", "cpus": 1, "burst": 2, "core_type": {"preferred": "efficiency"}},
            {"name": "agent", "type": "system", "cpus": 1},
        ],
        devices=[{"model": "a100", "count": 2, "milli": 500}, {"model": "nic"}],
    ),
    _request(
        "pinned-moving",
        flavor={"name": "numa.small"},
        exclude=["numa-1"],
        resources={"MEMORY_MB": 512},
        memory={"policy": "interleaved"},
        cpu_pools=[_EXCLUSIVE | {"spread": 2}],
    ),
    _request("kata", project="metered", runtime_class="kata"),
    _request("resized", project="metered"),
    _request("moving", vcpu=2, project="metered", host="source"),
    _request("growing", host="source"),
    _request("moved", host="source"),
    _request("reverted", host="source"),
    _request("move-expired", host="source"),
    _request("resize-interrupted", host="source"),
    _request("move-interrupted", host="source"),
    _request("rescheduled", host_selector="rack in (a,c)"),
    _request("leased", host="source", lease=DAY),
    _request("lease-confirmed", host="source", lease=DAY),
    _request("victim-1", "victim-2", host="preempted", project="shop", disruption_budget=CACHE_BUDGET),
    _request("cache", host="spared", project="other"),
    _request("filler", vcpu=3, host="reserved"),
    _request("blocker", vcpu=4, host="blocked"),
]

ADOPTED = [
    _request("adopted", vcpu=3, host="overcommitted"),
    _request("adopted-1", "adopted-2", host="b2", group={"name": "adopted", "policy": "anti-affinity"}),
    *(
        # The two have the same CPUs, which only adoption allows.
        _request(name, host="numa-3", resources={}, cpu_pools=[_EXCLUSIVE | {"cpuset": "7,15"}], **fields)
        for name, fields in (
            ("adopted-pinned", {"devices": [{"model": "nic", "ids": ["0000:3b:00.0"]}]}),
            ("adopted-overlapping", {}),
        )
    ),
]

REFUSED = [_request("too-large", vcpu=1000), _request("over-quota", vcpu=2, project="capped")]
RELEASED = _request("released")
EXPIRING_LEASE = _request("lease-expired", host="source", lease=1)

# These commands are idempotent, because each has an id.
CHANGES = [
    ["resize", "resized", "--set", "VCPU=3", "--flavor", "larger", "--spec", "size=3", "--id", "resize-1"],
    ["move", "moving", "--host", "destination", "--set", "VCPU=4", "--lease", str(DAY), "--id", "move-1"],
    ["move", "growing", "--host", "source", "--set", "VCPU=2", "--id", "move-2"],
    ["move", "pinned-moving", "--id", "move-3"],
    ["move", "moved", "--host", "destination", "--id", "move-4"],
    ["confirm", "moved", "lease-confirmed", "--id", "confirm-1"],
    ["move", "reverted", "--host", "destination", "--id", "move-5"],
    ["revert", "reverted", "--id", "revert-1"],
    ["reschedule", "rescheduled", "--id", "reschedule-1"],
]

PLACED_TICKETS = [
    _request("submitted", host="spare", image={"name": "web"}),
    _request("victim-gang-1", host="preempted", gang={"name": "victims", "size": 2}),
    _request("victim-gang-2", host="preempted", gang={"name": "victims", "size": 2}),
]
RESERVING_TICKET = _request("reserving", vcpu=4, host="reserved")
PREEMPTING_TICKET = _request("preemptor", vcpu=4, host="preempted", priority=10)
WAITING_TICKETS = [
    _request("gang-1", vcpu=2, host="blocked", gang={"name": "complete", "size": 2}),
    _request("gang-2", vcpu=2, host="blocked", gang={"name": "complete", "size": 2}),
    _request("quota-waiter", vcpu=2, project="capped"),
]
INCOMPLETE_GANG = {"name": "incomplete", "size": 2}
GATHERING_TICKET = _request("gathering-1", host="spare", gang=INCOMPLETE_GANG)
TIMED_OUT_TICKET = _request("timed-out", gang={"name": "late", "size": 2})
CANCELLED_TICKET = _request("cancelled", host="spared", priority=5)
FAILED_TICKET = _request("failed", vcpu=1000)
# This request takes the instance of FAILED_TICKET, which then ends with a conflict.
RIVAL = request("failed", id="req-rival", host="spare")

SUBMITTED = [*PLACED_TICKETS, RESERVING_TICKET, PREEMPTING_TICKET, *WAITING_TICKETS, GATHERING_TICKET]
TICKETS = [*SUBMITTED, TIMED_OUT_TICKET, CANCELLED_TICKET, FAILED_TICKET]

# A worker dies while a plugin binds this request, a resize of `resize-interrupted` and a move of `move-interrupted`.
INTERRUPTED = _request("interrupted", host="destination", project="metered")
# The plugin had bound this one already.
BOUND = _request("bound", host="destination")

# Commands that read the mirror open only the ledger, so nothing is ever opened at the other URLs.
NOVA_CONFIG = """\
[shardsched_database]
connection = {url}
[DEFAULT]
host = controller
transport_url = fake:///
[api_database]
connection = sqlite://
[database]
connection = sqlite://
[placement_database]
connection = sqlite://
[placement]
auth_type = none
[compute]
packing_host_numa_cells_allocation_strategy = true
[filter_scheduler]
enabled_filters = ComputeFilter, DifferentHostFilter, NUMATopologyFilter, PciPassthroughFilter
random_seed = 1
"""
