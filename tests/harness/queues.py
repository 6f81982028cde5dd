"""Short ways to submit work, see how it stands, and make its time pass."""

from harness.deployments import request
from shardsched.db.schema import evictions, reservations, tickets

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
    """With no broker, asking runs the queue if anything has changed."""
    return [ticket.status.value for ticket in cloud.client.outcome(names)]


def submit(cloud, *requests):
    """Each request's ticket, after the queue has run."""
    cloud.client.submit(requests)
    return cloud.client.outcome([each["instances"][0] for each in requests])


def ticket_of(cloud, name):
    return cloud.client.outcome([name])[0]


def victims_of(ticket):
    return sorted(victim.instance for victim in ticket.victims)


def pass_time(cloud, seconds):
    """Move the queue's times into the past, and have it run again."""
    earlier = {name: tickets.c[name] - seconds for name in ("submitted_at", "due_at", "finished_at")}
    cloud.run_sql(tickets.update().values(earlier))
    for table in (reservations, evictions):
        cloud.run_sql(table.update().values(expires_at=table.c.expires_at - seconds))
    cloud.client.release([])
    list(cloud.client.pending())


def notices(cloud):
    """The events that are still to be sent, each with its ticket."""
    sent = []
    while cloud.ledger.queue.deliver(lambda *notice: sent.append(notice)):
        pass
    return sent
