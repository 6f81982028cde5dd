"""Computes a flavor's dedicated vCPUs, and the NUMA topology that nova-api would build for it.

A mask is a set of vCPUs, held as an integer with one bit for each vCPU.
"""

from oslo_utils.strutils import bool_from_string, string_to_bytes

from shardsched.adapters.nova.objects.request_spec import NumaCell, NumaTopology, RequestSpec
from shardsched.adapters.nova.refusals import Refusal
from shardsched.model.errors import InvalidInput, quoted
from shardsched.model.numa.cpu_lists import numbers_in, parse_mask
from shardsched.model.numa.guest import ANY_PAGES, LARGE_PAGES, SMALL_PAGES

_PAGE_SIZES = {"small": SMALL_PAGES, "large": LARGE_PAGES, "any": ANY_PAGES}
_MAX_VCPUS = 1 << 16


def cpu_policy(spec: RequestSpec) -> str | None:
    policy: str | None = spec.flavor.extra_specs.get("hw:cpu_policy") or spec.image.properties.get("hw_cpu_policy")
    return policy


def thread_policy(spec: RequestSpec) -> str | None:
    policy: str | None = spec.image.properties.get("hw_cpu_thread_policy")
    return spec.flavor.extra_specs.get("hw:cpu_thread_policy") or policy


def pinned_resources(spec: RequestSpec) -> dict[str, int]:
    """Return the VCPU and PCPU amounts of a dedicated or mixed CPU policy. Raises Refusal."""
    if (policy := cpu_policy(spec)) not in ("dedicated", "mixed"):
        return {}
    dedicated = _dedicated_mask(spec).bit_count()
    emulator_cpus = int(spec.flavor.extra_specs.get("hw:emulator_threads_policy") == "isolate")
    return {"PCPU": dedicated + emulator_cpus} | ({"VCPU": spec.flavor.vcpus - dedicated} if policy == "mixed" else {})


def topology_of(spec: RequestSpec) -> NumaTopology:
    """Build the NUMA topology for a spec that did not come from nova-api. Raises Refusal."""
    extra_specs, flavor, policy = spec.flavor.extra_specs, spec.flavor, cpu_policy(spec)
    if "resources:PCPU" in extra_specs and not policy:
        raise Refusal(
            "the flavor has resources:PCPU but no hw:cpu_policy; use `explain --instance` on one of its servers"
        )
    is_pinned = policy in ("dedicated", "mixed")
    if not is_pinned and extra_specs.keys().isdisjoint(("hw:numa_nodes", "hw:mem_page_size", "hw:pmem")):
        return NumaTopology()
    dedicated = _dedicated_mask(spec) if is_pinned else 0
    cells = []
    try:
        cell_count = int(extra_specs.get("hw:numa_nodes", 1))
        page_size = _page_size(extra_specs.get("hw:mem_page_size"))
        if not 0 < cell_count <= flavor.vcpus:
            raise ValueError(f"{flavor.vcpus} vCPUs cannot be split over hw:numa_nodes={cell_count}")
        are_cells_listed = "hw:numa_cpus.0" in extra_specs or "hw:numa_mem.0" in extra_specs
        for cpus, memory in _listed_cells(spec, cell_count) if are_cells_listed else _equal_cells(spec, cell_count):
            shared_cpus, dedicated_cpus = numbers_in(cpus & ~dedicated), numbers_in(cpus & dedicated)
            cells.append(NumaCell(memory, shared_cpus, dedicated_cpus, page_size, policy, thread_policy(spec)))
    except ValueError as error:
        raise Refusal(f"the flavor's NUMA extra specs are malformed, so nova-api would reject it: {error}") from None
    return NumaTopology(tuple(cells), extra_specs.get("hw:emulator_threads_policy"))


