"""Call every method of the Python client, using only public names. The argument is the broker's URL."""

import sys

from shardsched.api import Client, Conflict, Failed, Gang, Group, Placed, Refused, Request

with Client(sys.argv[1]) as client:
    client.ping(timeout=60)
    hosts = [{"name": name, "resources": {"CUSTOM_SLOT": 4}} for name in ("new-1", "new-2")]
    assert client.report({"hosts": hosts}).hosts == 2

    def request(*instances, slots=1, **fields):
        return Request(instances, {"CUSTOM_SLOT": slots}, **fields)

    def host_of(decision):
        assert isinstance(decision, Placed), decision
        return decision.placements[0].host

    pair = request("new-a", "new-b", group=Group("new", "anti-affinity"))
    assert client.explain(pair).fits
    assert {placement.host for placement in client.schedule(pair).placements} == {"new-1", "new-2"}
    decisions = client.schedule_many([request("solo", host="new-1"), request("huge", slots=5), request("new-a")])
    assert list(map(type, decisions)) == [Placed, Refused, Failed], decisions
    assert (decisions[1].error, decisions[2].error) == ("no_valid_host", "conflict")
    assert host_of(client.why("plain")[0].decision) in {row.name for row in client.hosts()}

    assert host_of(client.adopt([request("found", host="new-1")])[0]) == "new-1"
    assert host_of(client.resize("found", {"CUSTOM_SLOT": 2})) == "new-1"
    assert host_of(client.move("found")) == "new-2"
    assert host_of(client.revert(["found"])[0]) == "new-1"
    assert host_of(client.move("found", host="new-2", lease=600)) == "new-2"
    assert host_of(client.confirm(["found"])[0]) == "new-2"
    assert host_of(client.schedule(request("unbuilt", exclude=("a1",)))) != host_of(client.reschedule("unbuilt"))
    assert "pinned" in client.cpusets("numa-1").instances

    [ticket] = client.submit([request("queued", gang=Gang("new", 2))])
    assert ticket.id in {ticket.id for ticket in client.pending()}
    assert client.cancel(["queued"])[0].status == "cancelled"
    assert client.outcome([ticket.id])[0].status == "cancelled"

    try:
        client.remove(hosts=["new-1"])
    except Conflict as error:
        assert error.code == "conflict"
    else:
        raise AssertionError("a host that has instances was removed")
    instances = [row.instance for row in client.allocations() if row.host.startswith("new-")]
    assert sorted(client.release(instances).released) == ["found", "new-a", "new-b", "solo", "unbuilt"]
    assert list(client.remove(hosts=["new-1", "new-2"]).hosts) == ["new-1", "new-2"]
