"""A worker that claims without deciding, to test the ledger's own judgement."""

from shardsched.api.validation.requests import parse_request
from shardsched.db.claims.commit import FencingToken
from shardsched.model.fleet import Plan, Selection


class StaleWorker:
    """Claims whatever it is told to, on the hosts as they were when it was made."""

    def __init__(self, cloud):
        self.ledger = cloud.ledger
        self.nodes = {node.host: node for node in cloud.ledger.view("default").refresh().nodes}
        self.lease = cloud.ledger.workers.register("default", "stale")
        self.head = 0

    def plan(self, asked, *hosts, limit=100):
        return Plan(parse_request(asked), tuple(Selection(self.nodes[name], limit) for name in hosts))

    def claim(self, *plans, seconds=30):
        accepted = self.ledger.claim(
            plans, FencingToken(self.lease, 0, self.ledger.now() + seconds, self.head)
        ).accepted
        self.head += any(accepted)
        return accepted
