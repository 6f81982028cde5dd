"""Reads the public workload traces of Azure, Huawei and Alibaba, in their published formats, for `simulate`.

A VM with N CPUs gets the flavor `large.N` if N is at least 4, and `small.N` otherwise.
"""

import itertools
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Final, NamedTuple

from msgspec.structs import replace

from shardsched.api.validation.inventory import parse_inventory
from shardsched.api.validation.requests import parse_request
from shardsched.cli.files.formats.csv_records import CsvRecord, read_records
from shardsched.cli.files.formats.csv_table import find_table
from shardsched.cli.files.formats.input_file import InputFile, read_input_file
from shardsched.model import limits
from shardsched.model.errors import InvalidInput, quoted
from shardsched.model.hosts.inventory import Inventory
from shardsched.model.requests.request import Request
from shardsched.model.text.names import check_count
from shardsched.planning.simulation.trace import MAX_SECONDS, Arrival

# Huawei's trace does not say what a fault domain is, so the strategy `fault_domain` is read as soft anti-affinity.
_POLICIES: Final = {"affinity": "affinity", "anti-affinity": "anti-affinity", "fault_domain": "soft-anti-affinity"}
_MIN_LARGE_VCPUS: Final = 4


class PublicTrace(NamedTuple):
    """How to recognize and read one public data set."""

    credit: str  # The source and licence to cite in reports.
    default_file: str  # The file to read when the user names a folder.
    recognizes: Callable[[InputFile], bool]
    read_arrivals: Callable[[InputFile, int], list[Arrival]]  # Takes the file and a random seed.
    hosts_file: str | None = None  # The list of hosts, in the same folder as the trace.
    read_hosts: Callable[[InputFile], Inventory] | None = None


def check_seconds(seconds: float, path: tuple[str, ...] = ()) -> float:
    if not 0 <= seconds <= MAX_SECONDS:  # This also rejects NaN.
        raise InvalidInput(f"expected seconds from 0 to {MAX_SECONDS:,}, got {quoted(seconds)}", path)
    return seconds


def _vm_request(name: str, vcpu: int, gigabytes: float, **fields: object) -> Request:
    flavor = {"name": f"{'large' if vcpu >= _MIN_LARGE_VCPUS else 'small'}.{vcpu}"}
    resources = {"VCPU": vcpu, "MEMORY_MB": round(gigabytes * 1024)}
    return parse_request({"instances": [name], "resources": resources, "flavor": flavor, **fields})


def _is_azure(source: InputFile) -> bool:
    """Recognize Azure's trace by its first line: a time in seconds, then a letter for each arriving VM's flavor."""
    moment, _, letters = source.text[:40].partition(" ")
    return moment.isdecimal() and letters[:1].islower() and letters[1:2] in (",", "\n", "")


def _read_pairs(source: InputFile, read: Callable[[str, str], Any]) -> Iterator[tuple[int, Any]]:
    """Yield the line number and `read(first field, second field)` for each line of one of Azure's files."""
    for number, line in enumerate(source.text.split("\n"), 1):
        try:
            if words := line.split():
                yield number, read(words[0], "".join(words[1:]))
        except (ValueError, OverflowError, InvalidInput):
            raise source.error_at(number, f"this is not a line of Azure's trace: {quoted(line)}") from None


def _azure_flavor(size: str, letter: str) -> tuple[str, Request]:
    vcpu, gigabytes = size.split(",")
    return letter, _vm_request(letter, int(vcpu), float(gigabytes))


def _azure_time_and_values(moment: str, values: str) -> tuple[int, list[str]]:
    return _azure_seconds(moment), values.split(",")


def _azure_seconds(text: str) -> int:
    return int(check_seconds(int(text)))


