"""Tests `inventory discover`, `host cpusets`, and the dump and load of a topology."""

import os

from harness.machines import pool


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def hybrid_server(root):
    """Node 0 has two caches, of which one holds little cores. CPU 7 is offline, and node 3 has only memory."""
    cores = {0: "0,4", 4: "0,4", 1: "1", 5: "5", 2: "2,6", 6: "2,6", 3: "3,7"}
    files = {"devices/system/cpu/online": "0-6", "devices/cpu_atom/cpus": "1,5"}
    for cpu, siblings in cores.items():
        own = {
            "topology/thread_siblings_list": siblings,
            "topology/physical_package_id": cpu % 4 // 2,
            "cpufreq/cpuinfo_max_freq": 2_000_000 if cpu in (1, 5) else 3_500_000,
            "cache/index2/level": 2,
            "cache/index2/shared_cpu_list": siblings,
            "cache/index3/level": 3,
            "cache/index3/shared_cpu_list": {0: "0,4", 1: "1,5"}.get(cpu % 4, "2-3,6-7"),
        }
        files |= {f"devices/system/cpu/cpu{cpu}/{name}": text for name, text in own.items()}
    for node, cpus in (0, "0-1,4-5"), (1, "2-3,6-7"), (3, ""):
        own = {"cpulist": cpus, "meminfo": f"Node {node} MemTotal:  4194304 kB\nNode {node} MemFree: 5 kB"}
        own |= {"hugepages/hugepages-2048kB/nr_hugepages": 16 * (node == 1)}
        files |= {f"devices/system/node/node{node}/{name}": text for name, text in own.items()}
    for address, code, vendor, node in [
        ("0000:3b:00.0", "0x030200", "0x10de", 1),
        ("0000:02:00.0", "0x030000", "0x1a03", 0),
        ("0000:5e:00.0", "0x020000", "0x15b3", -1),
        ("0000:5e:00.2", "0x020000", "0x15b3", -1),
    ]:
        own = {"class": code, "vendor": vendor, "device": "0x20b0", "numa_node": node}
        files |= {f"bus/pci/devices/{address}/{name}": text for name, text in own.items()}
    write(root, files | {"bus/pci/devices/0000:5e:00.2/physfn/class": "0x020000"})


def test_a_discovered_machine_loads_and_takes_pools(run, tmp_path):
    hybrid_server(tmp_path / "sys")
    command = "inventory discover --name m1 --reserved-cpus 0 --sysfs sys"
    (host,) = run(command, "--format", "json").rows[0]["hosts"]
    assert host["resources"] == {"VCPU": 7, "MEMORY_MB": 3 * 4096}
    assert host["numa"] == [
        {
            "id": 0,
            "socket": 0,
            "cores": [[0, 4], [1], [5]],
            "memory_mb": 4096,
            "cache_clusters": [[0, 4], [1, 5]],
            "cpu_kinds": [{"cpus": [0, 4], "mhz": 3500}, {"cpus": [1, 5], "type": "efficiency", "mhz": 2000}],
            "devices": [{"model": "vf-15b3:20b0", "id": "0000:5e:00.2"}],
        },
        {
            "id": 1,
            "socket": 1,
            "cores": [[2, 6], [3]],
            "memory_mb": 4096,
            "huge_pages": [{"size_kb": 2048, "count": 16}],
            "cpu_kinds": [{"cpus": [2, 3, 6], "mhz": 3500}],
            "devices": [{"model": "gpu-10de:20b0", "id": "0000:3b:00.0"}],
        },
        {"id": 3, "memory_mb": 4096},
    ]
    assert run("inventory load", file=run(command).out).status == 0
    assert "no change" in run("inventory load", file=run("inventory dump").out).out
    assert "CSV cannot hold the numa" in run("inventory dump --format csv").err
    pools = [
        pool(2, siblings="required", near_devices="required"),
        pool(1, "side", "shared", core_type={"required": "efficiency"}),
    ]
    placed = run("schedule", file=[{"instances": ["vm"], "cpu_pools": pools, "devices": [{"model": "gpu-*"}]}])
    assert all(words in " ".join(placed.out.split()) for words in ("app on CPUs 2,6", "0000:3b:00.0"))
    running = {"instances": ["old"], "host": "m1", "cpu_pools": [pool(1, cpuset="5")]}
    assert (run("schedule", file=[running]).status, run("adopt", file=[running]).status) == (2, 0)
    instances = {"old": {"app": "5"}, "vm": {"app": "2,6", "side": "1"}}
    sets = {"host": "m1", "reserved": "0", "shared": "1,3-4", "exclusive": "2,5-6", "instances": instances}
    assert run("host cpusets m1 --format json").rows == [sets]
    assert ["-", "shared", "1,3-4"] in map(str.split, run("host cpusets m1").out.splitlines())


