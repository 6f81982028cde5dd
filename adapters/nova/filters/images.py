"""Keeping hosts for certain images."""

from shardsched.engine import Filter, HostTable, Mask
from shardsched.engine.table.aggregate_metadata import listed
from shardsched.model.fleet import Metadata
from shardsched.model.plugins import Option
from shardsched.model.request import Request

_NAMESPACE = Option(
    "aggregate_image_properties_isolation_namespace",
    str,
    None,
    "If set, AggregateImagePropertiesIsolation reads only the keys that start with this and the separator.",
)
_SEPARATOR = Option("aggregate_image_properties_isolation_separator", str, ".", "What follows that namespace in a key.")
_HOSTS = Option("isolated_hosts", list, (), "The hosts that IsolatedHostsFilter sets apart.")
_IMAGES = Option("isolated_images", list, (), "The ids of the images that may run only on the isolated hosts.")
_RESTRICT = Option(
    "restrict_isolated_hosts_to_isolated_images", bool, True, "Whether the isolated hosts take no other image."
)

# Nova takes a flag that is off, or a number that is zero, as not stated.
_UNSTATED = ("", "False", "0")


class AggregateImagePropertiesIsolation(Filter):
    """Where the host's aggregates have a key that the image has as a property, they list the image's value."""

    options = (_NAMESPACE, _SEPARATOR)
    reads_use = False
    binds_rebuild = True

    def applies(self, request: Request) -> bool:
        return bool(self._stated(request))

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        stated = self._stated(request)

        def admits(metadata: Metadata) -> bool:
            return all(key not in metadata or value in listed(metadata, key) for key, value in stated)

        return hosts.where_metadata((AggregateImagePropertiesIsolation, stated), admits)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return "each is kept for images with other properties"

    def _stated(self, request: Request) -> tuple[tuple[str, str], ...]:
        namespace = self.settings[_NAMESPACE.name]
        prefix = namespace + self.settings[_SEPARATOR.name] if namespace else ""
        properties = request.image.properties.items()
        return tuple((key, value) for key, value in properties if key.startswith(prefix) and value not in _UNSTATED)


class IsolatedHostsFilter(Filter):
    """Isolated images go only to isolated hosts. A native request's image has no id, and its name stands in."""

    options = (_HOSTS, _IMAGES, _RESTRICT)
    reads_use = False
    binds_rebuild = True

    def applies(self, request: Request) -> bool:
        return self._is_isolated(request) or bool(self.settings[_RESTRICT.name])

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        isolated = hosts.named(self.settings[_HOSTS.name])
        return isolated if self._is_isolated(request) else ~isolated

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return (
            "the image is isolated, and none is" if self._is_isolated(request) else "each is kept for isolated images"
        )

    def _is_isolated(self, request: Request) -> bool:
        return (request.terms.image_id if request.terms else request.image.name) in self.settings[_IMAGES.name]
