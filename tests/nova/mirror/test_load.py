"""A mirror accepts an agent's samples of load, and nothing else in a report."""

import json

from shardsched.cli.main import main
from stack.fleet import uuid_of
from stack.mirrored import two_cells


def test_a_mirror_takes_a_report_that_has_only_load_and_keeps_it_through_a_pass(quick_mirror_of, tmp_path, capsys):
    mirror = quick_mirror_of(two_cells())
    load = [{"host": "a", "cpus": 3, "memory_mb": 900, "instances": {uuid_of("on-a"): {"cpus": 2, "memory_mb": 800}}}]

    def report(**inventory):
        (file := tmp_path / "report.json").write_text(json.dumps(inventory))
        return main([*(f"--config-file={each}" for each in mirror.files), "inventory", "load", str(file)])

    assert report(load=load, aggregates=[{"name": "new"}]) == 2
    assert "refused in Nova mode" in capsys.readouterr().err
    assert report(load=load) == 0
    mirror.run_pass()
    [record] = mirror.ledger.loads.read_all().values()
    assert record.history.instances[uuid_of("on-a")].smoothed.latest == (2, 800)
    assert record.load.measured_allocations.cpus > 0
