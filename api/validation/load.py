"""Validates the samples of measured CPU and memory use in an inventory's `load` field."""

from shardsched.model import limits
from shardsched.model.errors import InvalidInput, Path
from shardsched.model.hosts.load import HostSample, InstanceSample
from shardsched.model.text.names import check_name


def check_sample(sample: HostSample, path: Path) -> None:
    check_name(sample.host, (*path, "host"))
    _check_amounts(sample, path)
    for name, instance in sample.instances.items():
        check_name(name, (*path, "instances", name))
        _check_amounts(instance, (*path, "instances", name))


def _check_amounts(sample: HostSample | InstanceSample, path: Path) -> None:
    for name, amount in (("cpus", sample.cpus), ("memory_mb", sample.memory_mb)):
        if amount is not None and not 0 <= amount <= limits.AMOUNT:
            raise InvalidInput(f"expected a number from 0 to {limits.AMOUNT:,}, got {amount:g}", (*path, name))