def _equal_cells(spec: RequestSpec, count: int) -> list[tuple[int, int]]:
    """Return each cell's mask of vCPUs and its memory. Raises ValueError."""
    vcpus, memory = spec.flavor.vcpus, spec.flavor.memory_mb
    if vcpus % count or memory % count:
        raise ValueError(
            f"{vcpus} vCPUs and {memory} MB cannot be split evenly over hw:numa_nodes={count}; "
            "set hw:numa_cpus.N and hw:numa_mem.N for each node"
        )
    vcpus_per_cell = vcpus // count
    first_cell_mask = (1 << vcpus_per_cell) - 1
    return [(first_cell_mask << (vcpus_per_cell * number), memory // count) for number in range(count)]


def _listed_cells(spec: RequestSpec, count: int) -> list[tuple[int, int]]:
    """Return each cell's mask of vCPUs and its memory, as the extra specs list them. Raises ValueError."""
    extra_specs, flavor = spec.flavor.extra_specs, spec.flavor
    for key in ("hw:numa_cpus", "hw:numa_mem"):
        if f"{key}.{count}" in extra_specs or any(f"{key}.{number}" not in extra_specs for number in range(count)):
            raise ValueError(f"hw:numa_nodes={count} needs {key}.N for exactly the nodes 0 to {count - 1}")
    masks = [_parse_mask(spec, extra_specs[f"hw:numa_cpus.{number}"]) for number in range(count)]
    memory = [int(extra_specs[f"hw:numa_mem.{number}"]) for number in range(count)]
    if sorted(cpu for mask in masks for cpu in numbers_in(mask)) != list(range(flavor.vcpus)):
        raise ValueError(f"hw:numa_cpus.N must list each of the vCPUs 0 to {flavor.vcpus - 1} once")
    if sum(memory) != flavor.memory_mb:
        raise ValueError(f"hw:numa_mem.N adds up to {sum(memory)} MB, and the flavor has {flavor.memory_mb} MB")
    return list(zip(masks, memory, strict=True))


def _dedicated_mask(spec: RequestSpec) -> int:
    """Return the mask of dedicated vCPUs.

    A mixed policy without `hw:cpu_dedicated_mask` dedicates the real-time vCPUs.
    """
    extra_specs = spec.flavor.extra_specs
    if cpu_policy(spec) == "dedicated":
        return _all_vcpus(spec)
    if cpu_list := extra_specs.get("hw:cpu_dedicated_mask"):
        return _parse_mask(spec, cpu_list)
    if not bool_from_string(extra_specs.get("hw:cpu_realtime")):
        return 0
    cpu_list = spec.image.properties.get("hw_cpu_realtime_mask") or extra_specs.get("hw:cpu_realtime_mask")
    return _parse_mask(spec, cpu_list) if cpu_list else _all_vcpus(spec)


def _all_vcpus(spec: RequestSpec) -> int:
    if not 0 < spec.flavor.vcpus <= _MAX_VCPUS:
        raise Refusal.shown_to_tenant(f"a flavor of {spec.flavor.vcpus} vCPUs cannot be pinned")
    return (1 << spec.flavor.vcpus) - 1


def _parse_mask(spec: RequestSpec, text: str) -> int:
    """Parse a CPU list such as `0-3,^2`. A list that starts with an exclusion subtracts from all vCPUs."""
    parts = [part.strip() for part in text.split(",") if part.strip()]
    try:
        included = parse_mask(",".join(part for part in parts if part[0] != "^"))
        excluded = parse_mask(",".join(part[1:] for part in parts if part[0] == "^"))
    except InvalidInput:
        raise Refusal.shown_to_tenant(f"{quoted(text)} is not a list of vCPUs") from None
    return (included | (_all_vcpus(spec) if text.lstrip().startswith("^") else 0)) & ~excluded


def _page_size(text: str | None) -> int | None:
    """Return `hw:mem_page_size` in KiB, or the constant that stands for small, large or any pages."""
    if not text:
        return None
    return _PAGE_SIZES.get(text) or (int(text) if text.isdigit() else int(string_to_bytes(text)) // 1024)
