"""The configuration that a command line names."""

from argparse import Namespace

from shardsched.cli.logs import log_briefly
from shardsched.cli.views import messages
from shardsched.conf import loading
from shardsched.conf.settings import Settings
from shardsched.model.inventory import DEFAULT_SHARD


def load_configuration(args: Namespace) -> loading.Loaded:
    log_briefly()
    loaded = loading.load(args.config_files, args.config_dirs)
    for warning in loaded.warnings:
        messages.warn(warning)
    return loaded


def configured_shards(settings: Settings) -> set[str]:
    """The shards that a route or a section names."""
    routed = (shard for route in settings.router.routes for shard in (*route.shards, *route.fallback))
    return {DEFAULT_SHARD, *routed, *settings.rules.shards}
