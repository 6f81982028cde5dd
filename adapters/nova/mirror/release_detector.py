"""Detects which release of nova-scheduler the cloud would run, so that shardsched can behave like it.

nova-scheduler is upgraded together with nova-api and the super-conductors, before any cell or compute. The release of
those services is therefore the one to follow.
"""

import contextlib
import datetime
import json
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Final

import sqlalchemy as sa

from shardsched.adapters.nova.databases.connections import SourceDatabase, open_cell0
from shardsched.adapters.nova.databases.schemas import API, CELL, PLACEMENT
from shardsched.adapters.nova.mirror.readers.cell_monitor import CELL_TIMEOUT_SECONDS
from shardsched.adapters.nova.releases import RELEASES, CloudRelease, NovaRelease
from shardsched.concurrency.threads import run_in_thread
from shardsched.conf.settings import NovaSettings
from shardsched.model.errors import SchedulerError

_services, _specs, _traits = CELL.table("services").c, API.table("request_specs").c, PLACEMENT.table("traits").c
# The row of a retired controller keeps its old version, so the highest version is used.
_CONTROLLER_VERSION: Final = sa.select(sa.func.max(_services.version)).where(
    _services.deleted == 0, _services.binary.in_(("nova-conductor", "nova-osapi_compute"))
)
_LAST_SPEC: Final = sa.select(_specs.spec, _specs.created_at).order_by(_specs.id.desc()).limit(1)


class ReleaseDetector:
    """After `refresh`, `possible` lists the numbers of the releases that the cloud may be running."""

    def __init__(self, settings: NovaSettings, api: SourceDatabase, placement: SourceDatabase) -> None:
        self._cell0, self._api, self._placement = open_cell0(settings), api, placement
        self._down_time = datetime.timedelta(seconds=settings.service_down_time)
        self._configured = settings.release
        self._pending: Future[int | None] | None = None
        self._controller_version: int | None = None
        self.possible: tuple[int, ...] = ()
        self.warnings: list[str] = []

    def refresh(self, oldest_compute_version: int) -> None:
        """Detect the release again.

        Raises SchedulerError if the API or Placement database cannot be read. An error from cell0 is ignored.
        """
        self._read_controller_version()
        version = max(self._controller_version or 0, oldest_compute_version)
        # A service version between those of two releases comes from a development build of the later release.
        releases = [release for release in RELEASES if release.service_version >= version] or [RELEASES[-1]]
        if self._controller_version:
            releases = [release for release in releases if release.service_version == releases[0].service_version]
        if len(releases) > 1:
            releases = self._narrow_same_service_version(releases)
        detected = tuple(release.number for release in releases)
        self.possible = (self._configured,) if self._configured else detected
        self.warnings = []
        if self._configured and self._configured not in detected:
            running = CloudRelease.among(detected)
            self.warnings.append(f"nova_release is {self._configured}, but the cloud runs {running}")
        if self._controller_version and not RELEASES[0].service_version <= version <= RELEASES[-1].service_version:
            self.warnings.append(
                f"Nova's service version {version} belongs to no release that this version of shardsched knows, "
                f"so it follows {CloudRelease.among(self.possible)}"
            )

    def close(self) -> None:
        self._cell0.close()

    def _read_controller_version(self) -> None:
        """Read the version in the background. Only the first call waits, so that a slow cell0 delays no scheduling."""
        if self._pending is None:
            self._pending = self._start_read()
            wait([self._pending], CELL_TIMEOUT_SECONDS)
        if self._pending.done():
            finished, self._pending = self._pending, self._start_read()
            with contextlib.suppress(SchedulerError):
                self._controller_version = finished.result()

    def _start_read(self) -> Future[int | None]:
        return run_in_thread(lambda: self._cell0.read(lambda connection: connection.scalar(_CONTROLLER_VERSION)))

    def _narrow_same_service_version(self, releases: Sequence[NovaRelease]) -> list[NovaRelease]:
        """If the first two releases share a service version, use other evidence to drop those that are not running."""
        older, newer, *_ = releases
        if older.service_version != newer.service_version:
            return list(releases)
        spec_version, is_spec_recent = self._read_newest_spec()
        if spec_version >= newer.image_properties_version:
            return list(releases[1:])
        # If nova-api stored a spec of the older version within service_down_time, the older release is still running.
        if spec_version and is_spec_recent:
            return [older]
        # The newer release needs Placement to have the standard trait `new_trait`, and Placement is upgraded before
        # Nova. So if Placement lacks that trait, Nova runs the older release.
        query = sa.select(_traits.id).where(_traits.name == newer.new_trait)
        return list(releases) if self._placement.read(lambda connection: connection.scalar(query)) else [older]

    def _read_newest_spec(self) -> tuple[tuple[int, ...], bool]:
        """Return the version of the image properties in the newest RequestSpec, and whether that spec is recent."""
        row = self._api.read(lambda connection: connection.execute(_LAST_SPEC).first())
        if row is None:
            return (), False
        now = datetime.datetime.now(datetime.UTC).replace(tzinfo=None)
        is_spec_recent = row.created_at is not None and now - row.created_at <= self._down_time
        return _image_properties_version(row.spec), is_spec_recent


def _image_properties_version(stored_spec: str) -> tuple[int, ...]:
    """Return the version of the spec's ImageMetaProps object, or () if it has none that can be read."""
    try:
        properties = json.loads(stored_spec)["nova_object.data"]["image"]["nova_object.data"]["properties"]
        return tuple(map(int, properties["nova_object.version"].split(".")))
    except (AttributeError, LookupError, TypeError, ValueError):
        return ()
