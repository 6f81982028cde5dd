"""The `demo` command, which schedules sample requests on a sample fleet in a temporary database."""

import dataclasses
import os
import tempfile
from argparse import Namespace
from pathlib import Path

from sqlalchemy import URL

from shardsched.cli.commands import demo_data
from shardsched.cli.views.fleet import draw_hosts
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import Screen, Styled, print_json
from shardsched.cli.views.progress import Progress
from shardsched.cli.views.scheduling.decisions import DecisionTable
from shardsched.cli.views.scheduling.explanation import draw_explanation
from shardsched.cli.wiring import open_ledger, open_scheduler
from shardsched.conf import loading
from shardsched.conf.settings import DatabaseSettings
from shardsched.model.decision import Failed, Refused
from shardsched.model.errors import SchedulerError
from shardsched.model.reports.call_results import all_rows


def demo(args: Namespace) -> int:
    requests = demo_data.build_requests()
    with Progress("Scheduling"), tempfile.TemporaryDirectory(prefix="shardsched-demo-") as folder:
        loaded = _load_demo_configuration(Path(folder))
        with open_ledger(loaded.settings) as ledger:
            ledger.apply_inventory_report(demo_data.build_fleet())  # Store the hosts and aggregates.
            with open_scheduler(loaded) as client:
                decisions = client.schedule_many(requests)
                if failure := next((decision for decision in decisions if isinstance(decision, Failed)), None):
                    raise SchedulerError(f"the demo failed with {failure.error}: {failure.message}")
                pairs = zip(requests, decisions, strict=True)
                refused_requests = [request for request, decision in pairs if isinstance(decision, Refused)]
                explanations = [client.explain(request) for request in refused_requests]
            hosts = list(all_rows(ledger.hosts))
    if args.format == "json":
        print_json(decisions)
        return Exit.DONE
    screen = Screen()
    screen.line(Styled(f"1. A fleet of {len(hosts)} hosts in three shards, each with its own settings", "bold cyan"))
    screen.table(["SHARD", "RECEIVES", "STRATEGY"], demo_data.SHARD_DESCRIPTIONS)
    _draw_heading(screen, f"2. {len(requests)} requests; the web servers have anti-affinity")
    DecisionTable(screen).add(requests, decisions)
    _draw_heading(screen, "3. Host usage after scheduling")
    draw_hosts(screen, hosts)
    for request, explanation in zip(refused_requests, explanations, strict=True):
        _draw_heading(screen, f"4. Why {request.instances[0]} was refused")
        draw_explanation(screen, request, explanation)
    screen.line()
    screen.line("The temporary database was deleted. To load your own hosts, see `shardsched inventory load --help`.")
    return Exit.DONE


def _draw_heading(screen: Screen, text: str) -> None:
    screen.line()
    screen.line(Styled(text, "bold cyan"))


def _load_demo_configuration(folder: Path) -> loading.LoadedConfig:
    """Load only the demo's configuration. Passing both a file and a directory disables the default locations."""
    (folder / "demo.conf").write_text(demo_data.CONFIGURATION)
    # OS_* variables override the files, and could send the demo's requests to a real broker.
    saved_variables = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OS_")}
    try:
        loaded = loading.load([os.devnull], [str(folder)])
    finally:
        os.environ.update(saved_variables)
    database = DatabaseSettings(URL.create("sqlite", database=str(folder / "demo.sqlite")).render_as_string())
    return dataclasses.replace(loaded, settings=dataclasses.replace(loaded.settings, database=database))
