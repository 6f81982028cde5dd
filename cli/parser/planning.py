"""Defines the arguments and help of `simulate`, `capacity`, `failover`, `plan` and `startup fit`."""

from shardsched.cli.parser.base import REQUEST_FILE_HELP, CommandGroup

_FIT_EPILOG = """\
the file has one row per measured start (`class` and `bandwidth_mbps` are optional):
  host,class,image,image_present,bandwidth_mbps,duration
  edge-1,edge,web,false,100,74.2
  edge-1,edge,web,true,100,2.1

Image sizes come from the inventory's `images`, or from a `bytes` column.
The pod_startup files of faas-sim are also accepted. To use the result:
  shardsched startup fit starts.csv --format yaml | shardsched inventory load -"""

_SIMULATE_EPILOG = """\
a trace lists requests and releases, with times in seconds:
  {"at": 0, "duration": 600, "instances": ["web-1"], "resources": {"VCPU": 2}}
  {"at": 30, "instances": ["db-1"], "resources": {"VCPU": 8}}
  {"at": 900, "release": ["db-1"]}
A line without "at" has the time of the line before it.

The Azure 2017, Huawei and Alibaba GPU traces are also accepted; give the file or its directory.
The simulation runs on a copy of the current fleet, unless the trace or an option provides the hosts."""

_CAPACITY_EPILOG = """\
With no FILE and no --flavor, every flavor is counted. Outside Nova mode, the flavors are
those of the placed instances. Each count assumes that only that flavor is booted:
  shardsched capacity --flavor m1.small --flavor m1.large --by zone"""

_FAILOVER_EPILOG = """\
On a copy of the fleet, each failure domain is removed in turn, and its instances are placed on the
other hosts, largest first. The exit status is 1 if any instance would be stranded (fit nowhere):
  shardsched failover
  shardsched failover --over rack r1 r2"""

_PLAN_EPILOG = """\
--format yaml prints the new hosts as an inventory, with generated names:
  shardsched plan requests.jsonl --format yaml | shardsched inventory load -"""


def add_planning_commands(commands: CommandGroup) -> None:
    _add_simulate_command(commands)
    _add_capacity_command(commands)
    _add_failover_command(commands)
    _add_plan_command(commands)
    startup = commands.add_group("startup", "estimate how long instances take to start")
    text = "estimate the start-up parameters of each host class from measured starts"
    fit = startup.add("fit", "planning.startup_fit:fit", text, _FIT_EPILOG, ("table", "json", "yaml"))
    fit.add_argument("files", metavar="FILE", nargs="+", help="measured starts as CSV; - for standard input")
    text = "measure the prediction error on the starts in these files"
    fit.add_argument("--check", dest="check_files", metavar="FILE", nargs="+", action="extend", default=[], help=text)
    text = "read image sizes and host architectures from this file instead of the database"
    fit.add_argument("--inventory", metavar="FILE", help=text)


def _add_simulate_command(commands: CommandGroup) -> None:
    text = "replay a trace in simulated time"
    simulate = commands.add("simulate", "planning.simulate:simulate", text, _SIMULATE_EPILOG)
    simulate.add_argument("trace", metavar="TRACE", help="a file or a directory; - for standard input")
    fleet = simulate.add_mutually_exclusive_group()
    fleet.add_argument("--inventory", metavar="FILE", help="start with the hosts in this file, all empty")
    fleet.add_argument("--hosts", metavar="N", type=int, help="start with N empty hosts of 48 CPUs and 192 GB")
    text = "also simulate with the configuration overridden by this file; repeatable"
    simulate.add_argument("--compare", metavar="FILE", action="append", default=[], help=text)
    simulate.add_argument("--report", metavar="FILE", help="write an HTML report with charts")
    simulate.add_argument("--fill", action="store_true", help="never release instances, so that the fleet fills up")
    for option, metavar, value_type, default, text in (
        ("--seed", "N", int, 0, "random seed for tie-breaks, start-up times and lifetimes (default: 0)"),
        ("--patience", "SECONDS", float, 0.0, "how long a refused request waits for free capacity (default: 0)"),
        ("--registry-mbps", "N", float, None, "registry bandwidth, shared by all image pulls (default: no limit)"),
        (
            "--step",
            "SECONDS",
            float,
            0.0,
            "schedule in batches at this interval, to run faster (default: schedule at each arrival)",
        ),
    ):
        simulate.add_argument(option, metavar=metavar, type=value_type, default=default, help=text)


def _add_capacity_command(commands: CommandGroup) -> None:
    text = "show how many more instances of each flavor or request fit, and what runs out first"
    capacity = commands.add("capacity", "planning.capacity:capacity", text, _CAPACITY_EPILOG)
    source = capacity.add_mutually_exclusive_group()
    source.add_argument("file", metavar="FILE", nargs="?", help=REQUEST_FILE_HELP)
    text = "count this flavor; repeatable"
    source.add_argument("--flavor", dest="flavors", metavar="NAME", action="append", default=[], help=text)
    capacity.add_argument("--project", metavar="ID", help="the project that boots the flavors")
    text = "count in this availability zone; repeatable"
    capacity.add_argument("--zone", dest="zones", metavar="NAME", action="append", default=[], help=text)
    capacity.add_argument("--by", choices=("zone",), help="count in each availability zone separately")


def _add_failover_command(commands: CommandGroup) -> None:
    text = "show whether the instances of each host, rack, zone or shard would fit on the other hosts"
    failover = commands.add("failover", "planning.failover:failover", text, _FAILOVER_EPILOG)
    failover.add_argument("domains", metavar="DOMAIN", nargs="*", help="check only these (default: every one)")
    text = "what fails together: host, zone, shard, or a host label such as rack (default: %(default)s)"
    failover.add_argument("--over", metavar="LABEL", default="host", help=text)


def _add_plan_command(commands: CommandGroup) -> None:
    text = "show which hosts to add for the queued and given requests, and which hosts could be emptied"
    plan = commands.add("plan", "planning.plan:plan", text, _PLAN_EPILOG, ("table", "json", "yaml"))
    source = plan.add_mutually_exclusive_group()
    source.add_argument("file", metavar="FILE", nargs="?", help=REQUEST_FILE_HELP)
    source.add_argument("--flavor", metavar="NAME", help="in Nova mode: plan for new servers of this flavor")
    plan.add_argument("--project", metavar="ID", help="with --flavor: the servers' project")
    plan.add_argument("--zone", metavar="NAME", help="with --flavor: the availability zone")
    plan.add_argument("--count", metavar="N", type=int, help="with --flavor: the number of servers (default: 1)")
    text = "an inventory with one host of each type that may be added (default: the types already in the fleet)"
    plan.add_argument("--kinds", dest="host_types_file", metavar="FILE", help=text)
    text = "stop after finding N hosts that are in use and could be emptied (default: %(default)s)"
    plan.add_argument("--empty", dest="max_emptied", metavar="N", type=int, default=10, help=text)