def _azure_arrivals(source: InputFile, seed: int) -> list[Arrival]:
    """Read Azure's arrivals. The trace gives only a range for each lifetime, so a value is drawn from that range.

    Each line of `source` has a time, followed by one flavor letter for each VM that arrives then, with `|` between
    tenants. Three other files in the same folder give the size of each flavor, the possible lifetimes (in seconds) in
    each range, and a lifetime code for each VM.
    """
    path = Path(source.name)
    version = path.name.partition(".")[0]
    lifetimes_path = next(iter(sorted(path.parent.glob(f"{path.stem}.c*.txt"))), path.with_suffix(".c2100000.txt"))
    file_names = ("flav_map.txt", f"{version}.interval_map.txt", lifetimes_path.name)
    flavors_file, ranges_file, lifetimes_file = (read_input_file(str(path.with_name(name))) for name in file_names)
    flavors = dict(flavor for _, flavor in _read_pairs(flavors_file, _azure_flavor))
    # A lifetime code is "U" followed by the name of a range, or starts with "C" if the VM outlives the trace.
    lifetimes: dict[str, list[int]] = {}
    for _, (seconds, name) in _read_pairs(ranges_file, lambda seconds, name: (_azure_seconds(seconds), name)):
        lifetimes.setdefault(f"U{name}", []).append(seconds)
    codes_by_time = dict(line for _, line in _read_pairs(lifetimes_file, _azure_time_and_values))
    rng = random.Random(seed)
    arrivals = []
    for number, (moment, letters) in _read_pairs(source, _azure_time_and_values):
        if len(letters) != len(codes_by_time.get(moment, ())):
            raise source.error_at(number, f"{lifetimes_file.name} does not have a lifetime for each of these arrivals")
        tenant = 0
        for position, (letter, code) in enumerate(zip(letters, codes_by_time[moment], strict=True)):
            if letter == "|":
                tenant += 1
            elif letter in flavors and (code in lifetimes or code.startswith("C")):
                name = f"az-{moment}-{position}"
                request = replace(flavors[letter], instances=(name,), id=name, project=f"t{tenant}")
                arrivals.append(Arrival(moment, request, rng.choice(lifetimes[code]) if code[0] == "U" else None))
            else:
                raise source.error_at(number, f"unknown flavor or lifetime: {quoted(letter)}, {quoted(code)}")
    return arrivals


def _huawei_arrivals(source: InputFile, _seed: int) -> list[Arrival]:
    """Read Huawei's arrivals. Each VM gets exclusive CPUs, spread over as many NUMA nodes as its row specifies."""
    arrivals: list[Arrival] = []

    def read(cells: CsvRecord) -> None:
        strategy, group = cells.text("strategy"), None
        if strategy and strategy not in _POLICIES:
            raise InvalidInput(f"unknown strategy {quoted(strategy)}; expected {', '.join(_POLICIES)}")
        if strategy:
            group = {"name": f"{strategy}-{cells.integer('group')}", "policy": _POLICIES[strategy]}
        vcpu, gigabytes = cells.integer("flavor_vcpus"), cells.number("flavor_ram")
        pools = [{"name": "guest", "type": "exclusive", "cpus": vcpu, "spread": cells.integer("numa")}]
        fields = {"group": group, "cpu_pools": pools, "memory": {"policy": "bound"}}
        # The trace has no times, so one request arrives each second and none departs.
        arrivals.append(Arrival(len(arrivals), _vm_request(f"vm-{len(arrivals)}", vcpu, gigabytes, **fields)))

    read_records(source, ("flavor_vcpus", "flavor_ram", "numa"), read)
    return arrivals


def _huawei_hosts(source: InputFile) -> Inventory:
    def read(cells: CsvRecord) -> dict[str, object]:
        # Each host has two NUMA nodes, and the row has the CPUs and the gigabytes of each.
        cpus_1, cpus_2 = (cells.integer(f"cpu{node}") for node in (1, 2))
        check_count(cpus_1 + cpus_2, limits.CPUS, "CPUs per host", ())
        sizes_mb = [cells.integer(f"ram{node}") * 1024 for node in (1, 2)]
        cores = [[cpu] for cpu in range(cpus_1 + cpus_2)]
        numa = [
            {"cores": cores[:cpus_1], "memory_mb": sizes_mb[0]},
            {"cores": cores[cpus_1:], "memory_mb": sizes_mb[1]},
        ]
        return {"resources": {"VCPU": len(cores), "MEMORY_MB": sum(sizes_mb)}, "numa": numa}

    hosts = read_records(source, ("cpu1", "ram1", "cpu2", "ram2"), read)
    return _as_inventory(source, [{"name": f"host-{row}", **host} for row, host in enumerate(hosts)])


