"""Tests the files in etc/ and the configuration reference."""

import re
import socket
from pathlib import Path

from oslo_config import generator

from shardsched.conf import loading
from shardsched.conf.opts import registry
from shardsched.model import plugins

ROOT = Path(__file__).parents[3]
SAMPLE = ROOT / "etc/shardsched.conf.sample"


def test_the_sample_file_is_up_to_date_on_any_machine(home, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "another-machine")
    generator.main(["--config-file", str(ROOT / "etc/generator.conf"), "--output-file", "fresh"])
    advice = "the sample is stale; run: oslo-config-generator --config-file etc/generator.conf"
    assert SAMPLE.read_text() == (home / "fresh").read_text(), advice


def test_the_samples_values_are_the_defaults(load):
    def values(loaded):
        settings = loaded.settings
        return settings.database, settings.router, {name: s.value for name, s in settings.rules.base.items()}

    uncommented, count = re.subn(r"^#(\w+ =(?! <))", r"\1", SAMPLE.read_text(), flags=re.MULTILINE)
    assert count > 15
    assert values(load(uncommented)) == values(load(""))


def test_the_example_has_rules_for_each_shard_that_it_routes_to():
    loaded = loading.load([str(ROOT / "etc/shardsched.conf")], [str(ROOT / "etc/shardsched.conf.d")])
    routed = {shard for route in loaded.settings.router.routes for shard in route.shards}
    assert routed == set(loaded.settings.rules.shards) == {"ssd", "hdd", "gpu", "bare-metal"}
    assert loaded.warnings == ()


def test_the_reference_names_every_option_and_plugin():
    page = "".join((ROOT / "docs" / name).read_text() for name in ("configuration.md", "kubernetes.md"))
    names = [opt.dest for _, opts in registry.list_opts() for opt in opts]
    for kind in (plugins.FILTERS, plugins.WEIGHERS, plugins.MATCHERS):
        names += plugins.installed(kind).classes
    assert [name for name in names if f"`{name}`" not in page] == []
