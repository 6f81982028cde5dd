"""The names and versions of both RPC hops, and the messages of the inner one."""

from typing import Final, NamedTuple

import msgspec

from shardsched.model.decision import Decision, Failed, ShardTrial
from shardsched.model.quotas import Quotas
from shardsched.model.request import Request

TOPIC: Final = "scheduler"
EXCHANGE: Final = "nova"
NAMESPACE: Final = "shardsched"
VERSION: Final = "1.0"

# A server that is busy with a call says so twice in this time. If it is silent for longer, the call goes elsewhere.
SILENCE_SECONDS: Final = 4

# In a call's context: a token for this copy of the call, and the tokens of earlier copies that went unanswered.
CALL_KEY: Final = "shardsched_call"
ABANDONED_KEY: Final = "shardsched_abandoned"
MOST_ABANDONED: Final = 1000
READING_METHODS: Final = frozenset({"allocations", "cpusets", "explain", "hosts", "outcome", "pending", "ping", "why"})

WORKER_NAMESPACE: Final = "shardsched.worker"
WORKER_VERSION: Final = "1.0"


def shard_topic(topic: str, shard: str) -> str:
    return f"{topic}.{shard}"


class BatchRequest(msgspec.Struct, frozen=True):
    """Requests for one worker, to claim under this `epoch` of its lease and before `deadline` on the database's clock.

    No instance is in two of them. `noted` asks for the grounds of each placement, for the history.
    `quotas` are those of the requests' projects. They are the router's, so they hold whatever a shard's file says.
    `deadlines` has each request's own, if they differ. Without `may_wait`, one that must wait for a plugin fails.
    """

    requests: tuple[Request, ...]
    epoch: int
    deadline: float
    noted: bool = False
    quotas: Quotas = {}
    deadlines: tuple[float, ...] = ()
    may_wait: bool = True


class BatchResponse(msgspec.Struct, frozen=True):
    """For each request of a batch: its decision, or None to hand it back for the router to send again.

    `notes` has an encoded `history.Note` for each, if the batch asked for them. `later` has, by index, a receipt for
    each request that the worker is still busy with. Its method `collect` answers for receipts in the same form.
    """

    decisions: list[Decision | None]
    notes: list[bytes] = []
    later: dict[int, str] = {}


class MetricFamily(NamedTuple):
    """One of a worker's metrics. Each sample is a name, its labels and a value."""

    name: str
    meaning: str
    kind: str
    samples: list[tuple[str, dict[str, str], float]]


# The inner hop carries JSON text, as msgspec reads and writes it many times faster than oslo.messaging would.
decode_batch = msgspec.json.Decoder(BatchRequest).decode
decode_answers = msgspec.json.Decoder(BatchResponse).decode
decode_families = msgspec.json.Decoder(list[MetricFamily]).decode
decode_request = msgspec.json.Decoder(Request).decode
decode_trial = msgspec.json.Decoder(ShardTrial | Failed).decode


def encode(message: object) -> str:
    return msgspec.json.encode(message).decode()
