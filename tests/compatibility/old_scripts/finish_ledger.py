"""Add the rows that no command can leave behind, and print Nova's calls and the unsent notifications."""

import json
import multiprocessing
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa
from nova_calls import TRIAL_CALLS

from shardsched.adapters.nova.booking import Booking
from shardsched.adapters.nova.endpoint import SchedulerEndpoint
from shardsched.adapters.nova.ledger_keeper import LedgerKeeper
from shardsched.api import Placed, plugins
from shardsched.cli.wiring import database_for, open_ledger, open_scheduler
from shardsched.conf.loading import load
from shardsched.db import provisional, schema
from shardsched.engine import Plugin
from shardsched.router.router import Router
from shardsched.shards.local import LocalWorkers

DAY = 86_400

config_file, config_dir, requests_json = sys.argv[1:]
requests = json.loads(requests_json)


def load_with(name, text):
    path = Path(f"{config_file}.{name}")
    path.write_text(f"[router]\ntimeout = {DAY}\n{text}")
    return load([config_file], [config_dir], [str(path)])


class UnconfirmingKeeper(LedgerKeeper):
    """Answers without confirming the hold, as if the router had died just before."""

    def claim(self, call, translation, held):
        self._ledger.holds.confirm = lambda _requests: [True]
        return super().claim(call, translation, held)


def answer_nova_calls():
    """Under `[router] nova_protocol`, place one instance, and leave an unconfirmed hold for another."""
    settings = load_with("nova", "").settings
    answers = []
    with (
        open_ledger(settings) as ledger,
        closing(LocalWorkers(ledger, settings)) as workers,
        closing(Router(settings.router, ledger, workers)) as router,
    ):
        for call, keeper in zip(TRIAL_CALLS, (LedgerKeeper, UnconfirmingKeeper), strict=True):
            booking = Booking(router, ledger.holds, keeper(ledger, dict))
            endpoint = SchedulerEndpoint(booking, lambda: DAY, "nova", lambda: None)
            answers.append(call | {"answer": endpoint.select_destinations(call["context"], **call["arguments"])})
    return answers


def bind_until_killed(ready):
    """Start a placement, a resize and a move whose bind never returns."""
    binding_started = threading.Semaphore(0)

    class Blocking(Plugin):
        def bind(self, binding):
            if binding.request.instances != ("bound",):
                binding_started.release()
                threading.Event().wait()

    plugins.installed(plugins.PLUGINS).classes["Blocking"] = Blocking
    provisional.HOLD_SECONDS = DAY
    with open_scheduler(load_with("blocking", "[shard:batch]\nplugins = Blocking\n")) as client:
        assert isinstance(client.schedule(requests["bound"]), Placed)
        for call in (
            lambda: client.schedule(requests["interrupted"]),
            lambda: client.resize("resize-interrupted", {"VCPU": 3}),
            lambda: client.move("move-interrupted", host="destination"),
        ):
            threading.Thread(target=call, daemon=True).start()
            assert binding_started.acquire(timeout=60)
        while not client.why("bound"):
            time.sleep(0.05)
        ready.send(True)
        threading.Event().wait()


def kill_a_worker_during_its_binds():
    context = multiprocessing.get_context("fork")
    receiving, sending = context.Pipe(duplex=False)
    worker = context.Process(target=bind_until_killed, args=(sending,))
    worker.start()
    sending.close()
    receiving.recv()
    worker.kill()
    worker.join()


def fix_times(connection):
    """End the dead worker's lease, and make what is remembered for ten minutes last for a day."""
    connection.execute(schema.workers.update().values(expires_at=schema.workers.c.expires_at - 60))
    connection.execute(schema.releases.update().values(released_at=schema.releases.c.released_at + DAY))
    connection.execute(schema.operations.update().values(done_at=schema.operations.c.done_at + DAY))


def read_unsent_notifications(connection):
    rows = connection.scalars(sa.select(schema.notices.c.events).order_by(schema.notices.c.id))
    return [event for row in rows for event in json.loads(row)]


kill_a_worker_during_its_binds()
nova_calls = answer_nova_calls()
settings = load([config_file], [config_dir]).settings
with open_ledger(settings) as ledger:
    ledger.cancel(["cancelled-call"])
with closing(database_for(settings)) as database:
    database.write(fix_times)
    notifications = database.read(read_unsent_notifications)
print(json.dumps({"nova_calls": nova_calls, "notifications": notifications}))
