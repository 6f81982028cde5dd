"""The `inventory discover` command, which reads this machine's topology from sysfs and prints it as an inventory."""

import socket
from argparse import Namespace
from pathlib import Path

import msgspec

from shardsched.adapters import sysfs
from shardsched.api.validation.inventory import parse_inventory
from shardsched.cli.files.inventory.writer import to_builtins, to_yaml
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import encode_json_line, print_bytes
from shardsched.model.hosts.inventory import Host, Inventory
from shardsched.model.numa.cpu_lists import numbers_in, parse_mask
from shardsched.model.numa.topology import MEMORY, VCPU
from shardsched.model.resources import Resource


def discover(args: Namespace) -> int:
    numa = sysfs.discover(Path(args.sysfs))
    name = socket.gethostname() if args.name is None else args.name
    cpus = sum(len(core) for cell in numa for core in cell.cores)
    resources = {VCPU: Resource(cpus), MEMORY: Resource(sum(cell.memory_mb for cell in numa))}
    reserved_cpus = numbers_in(parse_mask(args.reserved_cpus, ("--reserved-cpus",)))
    host = Host(name, resources, numa=numa, reserved_cpus=reserved_cpus)
    inventory = parse_inventory(msgspec.to_builtins(Inventory((host,))))  # Validate it as if it came from a file.
    print_bytes([encode_json_line(to_builtins(inventory)) if args.format == "json" else to_yaml(inventory).encode()])
    return Exit.DONE
