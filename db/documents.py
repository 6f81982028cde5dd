"""Encodes and decodes the JSON that is stored in text columns."""

import functools
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from shardsched.model.hosts.fleet import NodeUsage
from shardsched.model.hosts.images import StartupEstimate
from shardsched.model.numa.assignment import Assignment, public_fields
from shardsched.model.numa.topology import Topology
from shardsched.model.requests.request import Request
from shardsched.model.resources import Resource

# "lapsed" means that the move expired before it was confirmed.
MoveOutcome = Literal["confirmed", "reverted", "lapsed"]


class NodeAttributes(msgspec.Struct, frozen=True, omit_defaults=True):
    """The content of a node's `facts` column."""

    traits: frozenset[str] = frozenset()
    labels: dict[str, str] = {}
    attributes: dict[str, Any] = {}
    taints: tuple[str, ...] = ()
    conditions: tuple[str, ...] = ()
    architecture: str = ""
    bandwidth_mbps: float = 0.0


class ChangeNote(msgspec.Struct, frozen=True, omit_defaults=True):
    """The record of resizes and moves in a claim's `note` column."""

    # These fields are set on an instance's current claim.
    operation_id: str = msgspec.field(default="", name="operation")  # The id of the last call that changed the claim.
    move_id: str = msgspec.field(default="", name="move")  # The id of the instance's last move.
    move_outcome: MoveOutcome | None = msgspec.field(default=None, name="outcome")  # How that move ended.
    failed_hosts: tuple[str, ...] = ()  # The hosts on which the instance's build failed.

    # The remaining fields are set on the destination claim of a change (a resize, move or reschedule).
    digest: str = ""  # A digest of the arguments of the call that began the change.
    began_at: float = 0.0
    growth: dict[str, int] = {}  # How much a resize adds to each resource. These amounts count against the quota.
    charge: str | None = None  # The amounts, as JSON, that the claim will take from its node after confirmation.
    # The claims, as JSON, that will replace the instance's claims once the permit and bind plugins have succeeded.
    deferred_claims: str | None = msgspec.field(default=None, name="deferred")


_encoder = msgspec.json.Encoder(order="deterministic")
_note_decoder = msgspec.json.Decoder(ChangeNote)
_assignment_decoder = msgspec.json.Decoder(Assignment)
_topology_decoder = msgspec.json.Decoder(Topology)

decode_usage = msgspec.json.Decoder(NodeUsage).decode
decode_startup = msgspec.json.Decoder(StartupEstimate).decode
decode_ids = msgspec.json.Decoder(list[int]).decode
decode_names = msgspec.json.Decoder(tuple[str, ...]).decode

# Many hosts and requests have identical JSON, so caching saves time and memory. Callers must not modify the results.
# `decode_resources` runs for each node that a commit locks, so its cache needs room for every host of a shard.
decode_resources = functools.lru_cache(maxsize=16_384)(msgspec.json.Decoder(Mapping[str, Resource]).decode)
decode_amounts = functools.lru_cache(maxsize=1024)(msgspec.json.Decoder(Mapping[str, int]).decode)
decode_attributes = functools.lru_cache(maxsize=1024)(msgspec.json.Decoder(NodeAttributes).decode)
# A claim stores its request without the id and the instance names, so many claims have the same request JSON.
decode_claim_request = functools.lru_cache(maxsize=64)(msgspec.json.Decoder(Request).decode)


def encode(value: object) -> str:
    """Encode a value as JSON. Equal values give equal text."""
    return _encoder.encode(value).decode()


def encode_optional(value: object) -> str | None:
    return None if value is None else encode(value)


def decode_assignment(text: str | None) -> Assignment | None:
    return None if text is None else _assignment_decoder.decode(text)


def placement_fields(assignment_json: str | None, startup_json: str | None) -> dict[str, Any]:
    """Return the optional fields of a `Placement`, given a claim's CPU and device assignment and start-up estimate."""
    fields = public_fields(decode_assignment(assignment_json))
    if not startup_json:
        return fields
    estimate = decode_startup(startup_json)
    return fields | {"needed_images": estimate.needed, "startup_seconds": estimate.seconds}


def decode_note(text: str | None) -> ChangeNote:
    return _note_decoder.decode(text) if text else ChangeNote()


@functools.lru_cache(maxsize=1024)
def decode_topology(text: str | None) -> Topology | None:
    return None if text is None else _topology_decoder.decode(text)
