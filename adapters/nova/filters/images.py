"""Filters that reserve hosts for certain images."""

from shardsched.engine import Filter, HostTable, Mask
from shardsched.engine.plugins.base import IMAGE_FILTER_WAIVERS
from shardsched.engine.table.aggregate_metadata import describe_metadata, metadata_values
from shardsched.model.errors import quoted
from shardsched.model.hosts.fleet import Metadata
from shardsched.model.plugins import Option
from shardsched.model.requests.request import Request
from shardsched.model.text.phrases import abbreviate

_PREFIX_HELP = "If set, AggregateImagePropertiesIsolation reads only the keys in this namespace."
_NAMESPACE = Option("aggregate_image_properties_isolation_namespace", str, None, _PREFIX_HELP)
_SEPARATOR_HELP = "The separator between AggregateImagePropertiesIsolation's namespace and the rest of a key."
_SEPARATOR = Option("aggregate_image_properties_isolation_separator", str, ".", _SEPARATOR_HELP)
_HOSTS = Option("isolated_hosts", list, (), "The hosts that IsolatedHostsFilter sets apart.")
_IMAGES = Option("isolated_images", list, (), "The ids of the images that may run only on the isolated hosts.")
_RESTRICT_HELP = "Whether the isolated hosts accept only the isolated images."
_RESTRICT = Option("restrict_isolated_hosts_to_isolated_images", bool, True, _RESTRICT_HELP)

# Nova treats a false flag or a zero as if the property were not set.
_UNSET_VALUES = ("", "False", "0")


class AggregateImagePropertiesIsolation(Filter):
    """Rejects a host if its aggregate metadata lists values for an image property, and the image has another value."""

    options = (_NAMESPACE, _SEPARATOR)
    reads_use = False
    waived_by = IMAGE_FILTER_WAIVERS  # A request with any of these waivers skips the filter.

    def applies(self, request: Request) -> bool:
        return bool(self._image_properties(request))

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        properties = self._image_properties(request)

        def accepts(metadata: Metadata) -> bool:
            return all(key not in metadata or value in metadata_values(metadata, key) for key, value in properties)

        return hosts.where_metadata((AggregateImagePropertiesIsolation, properties), accepts)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        metadata = [hosts.nodes[row].metadata for row in left.nonzero()[0].tolist()]
        properties = sorted(
            {f"{key}={value}" for host_metadata in metadata for key, value in self._conflicts(host_metadata, request)}
        )
        return f"each has aggregate metadata that does not allow the image's {abbreviate(properties)}"

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        metadata = hosts.nodes[row].metadata
        return "; ".join(
            f"its aggregates have {describe_metadata(metadata, key)}, and the image has {quoted(value)}"
            for key, value in self._conflicts(metadata, request)
        )

    def _conflicts(self, metadata: Metadata, request: Request) -> list[tuple[str, str]]:
        listed = ((key, value) for key, value in self._image_properties(request) if key in metadata)
        return [(key, value) for key, value in listed if value not in metadata_values(metadata, key)]

    def _image_properties(self, request: Request) -> tuple[tuple[str, str], ...]:
        namespace = self.settings[_NAMESPACE.name]
        prefix = namespace + self.settings[_SEPARATOR.name] if namespace else ""
        items = request.image.properties.items()
        return tuple((key, value) for key, value in items if key.startswith(prefix) and value not in _UNSET_VALUES)


class IsolatedHostsFilter(Filter):
    """Keeps the isolated images on the isolated hosts, and by default keeps all other images off those hosts."""

    options = (_HOSTS, _IMAGES, _RESTRICT)
    reads_use = False
    waived_by = IMAGE_FILTER_WAIVERS

    def applies(self, request: Request) -> bool:
        return self._has_isolated_image(request) or bool(self.settings[_RESTRICT.name])

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        isolated = hosts.named(self.settings[_HOSTS.name])
        return isolated if self._has_isolated_image(request) else ~isolated

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        image = f"the image {quoted(_image_of(request))}"
        if self._has_isolated_image(request):
            return f"{image} is in {_IMAGES.name}, so it runs only on the {_HOSTS.name}"
        return f"{image} is not in {_IMAGES.name}, so it may not run on the {_HOSTS.name}"

    def _has_isolated_image(self, request: Request) -> bool:
        return _image_of(request) in self.settings[_IMAGES.name]


def _image_of(request: Request) -> str | None:
    # Only a request from Nova has an image id, so other requests are matched by the image's name.
    return request.overrides.image.id if request.overrides.image else request.image.name
