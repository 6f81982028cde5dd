"""The commands that run long-lived services: `router`, `worker` and `serve`."""

import functools
from argparse import Namespace
from collections.abc import Callable

from shardsched.api.validation.requests import check_shard_name
from shardsched.cli.services import launchers
from shardsched.conf import loading


def router(args: Namespace) -> int:
    return launchers.run_router(_make_config_loader(args))


def worker(args: Namespace) -> int:
    check_shard_name(args.shard)
    return launchers.run_workers(_make_config_loader(args), args.shard, args.workers)


def serve(args: Namespace) -> int:
    return launchers.serve(_make_config_loader(args), args.workers)


def _make_config_loader(args: Namespace) -> Callable[[], loading.Loaded]:
    return functools.partial(loading.load, args.config_files, args.config_dirs)
