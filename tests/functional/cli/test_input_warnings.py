"""Tests input that is valid or nearly valid, but is unlikely to be what the user meant."""

import json

import pytest

FLEET = "name,VCPU\nssd-01,4\n"


def on(host, instance="vm"):
    return {"instances": [instance], "resources": {"VCPU": 1}, "host": host}


@pytest.mark.parametrize(
    ("inventory", "warning"),
    [
        ({"hosts": [{"name": "a", "resources": {"MEMROY_MB": 1}}]}, "'MEMROY_MB'; did you mean 'MEMORY_MB'?"),
        ({"hosts": [{"name": "a", "resources": {"vcpu": 1}}]}, "'vcpu'; did you mean 'VCPU'?"),
        ({"hosts": [{"name": "a ", "resources": {"VCPU": 1}}]}, "'a ' has white space; did you mean 'a'?"),
        ({"hosts": [{"name": "a", "resources": {"VCPU": 1}, "traits": [" X"]}]}, "' X'; did you mean 'X'?"),
        ({"aggregates": [{"name": "z", "metadata": {"availabilty_zone": "1"}}]}, "did you mean 'availability_zone'?"),
    ],
)
def test_a_likely_typo_in_an_inventory_is_loaded_with_a_warning(run, inventory, warning):
    ran = run("inventory load -f json", file=json.dumps(inventory))
    [reported] = ran.rows[0]["warnings"]
    assert (ran.status, warning in reported, warning in ran.err) == (0, True, True)


@pytest.mark.parametrize(
    "fields", [{"instances": ["web "]}, {"project": "web "}, {"group": {"name": "web ", "policy": "affinity"}}]
)
def test_a_padded_name_in_a_request_is_placed_with_a_warning(run, fields):
    run("inventory load", file=FLEET)
    ran = run("schedule", file=[on("ssd-01") | fields])
    assert (ran.status, ran.err.count("'web ' has white space; did you mean 'web'?")) == (0, 1)


@pytest.mark.parametrize(
    "arguments",
    [
        ("move", "vm", "--host", "web "),
        ("resize", "vm", "--flavor", "web "),
        ("resize", "vm", "--flavor", "large", "--spec", "web =1"),
        ("release", "vm", "web "),
        ("host", "list", "--shard", "web "),
    ],
)
def test_a_padded_name_in_an_argument_causes_a_warning(run, arguments):
    assert run(*arguments).err.count("'web ' has white space; did you mean 'web'?") == 1


def test_a_padded_name_in_a_trace_causes_a_warning(run):
    ran = run("simulate --hosts 1", file=[on(None) | {"at": 0, "project": "web "}])
    assert (ran.status, ran.err.count("'web ' has white space; did you mean 'web'?")) == (0, 1)


def test_a_custom_resource_class_causes_no_warning(run):
    hosts = [{"name": "a", "resources": {"CUSTOM_VCPU": 1, "LICENCES": 2, "NUMA_MEMORY_MB": 1, "VCPU": 1}}]
    assert run("inventory load -f json", file=json.dumps({"hosts": hosts})).rows[0]["warnings"] == []


def test_a_file_that_names_an_unknown_host_adopts_nothing(run):
    run("inventory load", file=FLEET)
    ran = run("adopt", file=[on("ssd-01", "first"), on("ssd-1", "second")])
    assert ran.status == 2
    assert "no host is named 'ssd-1'; did you mean 'ssd-01'?" in ran.err
    assert run("allocations -f json").rows == []


def test_a_refusal_names_an_unknown_host(run):
    assert "so none is named 'ssd-1'" in run("schedule -f json", file=[on("ssd-1")]).rows[0]["message"]
    run("inventory load", file=FLEET)
    assert "'ssd-1'; did you mean 'ssd-01'?" in run("schedule -f json", file=[on("ssd-1")]).rows[0]["message"]


def test_format_before_the_command_gives_an_error_that_says_where_it_belongs(run):
    assert "--format goes after the command" in run("--format json status").err
