"""Tests CPU pools, memory and devices through the client."""

import msgspec
import pytest

from harness.deployments import host, hosts_of, request, shard
from harness.machines import cpus_in, numa_host, only_placement, pool, pool_request
from harness.queues import pass_time, ticket_of
from shardsched.api import InvalidInput, Placed, Refused
from shardsched.api.validation.inventory import parse_inventory
from shardsched.api.validation.requests import parse_request
from shardsched.db.schema import claims
from shardsched.engine.numa.request_mix import RequestMix

PAGES = {"huge_pages": [{"size_kb": 2048, "count": 1024}]}


@pytest.fixture
def fleet(deploy):
    def make(*hosts, config="", database_url=None):
        cloud = deploy(database_url, config=config)
        cloud.client.report({"hosts": list(hosts)})
        return cloud

    return make


def gpus(*counts, model="a100"):
    return [{"devices": [{"model": model, "count": count}] if count else []} for count in counts]


def refusal(decision):
    assert isinstance(decision, Refused), decision
    return decision.message


def test_an_application_and_its_sidecar_from_placement_to_release(fleet, database_url):
    cloud = fleet(numa_host("h", reserved_cpus=[0, 8]), database_url=database_url)
    pools = [pool(4, siblings="required"), pool(1, "metrics", "shared", burst=2), pool(1, "agent", "system")]
    sent = {"instances": ["web"], "cpu_pools": pools}
    first = cloud.client.schedule(sent)
    placement = only_placement(first)
    assert placement.cpusets == {"app": "1-2,9-10", "metrics": "3,11", "agent": "0,8"}
    assert (placement.memory_nodes, placement.cpu_shares) == ("0", {"app": 4096, "metrics": 1024, "agent": 1024})
    (allocation,), (row,) = cloud.client.allocations(), cloud.client.hosts()
    assert (allocation.resources, allocation.cpusets, row.used["VCPU"]) == ({"VCPU": 6}, placement.cpusets, 6)

    assert only_placement(cloud.client.schedule(pool_request("db", pool(8)))).cpusets == {"app": "4-7,12-15"}
    assert only_placement(cloud.client.schedule(pool_request("dns", pool(1)))).cpusets == {"app": "3"}
    assert cloud.client.schedule(sent) == first
    sets = cloud.client.cpusets("h")
    assert (sets.reserved, sets.shared, sets.exclusive) == ("0,8", "11", "1-7,9-10,12-15")
    assert sets.instances["web"]["metrics"] == "11"
    assert "0 of the 1 exclusive CPUs" in refusal(cloud.client.schedule(pool_request("more", pool(1))))
    assert cloud.findings() == ()

    cloud.client.release(["web", "db", "dns"])
    assert cloud.client.cpusets("h").shared == "1-7,9-15"


def test_plain_requests_keep_their_share_of_the_shared_cpus(fleet):
    resources = {"VCPU": {"total": 8, "allocation_ratio": 4.0}, "MEMORY_MB": 8192}
    client = fleet(numa_host("h", nodes=1, resources=resources)).client
    assert only_placement(client.schedule(request("plain", vcpu=8))).cpusets == {}
    assert "must keep 2 for unpinned vCPUs" in refusal(client.schedule(pool_request("seven", pool(7))))
    only_placement(client.schedule(pool_request("six", pool(6))))
    assert "none has 1 VCPU free in its shared set" in refusal(client.schedule(request("late")))
    client.release(["six"])
    only_placement(client.schedule(request("late")))


def test_a_pool_leaves_its_node_only_if_it_asks_or_is_too_large(fleet):
    client = fleet(numa_host("h")).client
    assert only_placement(client.schedule(pool_request("large", pool(10)))).cpusets == {"app": "0-4,8-12"}
    client.release(["large"])
    assert only_placement(client.schedule(pool_request("spread", pool(8, spread=2)))).cpusets == {
        "app": "0-1,4-5,8-9,12-13"
    }
    message = refusal(client.schedule(pool_request("six", pool(6))))
    assert all(f"4 of the 6 exclusive CPUs that 'app' needs on NUMA node {node}" in message for node in (0, 1))
    apart = only_placement(client.schedule(pool_request("two", pool(4), pool(4, "other"))))
    assert set(apart.cpusets.values()) == {"2-3,10-11", "6-7,14-15"}


