import random
from pathlib import Path

import pytest

INVENTORY = """\
hosts:
  - {name: pi-1, resources: {VCPU: 4}, architecture: armv7l, bandwidth_mbps: 40}
  - {name: big, resources: {VCPU: 4}, architecture: x86_64, images: [other]}
images:
  - {name: web, size: {arm: 100000000, amd64: 300000000}}
"""


def measured(seed):
    """Return starts in faas-sim's format, for a base of 4 s, unpacking at 2 MB/s and a link of 80 Mbit/s."""
    rng, rows = random.Random(seed), ["function,bandwidth,host,image,image_present,status,duration"]
    for mbit in [None, 10, 100] * 200:
        link = f'"Bandwidth(mbit={mbit}, delay=1, deviation=1)"' if mbit else "None"
        start = f"t,{link},\"('pi-1', 'cluster-pi-1')\",web:latest"
        rows.append(f"{start},True,passed,{4 * rng.lognormvariate(0, 0.2)}")
        rows.append(f"{start},False,passed,{4 + (800 / (mbit or 80) + 50) * rng.lognormvariate(0, 0.05)}")
    return "\n".join([*rows, f"{start},False,passed,9000", f"{start},False,failed,0"])


def test_a_fit_finds_the_parameters_and_placements_then_use_them(run):
    run("inventory load", file=INVENTORY)
    Path("others.csv").write_text(measured(2))
    Path("starts.csv").write_text(measured(1))
    [result] = run("startup fit starts.csv -f json --check others.csv").rows
    [found] = result["classes"]
    expected = {"base_seconds": 4, "unpack_mb_per_second": 2, "bandwidth_mbps": 80, "base_spread": 0.2}
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=0.15)
    assert found["pull_spread"] == pytest.approx(0.05, rel=0.25)
    assert result["checked"]["cold_error"] < 0.05
    Path("more.csv").write_text(measured(3))
    [twice] = run("startup fit starts.csv -f json --check others.csv --check more.csv").rows
    assert twice["checked"]["cold_starts"] == 2 * result["checked"]["cold_starts"]
    assert "pi-1" in run("startup fit starts.csv").out
    assert run("inventory load", file=run("startup fit starts.csv -f yaml").out).status == 0
    request = {"instances": ["w"], "resources": {"VCPU": 1}, "host": "pi-1", "image": {"name": "web"}}
    [placed] = run("schedule -f json", file=[request]).rows
    assert placed["placements"][0]["startup_seconds"] == pytest.approx(4 + 20 + 50, rel=0.03)
    assert "pulls docker.io/library/web:latest" in run("schedule", file=[request]).out


def test_a_host_in_two_classes_gives_a_warning(run):
    ran = run("startup fit", file="host,class,duration,bytes\ne1,edge,2,0\ne1,EDGE,3,0\ne2,edge,2,0")
    assert ran.status == 0
    assert "`class` differs between the starts of e1; e1 has 'EDGE', 'edge'" in ran.err


def test_a_fit_faster_than_the_link_allows_gives_a_warning(run):
    ran = run("startup fit", file="host,duration,bytes,bandwidth\nedge,30,500000000,80")
    assert "edge started faster than the link allows" in ran.err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("host,duration,image,image_present\na,3,web,no", "line 2: the size of the image 'web' is not known"),
        ("host,duration\na,3", "line 2: say in `image_present`"),
        ("host,duration,bytes\na,soon,0", "column 'duration': expected a number"),
        ("host,duration,bytes,bandwidth\na,1,5,__import__('os')", "column 'bandwidth': expected a number"),
        ("host,seconds\na,3", "expected a header with the columns duration"),
        ("host;duration;bytes;bandwidth\na;2,26;5;1.000", "line 2: column 'bandwidth': '1.000' is ambiguous"),
        ("host,duration,bytes\na,2.260,5\nTotal,2.260,5", "line 3: 'Total' looks like a row of totals"),
        ("host,duration,bytes", "holds no start"),
    ],
)
def test_bad_measurements_are_refused(run, text, cause):
    ran = run("startup fit", file=text)
    assert (ran.status, cause in ran.err) == (2, True), ran.err


@pytest.mark.parametrize("form", ["yaml", "json", "csv"])
def test_host_image_data_survives_a_dump(run, form):
    run("inventory load", file=INVENTORY)
    dumped = run("inventory dump -f", form)
    assert all(word in dumped.out for word in ("amd64", "40", "docker.io/library/other:latest"))
    assert "docker.io/library/web:latest" in (dumped.err if form == "csv" else dumped.out)
    assert run("inventory load -f json", file=dumped.out).rows[0]["changed"] == 0
