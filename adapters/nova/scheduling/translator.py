"""Translates Nova's RequestSpec into a shardsched request, with the lookups that this needs.

The lookups go to shardsched's database, Placement and Neutron.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from keystoneauth1 import exceptions
from keystoneauth1.adapter import Adapter

from shardsched.adapters.nova.auth import keystone
from shardsched.adapters.nova.mirror.cloud_lookups import LedgerCloud
from shardsched.adapters.nova.mirror.stored_specs import StoredSpecs
from shardsched.adapters.nova.objects.request_spec import RequestSpec
from shardsched.adapters.nova.placement.client import PlacementClient
from shardsched.adapters.nova.request_spec.cloud import Cloud, NetworkServices
from shardsched.adapters.nova.request_spec.prefilters import reads_project
from shardsched.adapters.nova.request_spec.translation import Translation, translate
from shardsched.api.validation.runtime_classes import RuntimeClasses
from shardsched.conf.settings import NovaSettings
from shardsched.db.ledger import Ledger
from shardsched.model.errors import SchedulerError, Unreachable

_LOOKUP_SECONDS = 15.0


class Translator:
    def __init__(
        self,
        ledger: Ledger,
        settings: NovaSettings,
        placement: PlacementClient,
        stored_specs: StoredSpecs,
        runtime_classes: Callable[[], RuntimeClasses],
    ) -> None:
        self.cloud = LedgerCloud(ledger)
        self.reads_project = reads_project(settings.requests)
        self._placement, self._stored_specs, self._runtime_classes = placement, stored_specs, runtime_classes
        networks = None
        if settings.requests.query_placement_for_routed_network_aggregates:
            neutron = partial(_get_from_neutron, keystone.connect("neutron", "network", settings.neutron))
            networks = NetworkServices(neutron, partial(placement.get_or_none, timeout=_LOOKUP_SECONDS))
        self._translate = partial(translate, settings=settings.requests, networks=networks)

    def check_placement(self) -> None:
        self._placement.check(_LOOKUP_SECONDS)

    def translate(self, spec: RequestSpec, instances: Sequence[str] | None, request_id: str) -> Translation:
        """Translate a spec. Raises Refusal or SchedulerError."""
        translation = self.translate_without_source(spec, instances, request_id)
        request = translation.request
        # A requested cell means that this is a move: Nova's conductor names a cell when it moves an existing server.
        moves_to_any_host = spec.requested_destination.cell and not request.host
        if moves_to_any_host and (host := self._find_source_host(spec, request.instances[0])):
            request = request.with_overrides(source_host=host)
        return dataclasses.replace(translation, request=request)

    def translate_without_source(
        self, spec: RequestSpec, instances: Sequence[str] | None, request_id: str, cloud: Cloud | None = None
    ) -> Translation:
        """Like `translate`, but do not look up a move's source host. `cloud` answers the other lookups."""
        cloud, classes = cloud or self.cloud, self._runtime_classes()
        return self._translate(spec, instances, request_id=request_id, cloud=cloud, runtime_classes=classes)

    def _find_source_host(self, spec: RequestSpec, instance: str) -> str | None:
        """Return the move's source host, if any. That host's shard is tried first.

        Return None for a resize, because the new flavor decides the shard.
        """
        host = self.cloud.hosts_of([instance]).get(instance)
        with suppress(Unreachable):
            if host and (old_flavor := self._stored_specs.flavor_of(instance)) and old_flavor.name != spec.flavor.name:
                return None
        return host


def _get_from_neutron(neutron: Adapter, path: str) -> Mapping[str, Any] | None:
    try:
        response = neutron.get(path, timeout=_LOOKUP_SECONDS, log=False)
        if response.status_code not in (200, 404):
            raise SchedulerError(f"Neutron answered with status {response.status_code}")
        return response.json() if response.ok else None
    except (exceptions.ClientException, ValueError) as error:
        raise Unreachable(f"Neutron did not answer ({type(error).__name__})") from None