def test_a_burst_takes_what_is_free_on_the_host_that_has_most(fleet):
    client = fleet(numa_host("small", 1, 2, memory=99_999), numa_host("large", 1, 3)).client
    placements = [only_placement(client.schedule(pool_request(name, pool(2, burst=5)))) for name in "ab"]
    assert [(each.host, len(cpus_in(each.cpusets["app"]))) for each in placements] == [("large", 5), ("small", 4)]


def test_instances_of_one_request_name_no_shared_cpu_that_another_has_pinned(fleet):
    client = fleet(numa_host("h", nodes=1)).client
    decision = client.schedule(pool_request("a", pool(2), pool(1, "side", "shared")) | {"instances": ["a", "b"]})
    assert [each.cpusets["side"] for each in decision.placements] == ["2-3,6-7"] * 2


@pytest.mark.parametrize(
    ("field", "value", "cpus"),
    [("same_cache", None, "2-3"), ("core_type", "efficiency", "2-3"), ("min_mhz", 3000, "0-1")],
)
def test_a_required_attribute_filters_and_a_preferred_one_only_scores(fleet, field, value, cpus):
    kinds = [{"cpus": [0, 1], "mhz": 3500}, {"cpus": [2, 3], "type": "efficiency", "mhz": 2000}]
    lacking = numa_host("lacking", 1, 4, 1, memory=99_999, each=[{"cache_clusters": [[0], [1], [2], [3]]}])
    client = fleet(
        lacking, numa_host("h", 1, 4, 1, each=[{"cpu_kinds": kinds, "cache_clusters": [[0], [1], [2, 3]]}])
    ).client

    def wanting(name, strength):
        return pool_request(name, pool(2, **{field: {strength: value} if value else strength}))

    first = only_placement(client.schedule(wanting("first", "preferred")))
    assert (first.host, first.cpusets["app"]) == ("h", cpus)
    assert "0 of the 2" in refusal(client.schedule(wanting("second", "required"))).replace("1 of", "0 of")
    only_placement(client.schedule(wanting("third", "preferred")))


def test_memory_follows_its_policy_and_huge_pages_go_only_to_requests_for_them(fleet):
    client = fleet(numa_host("h", each=[{}, PAGES])).client
    huge = {"policy": "bound", "huge_pages": {"size_kb": 2048}}
    placed = only_placement(client.schedule(pool_request("huge", pool(2), memory_mb=1536, memory=huge)))
    assert (placed.cpusets, placed.memory_nodes, placed.huge_pages) == ({"app": "4,12"}, "1", {"1": 768})
    message = refusal(client.schedule(pool_request("again", pool(2), memory_mb=1024, memory=huge)))
    assert "256 of the 512 huge pages of 2048 kB needed (0 on NUMA node 0, 256 on NUMA node 1)" in message
    plain = {"instances": ["plain"], "resources": {"MEMORY_MB": 14_337}}
    assert "outside its huge pages; the most is 14336" in refusal(client.schedule(plain))
    message = refusal(client.schedule(pool_request("bound", pool(2), memory_mb=9000, memory={"policy": "bound"})))
    assert "8192 of the 9000 MB of memory needed on NUMA node 0" in message
    for name, megabytes, policy, nodes in ("a", 512, "interleaved", "0-1"), ("b", 7000, "preferred", "0"):
        sent = pool_request(name, pool(1), memory_mb=megabytes, memory={"policy": policy})
        assert only_placement(client.schedule(sent)).memory_nodes == nodes
    assert only_placement(client.schedule(pool_request("spills", pool(1), memory_mb=6500))).memory_nodes == "0-1"


