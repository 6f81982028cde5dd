"""Tests how the typed client converts its arguments and reads a later version's replies."""

import copy
import pickle
from types import SimpleNamespace

import pytest

from harness.deployments import host, hosts_of, request
from shardsched.api import Client, ErrorCode, InvalidInput, Request, SchedulerError, TicketStatus


def client_with_reply(error):
    answer = {"status": "error", "error": error, "message": "why", "added_later": 1}
    return Client._from_channel(SimpleNamespace(call=lambda *_: answer))


def test_an_error_code_of_a_later_version_is_passed_on():
    failure = client_with_reply("from_the_future").schedule(request("vm"))
    assert (failure.error, failure.error.value, failure.message) == ("from_the_future", "from_the_future", "why")
    assert "from_the_future" not in list(ErrorCode)
    assert copy.deepcopy(failure) == failure


@pytest.mark.parametrize("code", ["from_the_future", *ErrorCode])
@pytest.mark.parametrize("call", [Client.ping, lambda client: client.release(["vm"])], ids=["ping", "release"])
def test_a_raised_error_has_its_code(call, code):
    with pytest.raises(SchedulerError, match="why") as raised:
        call(client_with_reply(code))
    assert raised.value.code == code


def test_a_list_argument_accepts_any_iterable_but_not_a_single_item(deploy, tmp_path):
    client = deploy(f"sqlite:///{tmp_path}/ledger.db").client
    client.report({"hosts": [host("h")]})
    assert [hosts_of(each) for each in client.schedule_many(request(name) for name in "ab")] == [["h"], ["h"]]
    assert [ticket.status for ticket in client.outcome({"nobody"})] == [TicketStatus.UNKNOWN]
    for method in (client.schedule_many, client.adopt, client.submit):
        with pytest.raises(InvalidInput, match="requests: expected a list, got one item"):
            method(request("c"))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])  # noqa: S301
def test_a_copied_request_is_accepted(deploy, duplicate):
    client = deploy().client
    client.report({"hosts": [host("a")]})
    assert hosts_of(client.schedule(duplicate(Request(("vm",), {"VCPU": 1})))) == ["a"]