def _as_inventory(source: InputFile, hosts: list[dict[str, object]]) -> Inventory:
    if not hosts:
        raise InvalidInput(f"{source.name} holds no hosts")
    try:
        return parse_inventory({"hosts": hosts})
    except InvalidInput as error:
        raise InvalidInput(f"{source.name}: {error}") from None


def _alibaba_resources(cells: CsvRecord) -> dict[str, int]:
    return {"CPU_MILLI": cells.integer("cpu_milli"), "MEMORY_MB": cells.integer("memory_mib")}


def _alibaba_arrivals(source: InputFile, _seed: int) -> list[Arrival]:
    # The `multigpu` variants have no times, so one request arrives each second and none departs.
    has_times = any(find_table(source, column) for column in ("creation_time", "deletion_time"))
    seconds = itertools.count()

    def time_in(cells: CsvRecord, column: str) -> float:
        return check_seconds(cells.number(column), (column,))

    def read(cells: CsvRecord) -> Arrival:
        gpu_count = cells.integer("num_gpu")
        arrives_at = time_in(cells, "creation_time") if has_times else next(seconds)
        devices = [{"model": "*", "count": gpu_count, "milli": cells.integer("gpu_milli")}] if gpu_count else []
        pod = {"instances": [cells.required("name")], "resources": _alibaba_resources(cells), "devices": devices}
        if cells.text("gpu_spec"):
            pod["host_selector"] = f"gpu in ({cells.text('gpu_spec').replace('|', ',')})"
        duration = max(0.0, time_in(cells, "deletion_time") - arrives_at) if cells.text("deletion_time") else None
        return Arrival(arrives_at, parse_request(pod), duration)

    columns = ("gpu_milli", "name", "cpu_milli", "memory_mib", "num_gpu")
    return read_records(source, (*columns, "creation_time") if has_times else columns, read)


def _alibaba_hosts(source: InputFile) -> Inventory:
    def read(cells: CsvRecord) -> dict[str, object]:
        host: dict[str, object] = {"name": cells.required("sn"), "resources": _alibaba_resources(cells)}
        if count := cells.integer("gpu"):
            model = cells.required("model")
            host |= {"numa": [{"devices": [{"model": model, "count": count}]}], "labels": {"gpu": model}}
        return host

    return _as_inventory(source, read_records(source, ("sn", "cpu_milli", "memory_mib", "gpu"), read))


AZURE: Final = PublicTrace(
    "Azure Public Dataset V1 (Cortez et al., SOSP 2017; CC BY 4.0), as processed in huaweicloud/trace_generation_rnn",
    "v1.dev.txt",
    _is_azure,
    _azure_arrivals,
)
HUAWEI: Final = PublicTrace(
    "mdl1104/Dataset-for-topology-aware-VM-placement (CC0)",
    "VM_data_C1.csv",
    lambda source: find_table(source, "flavor_vcpus") is not None,
    _huawei_arrivals,
    "PM_res.csv",
    _huawei_hosts,
)
ALIBABA: Final = PublicTrace(
    "Alibaba's GPU trace of 2023 (Weng et al., USENIX ATC 2023), from hkust-adsl/kubernetes-scheduler-simulator",
    "openb_pod_list_default.csv",
    lambda source: find_table(source, "gpu_milli") is not None,
    _alibaba_arrivals,
    "openb_node_list_gpu_node.csv",
    _alibaba_hosts,
)
PUBLIC_TRACES: Final = (AZURE, HUAWEI, ALIBABA)
