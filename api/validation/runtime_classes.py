"""Adds a runtime class's overhead to a request's resources, as Kubernetes does for a pod with a RuntimeClass."""

from collections.abc import Mapping

from msgspec.structs import replace

from shardsched.model.errors import InvalidInput, quoted, suggestion
from shardsched.model.hosts.inventory import Inventory
from shardsched.model.requests.request import Request

# Maps a runtime class's name to its overhead, which is an amount for each resource class.
RuntimeClasses = Mapping[str, Mapping[str, int]]


def overhead_of(name: str, classes: RuntimeClasses) -> Mapping[str, int]:
    """Return a runtime class's overhead, or raise InvalidInput. The name is case-insensitive."""
    if (overhead := classes.get(name.lower())) is None:
        hint = suggestion(name, classes) or "; a [runtime_class:NAME] section defines one"
        raise InvalidInput(f"no runtime class is named {quoted(name)}{hint}", ("runtime_class",))
    return overhead


def with_overhead(request: Request, classes: RuntimeClasses) -> Request:
    """Add the overhead to `resources`, and keep the original amounts in `own_resources`.

    The claim stores the total, so a release frees the right amount even if the class has since been reconfigured.
    """
    if request.runtime_class is None or request.own_resources is not None:
        return request
    overhead = overhead_of(request.runtime_class, classes)
    totals = {name: request.resources.get(name, 0) + amount for name, amount in overhead.items()}
    return replace(request, resources=request.resources | totals, own_resources=request.resources)


def check_runtime_classes(inventory: Inventory, classes: RuntimeClasses) -> None:
    for index, daemon_set in enumerate(inventory.daemon_sets):
        try:
            if daemon_set.runtime_class is not None:
                overhead_of(daemon_set.runtime_class, classes)
        except InvalidInput as error:
            raise error.under_path("daemon_sets", index) from None