def test_devices_are_shared_by_thousandths_and_attract_cpus_to_their_node(fleet):
    client = fleet(numa_host("h", each=gpus(0, 2)), host("bare")).client

    def share(name, milli):
        return client.schedule({"instances": [name], "devices": [{"model": "a1*", "milli": milli}]})

    assert [only_placement(share(name, 400)).devices[0].id for name in "ab"] == ["a100/0", "a100/0"]
    near = only_placement(
        client.schedule(pool_request("c", pool(2, near_devices="required"), devices=[{"model": "a100"}]))
    )
    assert (near.cpusets, [(each.id, each.node) for each in near.devices]) == ({"app": "4,12"}, [("a100/1", 1)])
    assert "0 on NUMA node 1; the emptiest has 200 thousandths free" in refusal(share("d", 300))
    assert "did you mean 'a100'" in refusal(client.schedule({"instances": ["e"], "devices": [{"model": "a101"}]}))
    client.release(["a"])
    only_placement(share("d", 600))


def test_the_search_on_a_host_is_bounded_for_any_number_of_identical_devices(fleet):
    client = fleet(numa_host("h", each=gpus(128, 128))).client
    entries = [{"model": "a100", "count": 16}] * 16
    assert (
        len({each.id for each in only_placement(client.schedule({"instances": ["all"], "devices": entries})).devices})
        == 256
    )
    client.release(["all"])
    too_many = [{"model": "a100", "count": 17}] * 16
    assert "none of those tried fits" in refusal(client.schedule({"instances": ["more"], "devices": too_many}))


def test_a_shard_or_a_host_fixes_the_sizes_of_the_pools(fleet):
    hosts = numa_host("by-shard"), numa_host("own", pool_sizes={"exclusive": 4, "shared": 2})
    client = fleet(*hosts, config="[shard:default]\nshared_pool_cpus = 4").client
    assert [client.cpusets(name).shared for name in ("by-shard", "own")] == ["0,4,8,12", "0,8"]
    assert only_placement(client.schedule(pool_request("a", pool(12), host="by-shard"))).cpusets == {
        "app": "1-3,5-7,9-11,13-15"
    }
    refusal(client.schedule(pool_request("b", pool(1), host="by-shard")))
    refusal(client.schedule(pool_request("b", pool(5), host="own")))
    refusal(client.schedule(request("plain", vcpu=5)))
    assert hosts_of(client.schedule(request("plain", vcpu=4))) == ["by-shard"]


def test_pools_count_in_quotas_and_devices_can_be_routed(deploy):
    config = "[router]\nroutes = gpu\n[route:gpu]\ndevices = a*\nshard = gpu\n[quota:shop]\nlimits = VCPU:5"
    client = deploy(config=config).client
    client.report({"hosts": [numa_host("h"), numa_host("g", each=gpus(1, 0))], "aggregates": [shard("gpu", ["g"])]})
    assert client.schedule(pool_request("a", pool(4), project="shop", devices=[{"model": "a100"}])).shard == "gpu"
    assert client.schedule(pool_request("b", pool(2, kind="shared"), project="shop")).error == "over_quota"


def test_the_numa_node_is_chosen_by_the_learned_request_mix(fleet):
    # Best fit would take the 2 CPUs from node 0, which has 4 free, and break up one of the two free blocks of 4.
    config = "[filter_scheduler]\nweight_classes = FragmentationWeigher"
    client = fleet(numa_host("h", 2, 6, 1, reserved_cpus=[0, 1]), numa_host("exact", 1, 4, 1), config=config).client
    for name in "abcdefg":
        only_placement(client.schedule(pool_request(name, pool(4))))
        client.release([name])
    small = only_placement(client.schedule(pool_request("small", pool(2))))
    assert (small.host, small.cpusets) == ("h", {"app": "6-7"})
    assert all(isinstance(client.schedule(pool_request(name, pool(4))), Placed) for name in "xyz")


