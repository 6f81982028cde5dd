"""Defines the arguments and help of `drain` and `rebalance`."""

import argparse
from typing import Final

from shardsched.cli.parser.base import CommandGroup
from shardsched.cli.parser.values import parse_positive_int

# The commands apply these defaults. The parser leaves an omitted option as None, so that a command can tell that an
# option was given, and reject it where it has no effect.
APPLY_DEFAULTS: Final = {"max_concurrent": 2, "max_per_host": 1, "timeout": 600, "max_failures": 3}
DEFAULT_COOL_DOWN: Final = 3600

_DRAIN_EPILOG = """\
list the moves and the instances that cannot move, and then carry out the moves:
  shardsched drain compute-7
  shardsched drain compute-7 --apply

In Nova mode, --apply migrates the servers with the credentials of clouds.yaml or OS_*, and waits.
After Ctrl-C, no more moves start. If the command is killed, run it again.
--format shell prints the `openstack` commands instead."""


def add_move_commands(commands: CommandGroup) -> None:
    _add_drain_command(commands)
    _add_rebalance_command(commands)


def _add_drain_command(commands: CommandGroup) -> None:
    text = "propose the moves that empty some hosts"
    drain = commands.add("drain", "planning.drain:drain", text, _DRAIN_EPILOG, ("table", "json", "shell"))
    drain.add_argument("hosts", metavar="HOST", nargs="*", help="the hosts to drain")
    for noun in ("aggregate", "zone"):
        text = f"drain the hosts of this {noun}; repeatable"
        drain.add_argument(f"--{noun}", metavar="NAME", action="append", default=[], help=text)
    text = "in Nova mode: the reason to record when disabling the hosts; a host that already has a reason keeps it"
    drain.add_argument("--reason", metavar="TEXT", help=text)
    _add_apply_options(drain, "disable the hosts and start the moves")


def _add_rebalance_command(commands: CommandGroup) -> None:
    text = "propose moves that drain hosts, fix constraint violations, and either pack instances or balance host usage"
    rebalance = commands.add("rebalance", "planning.rebalance:rebalance", text)
    text = "move all instances off these hosts; disabled hosts are always drained"
    rebalance.add_argument("--drain", metavar="HOST", nargs="+", action="extend", default=[], help=text)
    goal = rebalance.add_mutually_exclusive_group()
    goal.add_argument("--no-pack", action="store_true", help="do not propose moves just to empty a host")
    goal.add_argument("--level", action="store_true", help="balance host usage within each shard, instead of packing")
    text = "with --level: move only between hosts whose usage differs by at least PERCENT of capacity (default: 10)"
    rebalance.add_argument("--min-gap", metavar="PERCENT", type=float, help=text)
    text = "with --level: compare hosts by their allocations, and ignore their measured load"
    rebalance.add_argument("--by-allocations", action="store_true", help=text)
    text = (
        "with --level: the minimum time between two moves of an instance, and how long --apply pauses after repeated "
        f"failures; 0 ignores all earlier moves (default: {DEFAULT_COOL_DOWN})"
    )
    rebalance.add_argument("--cool-down", metavar="SECONDS", type=int, help=text)
    text = "the maximum number of moves (default: %(default)s)"
    rebalance.add_argument("--limit", metavar="N", type=int, default=20, help=text)
    _add_apply_options(rebalance, "start the moves")


def _add_apply_options(parser: argparse.ArgumentParser, action: str) -> None:
    text = f"{action}; in Nova mode, also wait for the moves; in other modes, you then `confirm` or `revert` each move"
    parser.add_argument("--apply", action="store_true", help=text)
    text = "with --apply, outside Nova mode: revert the moves that are not confirmed within this time"
    parser.add_argument("--lease", metavar="SECONDS", type=int, help=text)
    nova = parser.add_argument_group("with --apply, in Nova mode")
    nova.add_argument("--os-cloud", metavar="NAME", help="the cloud in clouds.yaml (default: OS_CLOUD, or OS_*)")
    for name, metavar, text in (
        ("max_concurrent", "N", "start no move while the cloud has N migrations in progress, whoever started them"),
        ("max_per_host", "N", "start no move to or from a host that has N migrations in progress"),
        ("timeout", "SECONDS", "abort a live migration that takes longer than this"),
        ("max_failures", "N", "start no more moves if N consecutive moves fail to complete"),
    ):
        option, help_text = f"--{name.replace('_', '-')}", f"{text} (default: {APPLY_DEFAULTS[name]})"
        nova.add_argument(option, metavar=metavar, type=parse_positive_int, help=help_text)
