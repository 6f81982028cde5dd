import math

from shardsched.model.hosts.fleet import Node, Plan, Selection
from shardsched.model.numa.assignment import Assignment
from shardsched.model.queue.proposals import Proposal, ProposeResponse
from shardsched.model.requests.request import Request
from shardsched.model.resources import Resource
from shardsched.rpc.proposal_encoding import decode_propose_response, encode_propose_response


def test_a_sent_proposal_keeps_its_chosen_node_and_its_placements():
    chosen, *others = (Node(number, f"h{number}", {"VCPU": Resource(8)}, labels={"a": "b"}) for number in range(3))
    plan = Plan(Request(("vm",), {"VCPU": 1}), (Selection(chosen, None, tuple(others)),))
    sent = encode_propose_response(ProposeResponse([Proposal((plan,)), None]))
    proposal, postponed = decode_propose_response(sent).proposals
    [received] = proposal.plans
    assert (received.selections[0].node, received.placements, postponed) == (chosen, plan.placements, None)
    assert sent.count("VCPU") == 2


def test_a_sent_proposal_keeps_a_mask_that_is_wider_than_64_bits():
    selection = Selection(Node(1, "h", {}), 8.0, assignment=Assignment(memory_nodes=1 << 500 | 1))
    response = ProposeResponse([Proposal((Plan(Request(("vm",), {}), (selection,)),))])
    assert decode_propose_response(encode_propose_response(response)) == response


def test_each_sent_plan_keeps_its_own_scores_even_if_they_are_infinite():
    def plan(raw_value):
        scores = ((2, 2, [("Headroom", raw_value, 1.0, 1.0)], [("other", 0.5)]),)
        return Plan(Request(("vm",), {}), (Selection(Node(1, "h", {}), None),), scores)

    response = ProposeResponse([Proposal((plan(math.inf), plan(1.0))), None, Proposal(), Proposal((plan(-math.inf),))])
    assert decode_propose_response(encode_propose_response(response)) == response