def test_the_fragmentation_weigher_strands_no_device_for_lack_of_cpus(fleet):
    config = "[filter_scheduler]\nweight_classes = FragmentationWeigher"
    client = fleet(numa_host("tight", 1, 2, each=gpus(1)), numa_host("ample", 1, 8, each=gpus(1)), config=config).client
    for name in "abc":
        only_placement(client.schedule(request(name, vcpu=4, devices=[{"model": "a100"}])))
        client.release([name])
    assert [hosts_of(client.schedule(request(name, vcpu=2))) for name in "uvwxyz"] == [["ample"]] * 6


def test_shares_of_devices_are_paired_so_that_all_of_them_fit(fleet):
    # Best fit would put the 320 beside the first 470. The second 470 and the 650 would then not both fit.
    client = fleet(numa_host("h", 1, 8, each=gpus(2))).client

    def share(name, milli):
        return client.schedule({"instances": [name], "devices": [{"model": "a100", "milli": milli}]})

    for number, milli in enumerate([470, 470, 650, 320] * 4):
        only_placement(share(f"earlier-{number}", milli))
        client.release([f"earlier-{number}"])
    assert all(isinstance(share(name, milli), Placed) for name, milli in zip("abcd", (470, 320, 470, 650), strict=True))


def test_adopting_records_the_cpus_and_devices_that_are_stated(fleet):
    cloud = fleet(numa_host("h", each=gpus(1, 0)))
    running = pool_request("old", pool(2, cpuset="0,8"), host="h", devices=[{"model": "a100", "ids": ["a100/0"]}])
    clash, unsaid, astray = (
        pool_request("new", pool(2, **it), host="h") for it in ({"cpuset": "0-1"}, {}, {"cpuset": "98-99"})
    )
    adopted, *faults = cloud.client.adopt([running, unsaid, astray])
    assert only_placement(adopted).cpusets == {"app": "0,8"}
    assert ["cpuset" in fault.message for fault in faults] == [True, True]
    assert "only for adopting" in cloud.client.schedule(clash).message
    refusal(cloud.client.schedule({"instances": ["gpu"], "devices": [{"model": "a100"}]}))
    cloud.client.adopt([clash])
    assert [(each.level, "CPUs 0 to more than one" in each.message) for each in cloud.findings()] == [("notice", True)]
    refusal(cloud.client.schedule(request("plain")))
    cloud.client.release(["new"])
    assert (cloud.client.cpusets("h").exclusive, cloud.findings()) == ("0,8", ())


def test_a_report_never_erases_a_claim_and_a_host_that_shrank_is_a_notice(fleet):
    cloud = fleet(numa_host("h"))
    only_placement(cloud.client.schedule(pool_request("a", pool(2))))
    cloud.client.report({"hosts": [numa_host("h", reserved_cpus=[0])]})
    assert cloud.client.cpusets("h").exclusive == "0,8"
    assert [(each.level, each.check) for each in cloud.findings()] == [("notice", "topology")]
    assert "reserved or missing" in refusal(cloud.client.schedule(pool_request("b", pool(2))))
    assert cloud.client.report(msgspec.to_builtins(cloud.ledger.dump())).changed == 0


