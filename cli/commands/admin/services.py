"""The commands that run long-lived services: `router`, `worker` and `serve`."""

from argparse import Namespace

from shardsched.api.validation.inventory import check_shard_name
from shardsched.cli.configuration import config_loader
from shardsched.cli.services import launchers


def router(args: Namespace) -> int:
    return launchers.run_router(config_loader(args))


def worker(args: Namespace) -> int:
    check_shard_name(args.shard)
    return launchers.run_workers(config_loader(args), args.shard, args.workers)


def serve(args: Namespace) -> int:
    return launchers.serve(config_loader(args), args.workers)
