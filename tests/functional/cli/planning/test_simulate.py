"""`simulate`, on traces whose outcome can be worked out by hand."""

import json
import re
from pathlib import Path

import pytest

from harness.deployments import host, request
from harness.monitoring import browse

TWO = {"hosts": [host("a", vcpu=4), host("b", vcpu=4)]}
STACK = "[filter_scheduler]\nram_weight_multiplier = -1\ncpu_weight_multiplier = -1\n"


@pytest.fixture
def simulate(run):
    def simulate(trace, *options, fleet=TWO):
        Path("fleet.json").write_text(json.dumps(fleet))
        ran = run("simulate --inventory fleet.json -f json", *options, file=trace)
        assert ran.status == 0, ran.err
        return ran.rows

    return simulate


def test_departures_free_capacity_for_a_waiting_request(simulate):
    trace = [
        request("a", vcpu=4, at=0, duration=100),
        request("b", vcpu=4, at=0),
        request("c", vcpu=4, at=40),
        {"at": 150, "release": ["b"]},
        request("d", vcpu=4, at=200),
    ]
    [hasty] = simulate(trace)
    assert (hasty["placed"], hasty["refused_by"], hasty["waited"]) == (3, {"VCPU": 1}, 0)
    [patient] = simulate(trace, "--patience", "70")
    assert (patient["placed"], patient["waited"], patient["wait_seconds"]["longest"]) == (4, 1, 60)
    assert simulate(trace, "--fill")[0]["placed"] == 2


def test_configurations_are_compared_on_a_copy_and_a_seed_repeats(run, simulate):
    Path("stack.conf").write_text(STACK)
    trace = [request("s1", vcpu=2, at=0), request("s2", vcpu=2, at=1), request("big", vcpu=4, at=2)]
    spreading, stacking = rows = simulate(trace, "--compare", "stack.conf")
    assert (spreading["configuration"], spreading["placed"]) == ("current", 2)
    assert (stacking["configuration"], stacking["placed"]) == ("stack", 3)
    assert spreading["stranded"]["VCPU"] > stacking["stranded"]["VCPU"]
    assert simulate(trace, "--compare", "stack.conf") == rows

    run("inventory load", file=[TWO])
    assert run("simulate -f json", file=trace).rows[0]["placed"] == 2
    assert run("allocations -f json").rows == []


@pytest.mark.parametrize(("options", "seconds"), [((), 10), (("--registry-mbps", "80"), 20)])
def test_pulls_share_the_registry_and_an_image_is_pulled_once_a_host(simulate, options, seconds):
    parameters = {"startup_base_seconds": "1", "startup_unpack_mb_per_second": "100"}
    fleet = {
        "hosts": [host(name, bandwidth_mbps=80) for name in "ab"],
        "images": [{"name": "web", "size": {"amd64": 100_000_000}}],
        "aggregates": [{"name": "all", "hosts": ["a", "b"], "metadata": parameters}],
    }
    web = {"image": {"name": "web"}}
    trace = [request("x", host="a", at=0, **web), request("y", host="b", **web), request("z", at=100, **web)]
    [outcome] = simulate(trace, *options, fleet=fleet)
    assert (outcome["bytes_pulled"], outcome["cold_starts"]) == (200_000_000, 2)
    assert outcome["startup_seconds"]["longest"] == seconds + 2
    assert outcome["startup_seconds"]["mean"] == pytest.approx((2 * (seconds + 2) + 1) / 3, abs=0.001)


