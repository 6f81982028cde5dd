"""The grammar and help of the commands that say what would happen."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardsched.cli.parser.main import _Family

_STARTS = """\
a row per measured start (`class` and `bandwidth_mbps` are optional):
  host,class,image,image_present,bandwidth_mbps,duration
  edge-1,edge,web,false,100,74.2
  edge-1,edge,web,true,100,2.1

Sizes come from the inventory's `images`, or from a column `bytes`.
faas-sim's pod_startup files are read as they are. To use the result:
  shardsched startup fit starts.csv --format yaml | shardsched inventory load -"""

_TRACE = """\
a trace is requests with times in seconds, and releases:
  {"at": 0, "duration": 600, "instances": ["web-1"], "resources": {"VCPU": 2}}
  {"at": 30, "instances": ["db-1"], "resources": {"VCPU": 8}}
  {"at": 900, "release": ["db-1"]}

The Azure 2017, Huawei and Alibaba GPU traces are read as they are; name the file or its folder.
The fleet is a copy of the ledger, unless the trace comes with hosts or an option gives some."""

_PLAN = """\
--format yaml prints the new hosts as an inventory, under made-up names:
  shardsched plan requests.jsonl --format yaml | shardsched inventory load -"""


def add_planning(commands: "_Family") -> None:
    _add_simulate(commands)
    _add_sizing(commands)
    _add_rebalance(commands)
    startup = commands.family("startup", "learn how long instances take to start")
    summary = "learn each class of host's start-up parameters from measured starts"
    fit = startup.command("fit", "planning.startup_fit:fit", summary, _STARTS, ("table", "json", "yaml"))
    fit.add_argument("files", metavar="FILE", nargs="+", help="measured starts as CSV; - for standard input")
    fit.add_argument(
        "--check", metavar="FILE", nargs="+", action="extend", default=[], help="other starts, to measure the error on"
    )
    fit.add_argument("--inventory", metavar="FILE", help="take sizes and architectures from this, not from the ledger")


def _add_simulate(commands: "_Family") -> None:
    simulate = commands.command("simulate", "planning.simulate:simulate", "replay a trace in virtual time", _TRACE)
    simulate.add_argument("trace", metavar="TRACE", help="a file or a folder; - for standard input")
    fleet = simulate.add_mutually_exclusive_group()
    fleet.add_argument("--inventory", metavar="FILE", help="start from these hosts, empty")
    fleet.add_argument("--hosts", metavar="N", type=int, help="start from N empty hosts of 48 CPUs and 192 GB")
    summary = "run again with this file laid over the configuration; repeatable"
    simulate.add_argument("--compare", metavar="FILE", action="append", default=[], help=summary)
    simulate.add_argument("--report", metavar="FILE", help="write an HTML report with plots")
    simulate.add_argument("--fill", action="store_true", help="let nothing leave")
    for option, metavar, kind, default, summary in (
        ("--seed", "N", int, 0, "for ties, start-up times and drawn lifetimes (default: 0)"),
        ("--patience", "SECONDS", float, 0.0, "how long a refused request waits for room (default: 0)"),
        ("--registry-mbps", "N", float, None, "the link that all pulls share (default: no limit)"),
        ("--step", "SECONDS", float, 0.0, "decide only this often, which is faster (default: at each arrival)"),
    ):
        simulate.add_argument(option, metavar=metavar, type=kind, default=default, help=summary)


def _add_sizing(commands: "_Family") -> None:
    summary = "say how many more of each request fit, and what runs out first"
    _add_subject(commands.command("capacity", "planning.capacity:capacity", summary), required=True)
    summary = "say which hosts to add for the waiting and given requests, and which could be emptied"
    plan = commands.command("plan", "planning.capacity:plan", summary, _PLAN, ("table", "json", "yaml"))
    _add_subject(plan, required=False)
    plan.add_argument("--count", metavar="N", type=int, help="with --flavor: how many servers (default: 1)")
    summary = "an inventory with one host of each kind that may be added (default: the fleet's own kinds)"
    plan.add_argument("--kinds", metavar="FILE", help=summary)
    summary = "stop looking once N hosts that are in use can be emptied (default: %(default)s)"
    plan.add_argument("--empty", metavar="N", type=int, default=10, help=summary)


def _add_subject(parser: argparse.ArgumentParser, *, required: bool) -> None:
    subject = parser.add_mutually_exclusive_group(required=required)
    summary = "requests as JSON Lines, JSON or YAML; - for standard input"
    subject.add_argument("file", metavar="FILE", nargs="?", help=summary)
    subject.add_argument("--flavor", metavar="NAME", help="in Nova mode: a boot of this flavor")
    parser.add_argument("--project", metavar="ID", help="with --flavor: the project")
    parser.add_argument("--zone", metavar="NAME", help="with --flavor: the availability zone")


def _add_rebalance(commands: "_Family") -> None:
    summary = "propose moves that drain hosts, mend broken rules and empty hosts"
    rebalance = commands.command("rebalance", "planning.rebalance:rebalance", summary)
    summary = "move everything off these hosts, as off the disabled ones"
    rebalance.add_argument("--drain", metavar="HOST", nargs="+", action="extend", default=[], help=summary)
    rebalance.add_argument("--no-pack", action="store_true", help="propose no move only to empty a host")
    rebalance.add_argument("--limit", metavar="N", type=int, default=20, help="the most moves (default: %(default)s)")
    rebalance.add_argument("--apply", action="store_true", help="start the moves; `confirm` or `revert` ends each")
    rebalance.add_argument("--lease", metavar="SECONDS", type=int, help="with --apply: revert what is not confirmed")
