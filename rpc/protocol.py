"""Topics and versions of the public and the worker RPC APIs, and the messages between routers and workers."""

from typing import Final, NamedTuple

import msgspec

from shardsched.model.decision import Decision, Failed, Refused, ShardTrial
from shardsched.model.queue.proposals import BindRequest, ProposeRequest, ProposeResponse
from shardsched.model.quotas import Quotas
from shardsched.model.requests.request import Request

TOPIC: Final = "scheduler"
EXCHANGE: Final = "nova"
NAMESPACE: Final = "shardsched"
VERSION: Final = "1.0"

# A caller that gets no heartbeat for this long retries on another server. A server sends two heartbeats in this time.
CALL_MONITOR_SECONDS: Final = 4

# Keys of a call's context. Each attempt to send a call has a random token. CALL_KEY holds the token of this attempt.
# ABANDONED_KEY holds the tokens of earlier attempts that got no reply. The router must cancel those attempts.
CALL_KEY: Final = "shardsched_call"
ABANDONED_KEY: Final = "shardsched_abandoned"
MAX_ABANDONED_TOKENS: Final = 1000
# A message that is too large for the broker is stored in parts in the database. See `rpc.large_messages`.
# In a call's context, PARTS_KEY says that the caller can read a reply that is stored in parts. In the arguments or the
# reply, PARTS_KEY holds a reference to the parts.
PARTS_KEY: Final = "shardsched_parts"
# These methods change neither the fleet nor the queue, so an unanswered attempt need not be cancelled.
READ_ONLY_METHODS: Final = frozenset(
    {
        "allocations",
        "cpusets",
        "explain",
        "explain_host",
        "get_part",
        "hosts",
        "outcome",
        "pending",
        "ping",
        "put_part",
        "why",
    }
)

WORKER_NAMESPACE: Final = "shardsched.worker"
WORKER_VERSION: Final = "1.0"


def shard_topic(topic: str, shard: str) -> str:
    return f"{topic}.{shard}"


class BatchRequest(msgspec.Struct, frozen=True):
    """Requests that a router sends to one worker. No instance appears in two of them."""

    requests: tuple[Request, ...]
    # The worker may commit only under this epoch (fencing token), and only before `deadline` on the database's clock.
    epoch: int
    deadline: float
    # Asks the worker to report why it chose each host, for the decision history.
    with_details: bool = False
    # The quotas of the requests' projects. They come from the router, so a worker's configuration cannot change them.
    quotas: Quotas = {}
    # The deadline of each request, if the deadlines differ.
    deadlines: tuple[float, ...] = ()
    # If this is false, a request that would have to wait for a plugin fails instead.
    may_wait: bool = True
    # The time from sending the batch until `deadline`. It lets the worker stop without reading the database's clock.
    seconds_left: float | None = None


class BatchResponse(msgspec.Struct, frozen=True):
    """A worker's reply to `schedule` or `collect`."""

    # One entry per request. The router must resend a request that has neither a decision nor an entry in `job_ids`.
    decisions: list[Decision | None]
    # The encoded details of each decision, if the batch asked for them.
    details: list[bytes] = []
    # A job id for each request that the worker is still handling, by request index. To get the request's decision, the
    # router passes the job id to the worker's `collect` method.
    job_ids: dict[int, str] = {}
    # How many of the worker's plans for these requests failed to commit, because another commit got there first.
    lost_races: int = 0


class MetricFamily(NamedTuple):
    """One Prometheus metric of a worker. Each sample is a name, its labels and a value."""

    name: str
    help: str
    type: str
    samples: list[tuple[str, dict[str, str], float]]


# Routers and workers exchange JSON text, because msgspec encodes and decodes these messages many times faster than
# oslo.messaging would.
decode_batch_request = msgspec.json.Decoder(BatchRequest).decode
decode_batch_response = msgspec.json.Decoder(BatchResponse).decode
decode_bind_request = msgspec.json.Decoder(BindRequest).decode
decode_bind_failures = msgspec.json.Decoder(dict[str, Refused | Failed]).decode
decode_metric_families = msgspec.json.Decoder(list[MetricFamily]).decode
decode_propose_request = msgspec.json.Decoder(ProposeRequest).decode
decode_propose_response = msgspec.json.Decoder(ProposeResponse).decode
decode_request = msgspec.json.Decoder(Request).decode
decode_trial = msgspec.json.Decoder(ShardTrial | Failed).decode


def encode(message: object) -> str:
    return msgspec.json.encode(message).decode()
