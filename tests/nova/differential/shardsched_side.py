"""Evaluates cases with shardsched's real configuration, mirror, translation and engine, without claiming."""

import tempfile
from typing import NamedTuple

import requests

from shardsched.adapters.nova.mirror.cloud_lookups import LedgerCloud
from shardsched.adapters.nova.mirror.sync import MirrorSync
from shardsched.adapters.nova.objects.request_spec import read_legacy_spec, read_spec
from shardsched.adapters.nova.refusals import Refusal
from shardsched.adapters.nova.request_spec.cloud import NetworkServices
from shardsched.adapters.nova.request_spec.translation import translate
from shardsched.conf import loading, rules
from shardsched.constraints.registry import CONSTRAINTS
from shardsched.db.ledger import Ledger
from shardsched.db.migrations import migrate
from shardsched.db.sql.database import Database
from shardsched.engine.framework.cycle import Engine
from shardsched.engine.framework.profile import Framework
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.plan import Plan
from stack.deployment import write_conf


class Outcome(NamedTuple):
    """`ranking` has every node that passes, the chosen one first."""

    ranking: list
    best_score: float | None
    why: str


class ShardschedEvaluator:
    """A context manager that evaluates cases on a mirror of the current fleet."""

    def __init__(self, fleet, neutron_url):
        self._fleet = fleet
        self._url = f"sqlite:///{tempfile.mkdtemp(dir=fleet.folder)}/ledger.sqlite"
        migrate.sync(self._url)
        self._database = Database(self._url)
        self._ledger = Ledger(self._database, nova_mode=True)
        self._networks = NetworkServices(lambda path: _get(neutron_url + path), fleet.placement.get)
        sync = MirrorSync(self._ledger, self._load({"filter_scheduler": {"image_props_weight_multiplier": 1}}))
        try:
            assert not sync.run_pass().dead_cells
        finally:
            sync.close()
        self._hosts = HostTable()
        self._hosts.apply(self._ledger.shard_view("default").refresh())

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._database.close()

    def evaluate(self, written, calls):
        settings = self._load(written)
        engine = Engine(
            "default", self._hosts, Framework(rules.resolve(settings.rules, "default", ()).rules, CONSTRAINTS)
        )
        request_settings = settings.nova.requests
        return [self._evaluate(engine, request_settings, call) for call in calls]

    def _evaluate(self, engine, request_settings, call):
        spec = read_spec(call["spec_obj"]) if "spec_obj" in call else read_legacy_spec(**call)
        context = {"cloud": LedgerCloud(self._ledger), "settings": request_settings, "networks": self._networks}
        try:
            translation = translate(spec, call.get("instance_uuids"), request_id="req", **context)
        except Refusal as refusal:
            return Outcome([], None, str(refusal))
        self._hosts.set_groups(self._ledger.group_members([translation.request]))
        trial = engine.explain(translation.request)
        # Excluding each chosen node in turn lists every node that passes.
        nodes = []
        while isinstance(plan := engine.decide(translation.request), Plan):
            engine.withdraw(plan)
            nodes.append(plan.selections[0].node)
            translation = translation.excluding([nodes[-1].uuid])
        return Outcome([node.name for node in nodes], trial.best[0].score if trial.fits else None, trial.message)

    def _load(self, written):
        as_text = {
            section: {name: ",".join(value) if isinstance(value, list) else value for name, value in options.items()}
            for section, options in written.items()
        }
        databases = {
            "placement_database": {"connection": self._fleet.databases["placement"]},
            "shardsched_database": {"connection": self._url},
        }
        own = write_conf(self._fleet.folder / "differential.conf", databases, as_text)
        return loading.load([str(self._fleet.nova_conf), str(own)]).settings


def _get(url):
    with requests.Session() as session:
        session.trust_env = False  # Ignore proxy settings.
        return session.get(url, timeout=30).json()
