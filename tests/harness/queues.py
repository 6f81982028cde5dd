"""Helpers that submit requests, read their tickets and advance the queue's time."""

from contextlib import closing, contextmanager

from harness.deployments import request
from shardsched.db.schema import evictions, reservations, tickets
from shardsched.router.queue.runner import QueueRunner
from shardsched.router.router import Router
from shardsched.shards.local import LocalWorkers

ROUTES = """
[router]
routes = gpu, spill
[route:gpu]
flavor = gpu
shard = gpu
[route:spill]
flavor = spill
shard = gpu
fallback = default
"""
PREEMPTING = "[filter_scheduler]\nplugins = Preemption\n"
GPU = {"flavor": {"name": "gpu"}}


def member(name, gang, size, **fields):
    return request(name, gang={"name": gang, "size": size}, **fields)


def statuses(cloud, *names):
    """Return the tickets' statuses. Without a broker, this call runs the queue if anything has changed."""
    return [ticket.status.value for ticket in cloud.client.outcome(names)]


def submit(cloud, *requests):
    """Submit the requests, and return their tickets after the queue has run."""
    cloud.client.submit(requests)
    return cloud.client.outcome([each["instances"][0] for each in requests])


def ticket_of(cloud, name):
    return cloud.client.outcome([name])[0]


def victims_of(ticket):
    return sorted(victim.instance for victim in ticket.victims)


def pass_time(cloud, seconds):
    """Move the queue's timestamps into the past, and run the queue again."""
    earlier = {name: tickets.c[name] - seconds for name in ("submitted_at", "due_at", "finished_at")}
    cloud.run_sql(tickets.update().values(earlier))
    for table in (reservations, evictions):
        cloud.run_sql(table.update().values(expires_at=table.c.expires_at - seconds))
    cloud.client.release([])
    list(cloud.client.pending())


@contextmanager
def lasting_queue(cloud):
    """Yield a function that runs the queue. As in a router service, the queue keeps its state between the runs."""
    settings = cloud.loaded.settings
    workers = LocalWorkers(cloud.ledger, settings)
    with closing(workers), closing(Router(settings.router, cloud.ledger, workers)) as router:
        runner = QueueRunner(router, cloud.ledger, settings.rules)
        runner.run_until_idle()
        yield runner.run_until_idle


def unsent_notifications(cloud):
    """Return the unsent notifications, each with its ticket."""
    sent = []
    while cloud.ledger.queue.deliver_notifications(lambda *notification: sent.append(notification)):
        pass
    return sent
