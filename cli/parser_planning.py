"""The grammar and help of the commands that say what would happen."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardsched.cli.parser import _Family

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


def add_planning(commands: "_Family") -> None:
    _add_simulate(commands)
    startup = commands.family("startup", "learn how long instances take to start")
    summary = "learn each class of host's start-up parameters from measured starts"
    fit = startup.command("fit", "startup:fit", summary, _STARTS, ("table", "json", "yaml"))
    fit.add_argument("files", metavar="FILE", nargs="+", help="measured starts as CSV; - for standard input")
    fit.add_argument("--check", metavar="FILE", nargs="+", default=[], help="other starts, to measure the error on")
    fit.add_argument("--inventory", metavar="FILE", help="take sizes and architectures from this, not from the ledger")


def _add_simulate(commands: "_Family") -> None:
    simulate = commands.command("simulate", "simulate:simulate", "replay a trace in virtual time", _TRACE)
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
