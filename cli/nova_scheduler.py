"""Entry point of `shardsched-nova-scheduler`, which is `shardsched serve` with nova-scheduler's command line."""

import argparse
import functools
from collections.abc import Sequence
from importlib.metadata import version
from typing import Final

from oslo_config import cfg
from oslo_log import log
from setproctitle import setproctitle

from shardsched.cli import main as command
from shardsched.cli.parser.values import parse_positive_int
from shardsched.cli.services import launchers
from shardsched.conf import loading
from shardsched.conf.opts.libraries import get_log_opts
from shardsched.conf.parsing.sources import ConfigSource, with_nova_scheduler_defaults

# The process and its log file are named after nova-scheduler, because health checks and log collectors expect that.
_PROGRAM: Final = launchers.ProgramNames("nova-scheduler", "nova-scheduler: {} (shardsched)")
_DESCRIPTION: Final = (
    "Serves Nova's scheduler API. It runs a router, each shard's workers, and the service that copies Nova's data. "
    "It also takes oslo.log's flags, such as --debug and --log-file. "
    "To check the same files first, run `shardsched --as-nova-scheduler config check`."
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="shardsched-nova-scheduler", description=_DESCRIPTION, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"shardsched {version('shardsched')}")
    # Both flags add to one list, because oslo.config reads files and folders in the order in which they are given.
    for flag, source, default in (
        ("--config-file", ConfigSource, "nova.conf, nova-scheduler.conf and shardsched.conf"),
        ("--config-dir", functools.partial(ConfigSource, is_folder=True), "the .d folders of those files"),
    ):
        text = f"read the configuration from PATH; may be repeated (default: {default})"
        parser.add_argument(flag, dest="sources", action="append", type=source, metavar="PATH", help=text)
    text = "workers per shard (default: 1)"
    parser.add_argument("--workers", metavar="N", type=parse_positive_int, default=1, help=text)
    args, log_arguments = parser.parse_known_args(argv)
    load_config = functools.partial(_load_config, args.sources or [], _parse_log_flags(log_arguments))
    setproctitle(_PROGRAM.title_format.format("master"))
    return command.run(lambda: launchers.serve(load_config, args.workers, _PROGRAM))


def _parse_log_flags(arguments: Sequence[str]) -> dict[str, str]:
    """Return the oslo.log options that the arguments set, each with its value as text."""
    conf = cfg.ConfigOpts()
    log.register_options(conf)
    conf(arguments, prog="shardsched-nova-scheduler", default_config_files=[], default_config_dirs=[], use_env=False)
    origins = {name: conf.get_location(name) for name in get_log_opts() if name in conf}
    names = (name for name, origin in origins.items() if origin and origin.location is cfg.Locations.command_line)
    return {name: str(conf[name]) for name in names}


def _load_config(sources: Sequence[ConfigSource], flags: dict[str, str]) -> loading.LoadedConfig:
    return loading.load_in_order(with_nova_scheduler_defaults(sources), flags, needs_nova=True)
