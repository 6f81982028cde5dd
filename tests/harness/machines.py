"""Builds hosts with a NUMA topology, and requests with CPU pools."""


def numa_host(name, nodes=2, cores=4, threads=2, memory=8192, each=None, **fields):
    """Return a host whose CPUs are numbered as in Linux: every core's first thread, then every core's second.

    `each` has extra fields for each NUMA node.
    """
    total = nodes * cores
    numa = [
        {
            "cores": [[node * cores + core + thread * total for thread in range(threads)] for core in range(cores)],
            "memory_mb": memory,
        }
        | (each[node] if each else {})
        for node in range(nodes)
    ]
    return {"name": name, "resources": {"VCPU": total * threads, "MEMORY_MB": nodes * memory}, "numa": numa} | fields


def pool(cpus, name="app", kind="exclusive", **fields):
    return {"name": name, "type": kind, "cpus": cpus} | fields


def pool_request(instance, *pools, memory_mb=0, **fields):
    return {"instances": [instance], "cpu_pools": list(pools), "resources": {"MEMORY_MB": memory_mb}} | fields


def cpus_in(text):
    """Parse a CPU list, independently of the scheduler's own parser."""
    ranges = ([int(end) for end in part.split("-")] for part in text.split(",") if part)
    return {cpu for ends in ranges for cpu in range(ends[0], ends[-1] + 1)}


def only_placement(decision):
    assert hasattr(decision, "placements"), decision
    (placement,) = decision.placements
    return placement
