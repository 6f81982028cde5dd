"""Tests how out-of-tree filters and weighers are named. tests/nova runs them."""

import ast
import sys
from pathlib import Path

import pytest

from shardsched.adapters.nova.out_of_tree import runner
from shardsched.conf.rules import resolve
from shardsched.model.hosts.inventory import Aggregate
from shardsched.shards.state.framework_cache import FrameworkCache

NOVA_CONF = """\
[DEFAULT]
transport_url = rabbit://127.0.0.1/
[api_database]
connection = sqlite:///api
[database]
connection = sqlite:///cell0
[placement]
auth_type = none
[filter_scheduler]
available_filters = nova.scheduler.filters.all_filters
"""
OUR_CONF = (
    "[shardsched_database]\nconnection = sqlite:///ours\n[placement_database]\nconnection = sqlite:///placement\n"
)
LICENCE = "available_filters = acme.Licence\n"


@pytest.fixture
def check(write, check_files):
    return lambda nova, ours="": check_files([write(NOVA_CONF + nova, "nova.conf"), write(OUR_CONF + ours)])


def rules_of(loaded, shard="default", **conf):
    metadata = {"shard": shard} | {f"conf:{key}": value for key, value in conf.items()}
    return resolve(loaded.settings.rules, shard, [Aggregate(shard, metadata=metadata)])


@pytest.mark.parametrize(
    ("nova", "ours", "filters", "weighers"),
    [
        (f"{LICENCE}enabled_filters = Licence, ComputeFilter", "", ("Licence",), ()),
        ("available_filters = acme.all_filters\nenabled_filters = Any", "", ("Any",), ()),
        ("available_filters = acme.JsonFilter\nenabled_filters = JsonFilter", "", ("JsonFilter",), ()),
        ("weight_classes = nova.scheduler.weights.all_weighers, acme.RAMWeigher", "", (), ("acme.RAMWeigher",)),
        (LICENCE, "[shard:default]\nenabled_filters = Licence", ("Licence",), ()),
        (
            "enabled_filters = ForkFilter\nweight_classes = nova.scheduler.weights.fork.ForkWeigher",
            "[out_of_tree]\npython = /opt/nova/bin/python",
            ("ForkFilter",),
            ("nova.scheduler.weights.fork.ForkWeigher",),
        ),
    ],
)
def test_a_class_is_named_as_nova_names_it(check, home, nova, ours, filters, weighers):
    loaded, problems = check(nova, ours)
    assert problems == []
    rules = rules_of(loaded).rules
    assert (rules.out_of_tree.filters, rules.out_of_tree.weighers) == (filters, weighers)
    assert {*filters, *weighers}.isdisjoint((*rules.filters, *rules.weighers))
    assert rules.out_of_tree.settings.config_files == (str(home / "nova.conf"),)


def test_a_class_that_is_only_available_needs_no_nova(check):
    loaded, _ = check(LICENCE, "[out_of_tree]\npython = /no/such/python")
    assert FrameworkCache().find_error(loaded.settings.rules, "default", ()) is None


@pytest.mark.parametrize(
    ("nova", "says"),
    [
        (f"{LICENCE}enabled_filters = ComputeFiltr", "did you mean 'ComputeFilter'"),
        ("enabled_filters = Licence", "has its path in available_filters"),
        (f"{LICENCE}enabled_filters = acme.Licence", "only its class name here"),
        ("weight_classes = Price", "named by its path"),
        ("weight_classes = nova.scheduler.weights.ram.RamWeigher", "did you mean 'RAMWeigher'"),
        ("available_filters = acme.Licence, acme.Other", "the dotted path of one class"),
    ],
)
def test_a_name_that_no_class_can_have_is_an_error_with_its_line(check, nova, says):
    _, [problem] = check(nova)
    assert says in problem.message
    assert (problem.is_error, problem.line) == (True, len((NOVA_CONF + nova).splitlines()))


def test_an_aggregate_can_enable_a_class_but_cannot_choose_the_python(check):
    loaded, _ = check(LICENCE)
    assert rules_of(loaded, enabled_filters="Licence").rules.out_of_tree.filters == ("Licence",)
    ignored = rules_of(loaded, enabled_filters="Licens", python="/bin/sh")
    assert (ignored.rules.out_of_tree, len(ignored.warnings)) == (None, 2)


def test_a_class_is_refused_outside_nova_mode(problems):
    [problem] = problems("[filter_scheduler]\nweight_classes = acme.Price\n")
    assert "only in Nova mode" in problem.message


@pytest.mark.parametrize(
    ("script", "says"),
    [
        (None, "No such file or directory; check [out_of_tree] python"),
        ("exit 1", "cannot load Nova and its configuration (its process ended)"),
        (f'exec {sys.executable} -I -S "$@"', "No module named 'nova'); set [out_of_tree] python"),
    ],
)
def test_a_python_without_nova_is_named(check, home, script, says):
    python = home / "python"
    if script:
        python.write_text(f"#!/bin/sh\n{script}\n")
        python.chmod(0o755)
    loaded, _ = check(f"{LICENCE}enabled_filters = Licence", f"[out_of_tree]\npython = {python}")
    error = FrameworkCache().find_error(loaded.settings.rules, "default", ())
    assert error.startswith("the plugin Licence failed to load: ")
    assert str(python) in error
    assert says in error


@pytest.mark.parametrize("file", sorted(Path(runner.__file__).parent.glob("*.py")), ids=lambda file: file.name)
def test_the_runner_needs_only_python_3_9_and_what_nova_needs(file):
    nodes = list(ast.walk(ast.parse(file.read_text(), feature_version=(3, 9))))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    allowed = {*sys.stdlib_module_names, "nova", "oslo_utils", "sqlalchemy"}
    assert {module.partition(".")[0] for module in modules} <= allowed