PUBLIC = {
    "huawei": {
        "VM_data_C1.csv": "flavor_vcpus,flavor_ram,numa,strategy,group\n4,8,2,,\n4,8,1,,\n2,4,1,anti-affinity,1\n",
        "PM_res.csv": "CPU1,RAM1,CPU2,RAM2\n4,16,5,16\n",
    },
    "alibaba": {
        "openb_pod_list_default.csv": "name,cpu_milli,memory_mib,num_gpu,gpu_milli,creation_time,deletion_time\n"
        "a,1000,1024,1,600,0,10\nb,1000,1024,1,600,5,20\nc,1000,1024,1,600,11,20\n",
        "openb_node_list_gpu_node.csv": "sn,cpu_milli,memory_mib,gpu,model\nn,8000,8192,1,T4\n",
    },
    "alibaba-without-times": {
        "openb_pod_list_default.csv": "name,cpu_milli,memory_mib,num_gpu,gpu_milli\n"
        "a,1000,1024,1,600\nb,1000,1024,1,600\nc,1000,1024,1,400\n",
        "openb_node_list_gpu_node.csv": "sn,cpu_milli,memory_mib,gpu,model\nn,8000,8192,1,T4\n",
    },
    "azure": {
        "v1.dev.txt": "0 a,|,a\n600 a\n",
        "v1.dev.c2100000.txt": "0 U0,|,C0\n600 C0\n",
        "flav_map.txt": "32,64 a\n",
        "v1.interval_map.txt": "300 0\n",
    },
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_traces_are_read_as_they_are_published(run, name):
    Path(name).mkdir()
    for file, text in PUBLIC[name].items():
        Path(name, file).write_text(text)
    [outcome] = run(f"simulate -f json {name}", *["--hosts", "1"] * (name == "azure")).rows
    assert (outcome["requests"], outcome["placed"]) == (3, 2)


@pytest.mark.parametrize(
    ("name", "old", "new", "status", "text"),
    [
        ("huawei", "\n4,8,2", "\n#DIV/0!,8,2", 2, "VM_data_C1.csv, line 2: '#DIV/0!' is a spreadsheet's error"),
        ("huawei", "4,16,5,16\n", "", 2, "PM_res.csv holds no hosts"),
        ("alibaba", "\nn,", "\nn\x1b,", 2, "openb_node_list_gpu_node.csv: hosts[0].name"),
        ("alibaba", "gpu_milli,creation_time,deletion_time", "GPU Milli,Creation Time,Deletion Time", 0, '"placed":2'),
    ],
)
def test_an_edited_public_trace_is_read_whole_or_gives_a_clear_error(run, name, old, new, status, text):
    for file, published in PUBLIC[name].items():
        Path(file).write_text(published.replace(old, new))
    ran = run("simulate -f json .")
    assert (ran.status, text in ran.err + ran.out.replace(" ", "")) == (status, True)


@pytest.mark.parametrize(
    ("trace", "cause"),
    [
        ([request("a", at=0), request("b", at=-1)], "input, line 2: at"),
        ([request("a", duratoin=5)], "duratoin"),
        ([{"at": 1, "release": ["a"]}], "holds no requests"),
        ("a,b\n1,2\n", "input"),
    ],
)
def test_a_bad_trace_gives_a_clear_error(run, trace, cause):
    ran = run("simulate --hosts 1", file=trace)
    assert (ran.status, ran.out) == (2, "")
    assert cause in ran.err


def test_the_report_is_one_file_that_a_browser_draws_and_names_stay_text(run, tmp_path):
    Path("<i>stack.conf").write_text(STACK)
    trace = [request(f"vm-{number}", vcpu=16, at=number) for number in range(8)]
    assert run("simulate --hosts 2 --report r.html --compare", "<i>stack.conf", file=trace).status == 0
    assert not re.search(r"<script|https?://|\bsrc=", Path("r.html").read_text())
    page, console = browse((tmp_path / "r.html").as_uri(), "--dump-dom")
    assert console == []
    assert ("&lt;i&gt;stack" in page, "<i>" in page) == (True, False)
    assert page.count("<polyline") == 2 * page.count("<figure") > 0
    assert "75.00%" in page


@pytest.mark.parametrize("seconds", [1e-300, 5e-324])
def test_a_report_is_written_for_a_trace_that_lasts_almost_no_time(run, seconds):
    trace = [request("a", at=0), request("b", at=seconds)]
    assert run("simulate --hosts 2 --report r.html", file=trace).status == 0
    assert "<polyline" in Path("r.html").read_text()


def test_an_instance_name_that_is_reused_while_running_needs_its_own_capacity(simulate):
    trace = [request("vm", vcpu=4, at=at, duration=100) for at in (0, 0, 1, 200)]
    assert simulate(trace)[0]["placed"] == 3
