import math

from shardsched.model.hosts.fleet import Node
from shardsched.model.hosts.plan import Plan, Selection, encode_score_details
from shardsched.model.numa.assignment import Assignment
from shardsched.model.queue.proposals import Proposal, ProposeResponse, with_short_alternates
from shardsched.model.reports.history import decode_details, encode_details
from shardsched.model.requests.request import Request
from shardsched.model.resources import Resource
from shardsched.rpc.protocol import decode_propose_response, encode


def test_a_sent_proposal_keeps_its_chosen_node_and_its_placements():
    chosen, *others = (Node(number, f"h{number}", {"VCPU": Resource(8)}, labels={"a": "b"}) for number in range(3))
    plan = Plan(Request(("vm",), {"VCPU": 1}), (Selection(chosen, None, tuple(others)),))
    sent = encode(with_short_alternates(ProposeResponse([Proposal((plan,)), None])))
    proposal, postponed = decode_propose_response(sent).proposals
    [received] = proposal.plans
    assert (received.selections[0].node, received.placements, postponed) == (chosen, plan.placements, None)
    assert sent.count("VCPU") == 2


def test_a_sent_proposal_keeps_an_infinite_score_and_a_mask_that_is_wider_than_64_bits():
    selection = Selection(Node(1, "h", {}), 8.0, assignment=Assignment(memory_nodes=1 << 500 | 1))
    scores = (2, 2, [("Headroom", math.inf, 1.0, 1.0)], [("other", 0.5)])
    response = ProposeResponse([Proposal((Plan(Request(("vm",), {}), (selection,), (encode_score_details(scores),)),))])
    received = decode_propose_response(encode(response))
    assert received == response
    assert decode_details(encode_details(1, received.proposals[0].plans[0].scores)) == (1, (scores,))