def discovered(run, root, files):
    write(root, {"sys/devices/system/cpu/online": "0-3"} | files)
    (host,) = run("inventory discover --sysfs sys --format json").rows[0]["hosts"]
    return host["resources"], {node["id"]: node.get("cores", []) for node in host["numa"]}


def node_files(number, **files):
    files |= {"meminfo": f"Node {number} MemTotal: 1048576 kB"}
    return {f"sys/devices/system/node/node{number}/{name}": text for name, text in files.items()}


def test_online_cpus_of_an_offline_node_are_kept(run, tmp_path):
    resources, cores = discovered(run, tmp_path, node_files(1, cpulist="2-3"))
    assert (resources, cores) == ({"VCPU": 4, "MEMORY_MB": 1024}, {0: [[0], [1]], 1: [[2], [3]]})


def test_gpu_memory_is_left_out_and_other_nodes_without_cpus_are_kept(run, tmp_path):
    files = node_files(0, cpulist="0-3") | node_files(1, cpulist="") | node_files(255, cpulist="")
    files["proc/driver/nvidia/gpus/0004:04:00.0/numa_status"] = "Node: 255\nStatus: online"
    resources, cores = discovered(run, tmp_path, files)
    assert (resources["MEMORY_MB"], list(cores)) == (2048, [0, 1])


def test_an_old_kernels_bitmaps_are_read(run, tmp_path):
    files = node_files(0, cpumap="00000000,00000005") | node_files(1, cpumap="00000000,0000000a")
    files["sys/devices/system/cpu/cpu0/topology/thread_siblings"] = "00000005"
    assert discovered(run, tmp_path, files)[1] == {0: [[0, 2]], 1: [[1], [3]]}


def test_without_numa_nodes_the_memory_comes_from_the_same_machines_proc(run, tmp_path):
    write(tmp_path, {"sys/devices/system/cpu/online": "0-3"})
    assert "proc/meminfo" in run("inventory discover --sysfs sys").err
    assert discovered(run, tmp_path, {"proc/meminfo": "MemTotal: 2097152 kB"})[0] == {"VCPU": 4, "MEMORY_MB": 2048}


def test_this_machine_is_discovered(run):
    (host,) = run("inventory discover --format json").rows[0]["hosts"]
    assert {cpu for node in host["numa"] for core in node.get("cores", ()) for cpu in core} >= os.sched_getaffinity(0)


def test_errors_name_their_cause(run, fleet):
    for command, words in [
        ("inventory discover --sysfs nowhere", "lists no CPUs"),
        ("inventory discover --reserved-cpus 3-1", "--reserved-cpus: expected a list"),
        ("inventory discover --reserved-cpus 8000", "no core has the CPUs 8000"),
        ("host cpusets small", "reports no `numa` topology"),
        ("host cpusets nobody", "no host is named"),
    ]:
        ran = run(command)
        assert (ran.status, words in ran.err) == (2, True), ran.err
