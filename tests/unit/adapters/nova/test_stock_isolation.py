"""Tests which isolated shards count as open under stock nova-scheduler."""

import pytest

from shardsched.adapters.nova.check.stock_isolation import shards_open_under_stock
from shardsched.conf import loading
from shardsched.model.hosts.inventory import Aggregate

NOVA_CONF = """\
[DEFAULT]
transport_url = rabbit://broker/
[api_database]
connection = mysql+pymysql://db/nova_api
[database]
connection = mysql+pymysql://db/nova_cell0
[placement]
auth_type = password
"""
OUR_CONF = """\
[shardsched_database]
connection = mysql+pymysql://db/shardsched
[placement_database]
connection = mysql+pymysql://db/placement
"""
TRAITS_ON = "[scheduler]\nenable_isolated_aggregate_filtering = True\n"
FILTERS_ON = "[filter_scheduler]\nenabled_filters = AggregateMultiTenancyIsolation, AggregateTypeAffinityFilter\n"
PREFILTER_ON = "[scheduler]\nlimit_tenants_to_placement_aggregate = true\n"
TRAIT = {"trait:CUSTOM_LICENSED": "required"}
BY_IMAGE = "image_properties = os_distro=windows\nshard = licensed"


def licensed(metadata, hosts=("a", "b")):
    return Aggregate("licensed", hosts, {"shard": "licensed", "shardsched:isolated": "true", **metadata})


@pytest.fixture
def open_shards(tmp_path):
    def open_shards(aggregates, routes, nova="", ours="", drop_in=""):
        sections = "".join(f"[route:r{number}]\n{route}\n" for number, route in enumerate(routes))
        names = ", ".join(f"r{number}" for number in range(len(routes)))
        files = {
            "nova/nova.conf": NOVA_CONF + nova,
            "shardsched/shardsched.conf": f"{OUR_CONF}{ours}[router]\nroutes = {names}\n{sections}",
            "shardsched/more.conf": drop_in,
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        return shards_open_under_stock(aggregates, loading.load([str(tmp_path / name) for name in files]).settings)

    return open_shards


@pytest.mark.parametrize(
    ("metadata", "routes", "nova", "is_open"),
    [
        ({}, [BY_IMAGE], TRAITS_ON + FILTERS_ON, True),
        ({"shardsched:isolated": "False"}, [BY_IMAGE], "", False),
        ({"shardsched:isolated": "ture"}, [BY_IMAGE], "", True),
        (TRAIT, [BY_IMAGE], "", True),
        (TRAIT, [BY_IMAGE], TRAITS_ON, False),
        (TRAIT, ["traits = CUSTOM_LIC*\nshard = licensed"], TRAITS_ON, False),
        (TRAIT, ["traits = CUSTOM_OTHER\nshard = licensed"], TRAITS_ON, True),
        (TRAIT, ["project = p1\nshard = licensed"], TRAITS_ON, True),
        (TRAIT, [], TRAITS_ON, True),
        ({"filter_tenant_id": "p1, p2"}, ["project = p1, p2\nshard = licensed"], FILTERS_ON, False),
        ({"filter_tenant_id": "p1, p2"}, ["project = p1\nshard = licensed"], FILTERS_ON, True),
        ({"filter_tenant_id": "p1"}, ["project = p1\nshard = x\nfallback = licensed"], FILTERS_ON, False),
        ({"filter_tenant_id": "p1"}, ["project = p*\nshard = x", "project = p1\nshard = licensed"], FILTERS_ON, True),
        ({"filter_tenant_id": "p1"}, [f"project = p1\n{BY_IMAGE}"], FILTERS_ON, True),
        ({"filter_tenant_id": "p1", **TRAIT}, [f"project = p1\n{BY_IMAGE}"], FILTERS_ON + TRAITS_ON, False),
        ({"filter_tenant_id2": "p1"}, ["project = p1\nshard = licensed"], FILTERS_ON, True),
        ({"filter_tenant_id": "p1"}, ["project = p1\nshard = licensed"], PREFILTER_ON, True),
        (
            {"filter_tenant_id": "p1"},
            ["project = p1\nshard = licensed"],
            PREFILTER_ON + "placement_aggregate_required_for_tenants = true\n",
            False,
        ),
        ({"instance_type": "w.small,w.big"}, ["flavor = w.*\nshard = licensed"], FILTERS_ON, False),
        ({"instance_type": "w.small,m1.big"}, ["flavor = w.*\nshard = licensed"], FILTERS_ON, True),
        ({}, ["shard = licensed"], "", False),
        ({}, ["flavor = m1.*\nshard = default", "shard = licensed"], "", True),
    ],
)
def test_a_shard_is_open_unless_stock_admits_only_its_requests(open_shards, metadata, routes, nova, is_open):
    assert open_shards([licensed(metadata)], routes, nova) == ["licensed"] * is_open


def test_options_in_the_files_of_shardsched_do_not_count(open_shards):
    assert open_shards([licensed(TRAIT)], [BY_IMAGE], ours=TRAITS_ON) == ["licensed"]
    assert open_shards([licensed(TRAIT)], [BY_IMAGE], drop_in=TRAITS_ON) == ["licensed"]
    assert open_shards([licensed(TRAIT)], [BY_IMAGE], TRAITS_ON, ours=TRAITS_ON.replace("True", "false")) == []


def test_one_host_without_limits_or_in_a_second_shard_opens_the_shard(open_shards):
    more = Aggregate("more", ("c",), {"shard": "licensed"})
    assert open_shards([licensed(TRAIT), more], [BY_IMAGE], TRAITS_ON) == ["licensed"]
    assert open_shards([licensed(TRAIT), more, Aggregate("limit", ("c",), TRAIT)], [BY_IMAGE], TRAITS_ON) == []
    ssd = Aggregate("ssd", ("b",), {"shard": "ssd"})
    assert open_shards([licensed(TRAIT), ssd], [BY_IMAGE], TRAITS_ON) == ["licensed"]
