"""A worker that commits claims without running the engine, to test the checks at commit."""

from shardsched.api.validation.requests import parse_request
from shardsched.db.claims.commit import FencingToken
from shardsched.model.hosts.plan import Plan, Selection


class StaleWorker:
    """Claims the hosts that a test names, using the state that it read when it was created."""

    def __init__(self, cloud):
        self.ledger = cloud.ledger
        self.nodes = {node.host: node for node in cloud.ledger.shard_view("default").refresh().nodes}
        self.registration = cloud.ledger.workers.register("default", "stale")
        self.head = 0

    def plan(self, raw_request, *hosts, limit=100):
        return Plan(parse_request(raw_request), tuple(Selection(self.nodes[name], limit) for name in hosts))

    def claim(self, *plans, seconds=30):
        accepted = self.ledger.claim(
            plans, FencingToken(self.registration, 0, self.ledger.now() + seconds, self.head)
        ).accepted
        self.head += any(accepted)
        return accepted
