"""A mirror of a seeded fleet whose sync passes the test runs itself, with helpers that write as Nova's services do."""

import contextlib
import time
import uuid

import pytest
import sqlalchemy as sa

from shardsched.adapters.nova.mirror.cloud_lookups import LedgerCloud
from shardsched.adapters.nova.mirror.sync import MirrorSync
from shardsched.adapters.nova.request_spec import node_rules
from shardsched.adapters.nova.request_spec.translation import NOVA_WAIVERS
from shardsched.cli.wiring import open_ledger
from shardsched.conf.loading import load
from shardsched.db.migrations.migrate import sync
from shardsched.model.requests.overrides import Overrides
from shardsched.model.requests.request import Group, Request
from shardsched.router.router import Router
from shardsched.shards.audit import audit
from shardsched.shards.local import LocalWorkers
from stack.deployment import write_conf
from stack.fleet import PROJECT, USER, Host, Instance, uuid_of

on_every_database = pytest.mark.parametrize("ledger_url", ["sqlite", "mariadb", "postgresql"], indirect=True)


def small(vcpu=4):
    return {"VCPU": vcpu, "MEMORY_MB": 8192}


def new_uuid():
    return str(uuid.uuid4())


def two_cells():
    return [
        Host("a", resources=small(), instances=[Instance(uuid_of("on-a"), {"VCPU": 1})]),
        Host("b", "cell2", resources=small(), instances=[Instance(uuid_of("on-b"), {"VCPU": 2})]),
    ]


@contextlib.contextmanager
def cell2_at(mirror, url):
    point = "UPDATE cell_mappings SET database_connection = :url WHERE name = 'cell2'"
    mirror.sql("api", point, url=url)
    try:
        yield
    finally:
        mirror.sql("api", point, url=mirror.fleet.databases["cell2"])


class Mirrored(contextlib.ExitStack):
    def __init__(self, fleet, folder, ledger_url, settings=None):
        super().__init__()
        self.fleet = fleet
        own_settings = {
            "shardsched_database": {"connection": ledger_url},
            "placement_database": {"connection": fleet.databases["placement"]},
        }
        self.files = [str(fleet.nova_conf), str(write_conf(folder / "shardsched.conf", own_settings, settings or {}))]
        self.settings = load(self.files).settings
        sync(ledger_url)
        self.ledger = self.enter_context(open_ledger(self.settings))
        self.cloud = LedgerCloud(self.ledger)
        self.sync = self.new_sync()
        workers = self.enter_context(contextlib.closing(LocalWorkers(self.ledger, self.settings)))
        self.router = self.enter_context(contextlib.closing(Router(self.settings.router, self.ledger, workers)))

    def new_sync(self):
        return self.enter_context(contextlib.closing(MirrorSync(self.ledger, self.settings)))

    def run_pass(self, after_reading=None):
        """Run one sync pass. `after_reading` is called after the pass has read the cloud and before it writes."""
        cloud = self.sync._cloud
        with contextlib.ExitStack() as stack:
            if after_reading:
                refresh = cloud.refresh
                cloud.refresh = lambda **options: (refresh(**options), after_reading())
                stack.callback(delattr, cloud, "refresh")
            return self.sync.run_pass()

    def request(self, *instances, vcpu=1, host=None, group=None, **fields):
        rules = tuple(node_rules.build((), None, tuple(self.ledger.mirror.status().dead_cells), (), ()))
        overrides = Overrides(claim_mode="hold", waivers=NOVA_WAIVERS, node_rules=rules, **fields)
        return Request(instances, {"VCPU": vcpu}, f"req-{new_uuid()}", host=host, group=group, overrides=overrides)

    def schedule(self, request):
        return self.router.schedule([request], time.monotonic() + 30)[0]

    def hold(self, request):
        """Hold capacity for the request, and return the host of its first instance."""
        decision = self.schedule(request)
        assert hasattr(decision, "placements"), decision
        return decision.placements[0].host

    def hold_and_confirm(self, request):
        """Hold capacity, claim it in Placement and confirm the hold, as a router does."""
        host = self.hold(request)
        self.allocate(request.instances[0], {host: request.resources})
        assert self.ledger.holds.confirm([request]) == [True]
        return host

    def hosts(self):
        return {row.name: row for row in self.ledger.hosts().items}

    def used(self):
        return {name: row.used["VCPU"] for name, row in self.hosts().items() if row.used.get("VCPU")}

    def nodes(self, shard="default"):
        return {node.name: node for node in self.ledger.shard_view(shard).refresh().nodes}

    def gauges(self, name):
        delta = self.ledger.shard_view("default").refresh()
        return next(delta.usage[node.id].gauges for node in delta.nodes if node.name == name)

    def members(self, group):
        request = self.request("anyone", group=group)
        return self.ledger.group_members([request])[request.group_key].by_host

    def states(self, instance):
        """Return (host, state) for each of the instance's claims."""
        query = "SELECT host, state FROM claims JOIN nodes ON nodes.id = node_id WHERE instance = :instance"
        return sorted(map(tuple, self.in_ledger(query, instance=instance)))

    def in_ledger(self, statement, **values):
        with sa.create_engine(self.settings.database.url, poolclass=sa.NullPool).begin() as connection:
            result = connection.execute(sa.text(statement), values)
            return result.all() if result.returns_rows else None

    def expire_holds(self):
        self.in_ledger("UPDATE claims SET expires_at = 1 WHERE expires_at IS NOT NULL")

    def faults(self):
        return [found for found in audit(self.ledger, self.settings.rules).findings if found.level == "fault"]

    def sql(self, database, statement, **values):
        with self.fleet.connect(database) as connection:
            return connection.execute(sa.text(statement), values).lastrowid

    def allocate(self, consumer, by_provider, **others):
        """Set the allocations of one consumer, and atomically of `others`, through Placement's API."""
        body = {}
        for each, shares in {consumer: by_provider, **others}.items():
            body[each] = {
                "allocations": {uuid_of(name): {"resources": amounts} for name, amounts in shares.items()},
                "consumer_generation": self.fleet.placement.get(f"/allocations/{each}").get("consumer_generation"),
                "consumer_type": "INSTANCE",
                "project_id": PROJECT,
                "user_id": USER,
            }
        self.fleet.placement.call("POST", "/allocations", body)

    def run(self, instance, host, task=None, cell="cell1"):
        """Write the instance's row as its compute would."""
        self.sql(
            cell,
            "INSERT INTO instances (uuid, host, node, task_state, project_id, deleted) "
            "VALUES (:uuid, :host, :host, :task, :project, 0) "
            "ON DUPLICATE KEY UPDATE host = :host, node = :host, task_state = :task",
            uuid=instance,
            host=host,
            task=task,
            project=PROJECT,
        )

    def delete(self, instance, cell="cell1"):
        self.sql(cell, "UPDATE instances SET deleted = id WHERE uuid = :uuid", uuid=instance)
        self.fleet.placement.release(instance)

    def group(self, policy, *members):
        name = new_uuid()
        key = self.sql("api", "INSERT INTO instance_groups (uuid, project_id) VALUES (:uuid, 'other')", uuid=name)
        self.sql("api", "INSERT INTO instance_group_policy (group_id, policy) VALUES (:g, :p)", g=key, p=policy)
        for member in members:
            self.sql(
                "api", "INSERT INTO instance_group_member (group_id, instance_uuid) VALUES (:g, :i)", g=key, i=member
            )
        return Group(name, policy)
