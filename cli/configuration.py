"""Loads the configuration files that the command line specifies, and sets up logging for short-lived commands."""

import functools
import logging
from argparse import Namespace
from collections.abc import Callable, Sequence

from shardsched.cli.views import messages
from shardsched.conf import loading
from shardsched.conf.parsing import sources
from shardsched.conf.settings import Settings
from shardsched.model.hosts.inventory import DEFAULT_SHARD


class _StderrHandler(logging.Handler):
    """Prints log records as warnings. Library records below ERROR matter only to services, and are dropped."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith("shardsched"):
            messages.warn(self.format(record))
        elif record.levelno >= logging.ERROR:
            messages.warn(record.getMessage())


def config_sources(args: Namespace) -> list[sources.ConfigSource]:
    """Return the files and folders that the command reads, lowest precedence first."""
    given_sources = [sources.ConfigSource(path, is_folder) for path, is_folder in args.config_paths]
    if args.as_nova_scheduler:
        return sources.with_nova_scheduler_defaults(given_sources)
    files = [source.path for source in given_sources if not source.is_folder]
    folders = [source.path for source in given_sources if source.is_folder]
    return sources.with_defaults(files, folders)


def load_configuration_quietly(args: Namespace, override_files: Sequence[str] = ()) -> loading.LoadedConfig:
    """Load the configuration, and print nothing. Files in `override_files` override the others."""
    paths = [*config_sources(args), *map(sources.ConfigSource, override_files)]
    return loading.load_in_order(paths, {}, needs_nova=args.as_nova_scheduler)


def config_loader(args: Namespace) -> Callable[[], loading.LoadedConfig]:
    """Return a function that loads a service's configuration. Logging is not set up, because services use oslo.log."""
    return functools.partial(load_configuration_quietly, args)


def log_to_stderr() -> None:
    logging.basicConfig(format="%(message)s", handlers=[_StderrHandler()])


def load_configuration(args: Namespace, *, print_warnings: bool = False) -> loading.LoadedConfig:
    """Load a command's configuration. `print_warnings` is only for commands that set up or inspect a deployment."""
    log_to_stderr()
    loaded = load_configuration_quietly(args)
    for warning in loaded.warnings if print_warnings else ():
        messages.warn(warning)
    return loaded


def configured_shards(settings: Settings) -> set[str]:
    """Return the default shard and every shard that a route or a [shard:NAME] section mentions."""
    routed_shards = (shard for route in settings.router.routes for shard in (*route.shards, *route.fallback))
    return {DEFAULT_SHARD, *routed_shards, *settings.rules.shards}
