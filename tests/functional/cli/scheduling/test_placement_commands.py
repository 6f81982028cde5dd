import pytest

pytestmark = pytest.mark.usefixtures("fleet")


def request(*instances, vcpu=1, **others):
    return {"instances": list(instances), "resources": {"VCPU": vcpu}, **others}


def placed(run):
    return {row["instance"]: row["host"] for row in run("allocations --format json").rows}


def test_requests_are_decided_in_order_and_a_repeat_gets_the_same_hosts(run):
    requests = [request(name, vcpu=8, flavor={"name": "ssd.big"}) for name in "abcd"]
    ran = run("schedule --format json", file=requests)
    assert (ran.status, ran.err) == (1, "")
    assert [(row["status"], row["shard"]) for row in ran.rows[:3]] == [("placed", "ssd"), *[("placed", "default")] * 2]
    assert ran.rows[3]["funnel"][-1] == {"step": "VCPU", "left": 0}
    assert placed(run) == {"a": "ssd-1", "b": "large", "c": "large"}
    again = run("schedule", file=requests).out.splitlines()
    assert again[1].split()[:4] == ["a", "placed", "ssd", "ssd-1"]
    assert "VCPU" in again[4]
    assert again[5] == "4 requests: 3 placed, 1 refused."


def test_one_bad_request_rejects_the_whole_file(run):
    ran = run("schedule", file=[request("a"), request("b", zonee="az1")])
    assert (ran.status, ran.out) == (2, "")
    assert "input, line 2" in ran.err
    assert placed(run) == {}


def test_a_conflict_is_status_1(run):
    ran = run("schedule -f json", file=[request("a"), request("a", vcpu=2)])
    assert (ran.status, ran.rows[1]["error"]) == (1, "conflict")


def test_a_file_longer_than_one_call_keeps_its_order(run):
    run("inventory load", file="name,CUSTOM_SLOT\nbig,1002\n")
    ran = run("schedule -f json", file=[{"instances": [f"i{n}"], "resources": {"CUSTOM_SLOT": 1}} for n in range(1003)])
    assert [row["placements"][0]["instance"] for row in ran.rows[:-1]] == [f"i{n}" for n in range(1002)]
    assert ran.rows[-1]["status"] == "refused"


def test_explain_shows_route_funnel_and_shares_and_claims_nothing(run):
    file = [request("a", flavor={"name": "ssd.big"}) | {"resources": {"VCPU": 1, "MEMORY_MB": 10_000}}]
    ran = run("explain", file=file)
    assert ran.status == 0
    for expected in ("ssd.*", "ssd, then default", "none left", "RAMWeigher", "large"):
        assert expected in ran.out
    assert ran.out.index("Shard ssd: cannot take it") < ran.out.index("Shard default: can take it")
    assert run("explain -f json", file=file).rows[0]["best"][0]["host"] == "large"
    assert run("explain", file=[request("a", vcpu=99)]).status == 1
    assert placed(run) == {}


def test_release_takes_instances_and_request_ids_and_an_unknown_one_is_no_error(run):
    run("schedule", file=[request("a", "b", id="req-1"), request("c", "d"), request("e", id="c")])
    ran = run("release req-1 c nobody --format json")
    assert ran.status == 0
    assert (sorted(ran.rows[0]["released"]), ran.rows[0]["unknown"]) == (["a", "b", "c"], ["nobody"])
    assert set(placed(run)) == {"d", "e"}
    assert run("release d").out == "Released 1 instance.\n"


def test_adopt_records_running_instances_regardless_of_the_rules(run):
    assert "line 2: the field 'host' is missing" in run("adopt", file=[request("a", host="small"), request("b")]).err
    assert placed(run) == {}
    assert run("adopt", file=[request("a", vcpu=99, host="small")]).status == 0
    assert run("allocations").out.splitlines()[1].split() == ["a", "small", "default", "-", "-", "VCPU=99"]
