"""Loads the configuration files that the command line specifies."""

from argparse import Namespace

from shardsched.cli.logs import set_up_command_logging
from shardsched.cli.views import messages
from shardsched.conf import loading
from shardsched.conf.settings import Settings
from shardsched.model.inventory import DEFAULT_SHARD


def load_configuration(args: Namespace) -> loading.Loaded:
    set_up_command_logging()
    loaded = loading.load(args.config_files, args.config_dirs)
    for warning in loaded.warnings:
        messages.warn(warning)
    return loaded


def configured_shards(settings: Settings) -> set[str]:
    """Return the default shard and every shard that a route or a [shard:NAME] section mentions."""
    routed_shards = (shard for route in settings.router.routes for shard in (*route.shards, *route.fallback))
    return {DEFAULT_SHARD, *routed_shards, *settings.rules.shards}
