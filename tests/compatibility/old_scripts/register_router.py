"""Leave the rows of a router that has stopped. Commands then keep their notifications for a router to send."""

import sys

from shardsched.cli.wiring import open_ledger
from shardsched.conf.loading import load
from shardsched.db import processes
from shardsched.db.processes import Profile

config_file, config_dir = sys.argv[1:]
with open_ledger(load([config_file], [config_dir]).settings) as ledger:
    ledger.queue.lead("stopped-router", is_leading=False)
    ledger.queue.resign("stopped-router")
    # The rows are written as already expired, so that `status` gives the same answer whenever it runs.
    processes._LISTED_SECONDS = -1.0
    sources, routes = {"timeout": "shardsched.conf:3"}, {"numa": ("numa",)}
    ledger.processes.renew("router", Profile("router", "controller", {"timeout": "50.0"}, sources, routes=routes))
    ledger.processes.renew("worker", Profile("worker", "controller", {}, shard="default"))
