"""Encodes and decodes the reply in which a worker proposes hosts for queued requests."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from shardsched.model.hosts.fleet import Node, Plan, ScoreDetails, Selection
from shardsched.model.queue.proposals import ProposeResponse


class _Reply(NamedTuple):
    response: ProposeResponse  # Its plans have no scores.
    # The scores of each plan in turn, as MessagePack. A weigher's raw value may be infinite, which JSON cannot express.
    # The rest of the reply stays JSON, because MessagePack has no integers as wide as a CPU mask.
    scores: bytes


_decode_reply = msgspec.json.Decoder(_Reply).decode
_decode_scores = msgspec.msgpack.Decoder(list[tuple[ScoreDetails, ...]]).decode


def encode_propose_response(response: ProposeResponse) -> str:
    def shorten(plan: Plan) -> Plan:
        return replace(plan, selections=tuple(map(_with_short_alternates, plan.selections)), scores=())

    scores = [plan.scores for proposal in response.proposals if proposal for plan in proposal.plans]
    return msgspec.json.encode(_Reply(_map_plans(shorten, response), msgspec.msgpack.encode(scores))).decode()


def decode_propose_response(text: str) -> ProposeResponse:
    reply = _decode_reply(text)
    scores = iter(_decode_scores(reply.scores))
    return _map_plans(lambda plan: replace(plan, scores=next(scores)), reply.response)


def _map_plans(change: Callable[[Plan], Plan], response: ProposeResponse) -> ProposeResponse:
    proposals = [each and replace(each, plans=tuple(map(change, each.plans))) for each in response.proposals]
    return replace(response, proposals=proposals)


def _with_short_alternates(selection: Selection) -> Selection:
    """Keep only the ids and names of the alternates. Their attributes are large, and a claim does not need them."""
    alternates = [Node(node.id, node.host, {}, uuid=node.uuid) for node in selection.alternates]
    return replace(selection, alternates=tuple(alternates))