def test_the_audit_finds_cpus_pages_and_devices_that_were_assigned_twice(deploy):
    cloud = deploy(audited=False)
    cloud.client.report({"hosts": [numa_host("h", 1, each=[gpus(1)[0] | PAGES])]})
    memory = {"huge_pages": {"size_kb": 2048, "count": 1024}}
    only_placement(
        cloud.client.schedule(
            {"instances": ["a"], "cpu_pools": [pool(2)], "memory": memory, "devices": [{"model": "*"}]}
        )
    )
    only_placement(cloud.client.schedule(pool_request("b", pool(2))))
    cloud.run_sql(
        claims.update().values(
            assignment=claims.select()
            .where(claims.c.instance == "a")
            .with_only_columns(claims.c.assignment)
            .scalar_subquery()
        )
    )
    found = " ".join(each.message for each in cloud.findings() if each.level == "fault")
    for words in ("is recorded as", "CPUs 0,4 to more than one", "1024 huge pages", "more of the device a100/0"):
        assert words in found


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"cpu_pools": [pool(4)], "resources": {"VCPU": 2}},
            "resources.VCPU: 2 is less than the 4 that the pools need",
        ),
        ({"cpu_pools": [pool(1), pool(1)]}, "the pool 'app' is listed twice"),
        ({"cpu_pools": [pool(0)]}, "cpu_pools[0].cpus"),
        ({"cpu_pools": [pool(4, burst=2)]}, "cpu_pools[0].burst"),
        ({"cpu_pools": [pool(1, kind="exclusiv")]}, "did you mean 'exclusive'"),
        ({"cpu_pools": [pool(1, sibling="required")]}, "did you mean 'siblings'"),
        ({"cpu_pools": [pool(1, kind="shared", siblings="required")]}, "a shared pool cannot have this"),
        ({"cpu_pools": [pool(1, near_devices="required")]}, "to have `devices`"),
        ({"devices": [{"model": "a", "milli": 1001}]}, "devices[0].milli"),
        ({"resources": {"MEMORY_MB": 3}, "memory": {"huge_pages": {"size_kb": 2048}}}, "whole number of such pages"),
        ({"resources": {"VCPU": 1}, "memory": {"policy": "bound"}}, "needs some MEMORY_MB"),
    ],
)
def test_a_bad_request_is_refused_by_name(fields, words):
    with pytest.raises(InvalidInput) as caught:
        parse_request({"instances": ["a"]} | fields)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"numa": [{"cores": [[0, 1]]}, {"cores": [[1]]}]}, "numa[1].cores: the CPU 1 is listed twice"),
        ({"numa": [{"cores": [[10**12]]}]}, "from 0 to 8,191"),
        ({"numa": [{"cores": [[0]]}], "reserved_cpus": [4]}, "no core has the CPUs 4"),
        ({"reserved_cpus": [0]}, "needs `numa`"),
        ({"numa": [{"cores": [[0, 1]], "cache_clusters": [[0], [1]]}]}, "not whole cores"),
        ({"numa": [{"cores": [[0], [1]], "cache_clusters": [[0]]}]}, "no cluster has the CPUs 1"),
        ({"numa": [{"memory_mb": 1} | PAGES]}, "the huge pages total 2048 MB"),
        ({"numa": [{"devices": [{"model": "a", "id": "x"}] * 2}]}, "the device 'x' is listed twice"),
        ({"numa": [{"id": 1}, {}]}, "the NUMA node 1 is listed twice"),
        ({"numa": [{"cores": [[0, 1]]}], "pool_sizes": {"shared": 1, "exclusive": 2}}, "pool_sizes.exclusive"),
    ],
)
def test_a_bad_topology_is_refused_by_name(fields, words):
    with pytest.raises(InvalidInput) as caught:
        parse_inventory({"hosts": [host("h", **fields)]})
    assert words in str(caught.value)


def test_queue_retries_and_dry_runs_are_not_learned_as_new_requests(fleet, monkeypatch):
    recorded, record = [], RequestMix.record
    monkeypatch.setattr(RequestMix, "record", lambda mix, kind: (recorded.append(kind), record(mix, kind)))
    cloud = fleet(numa_host("h", 1, 4, 1), config="[filter_scheduler]\nplugins = Preemption\n")
    only_placement(cloud.client.schedule(pool_request("victim", pool(3))))
    cloud.client.explain(pool_request("explained", pool(1)))
    cloud.client.submit([pool_request("waiter", pool(2), priority=5)])
    for _ in range(3):
        pass_time(cloud, 400)
    cloud.client.release(["victim"])
    ticket = ticket_of(cloud, "waiter")
    assert (ticket.status, ticket.attempts > 1) == ("placed", True)
    assert [dict(kind.resources)["VCPU"] for kind in recorded] == [3, 2]
