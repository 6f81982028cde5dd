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


def add_planning(commands: "_Family") -> None:
    startup = commands.family("startup", "learn how long instances take to start")
    summary = "learn each class of host's start-up parameters from measured starts"
    fit = startup.command("fit", "startup:fit", summary, _STARTS, ("table", "json", "yaml"))
    fit.add_argument("files", metavar="FILE", nargs="+", help="measured starts as CSV; - for standard input")
    fit.add_argument("--check", metavar="FILE", nargs="+", default=[], help="other starts, to measure the error on")
    fit.add_argument("--inventory", metavar="FILE", help="take sizes and architectures from this, not from the ledger")
