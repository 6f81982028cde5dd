"""Lists the Nova releases whose scheduling shardsched reproduces, and how their schedulers differ."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Final, NamedTuple


class BehaviorChange(Enum):
    """A change in how nova-scheduler chooses hosts."""

    # AggregateMultiTenancyIsolation reads every key that starts with `filter_tenant_id`. Before, it read only the
    # key with exactly that name.
    TENANT_KEY_PREFIX = auto()
    # A guest with pinned CPUs needs free pages on a NUMA cell. Before, it needed free memory of any page size.
    PINNED_GUESTS_NEED_FREE_PAGES = auto()
    # Each of the next five changes concerns one feature. If a request uses that feature, the host must now have a
    # trait, which older nova-compute services do not report.
    TPM_MODEL_TRAIT = auto()
    STATELESS_FIRMWARE_TRAIT = auto()
    VIRTIO_SOUND_TRAIT = auto()
    MEMORY_ENCRYPTION_TRAIT = auto()
    TPM_SECRET_TRAIT = auto()
    # Every request requires OWNER_NOVA, once no compute is older than FIRST_COMPUTE_VERSION_WITH_OWNER.
    OWNER_TRAIT = auto()


class NovaRelease(NamedTuple):
    number: int
    series: str  # OpenStack's name for the release.
    service_version: int  # What its services write to `services.version`.
    changes: tuple[BehaviorChange, ...] = ()
    # If a release has the same service version as the release before it, the next two fields tell the two apart.
    image_properties_version: tuple[int, ...] = ()  # The version of ImageMetaProps in the RequestSpecs that it stores.
    new_trait: str | None = None  # A standard trait that Placement must have from this release on.


RELEASES: Final = (
    NovaRelease(29, "2024.1", 67),
    NovaRelease(
        30,
        "2024.2",
        67,
        (
            BehaviorChange.TENANT_KEY_PREFIX,
            BehaviorChange.PINNED_GUESTS_NEED_FREE_PAGES,
            BehaviorChange.TPM_MODEL_TRAIT,
            BehaviorChange.STATELESS_FIRMWARE_TRAIT,
        ),
        image_properties_version=(1, 38),
        new_trait="COMPUTE_SECURITY_TPM_TIS",
    ),
    NovaRelease(31, "2025.1", 68),
    NovaRelease(32, "2025.2", 70, (BehaviorChange.VIRTIO_SOUND_TRAIT, BehaviorChange.MEMORY_ENCRYPTION_TRAIT)),
    NovaRelease(33, "2026.1", 72, (BehaviorChange.TPM_SECRET_TRAIT,)),
    NovaRelease(34, "2026.2", 74, (BehaviorChange.OWNER_TRAIT,)),
)
FIRST_COMPUTE_VERSION_WITH_OWNER: Final = 73

_FIRST_RELEASE_WITH: Final = {change: release.number for release in RELEASES for change in release.changes}
_SERIES: Final = {release.number: release.series for release in RELEASES}


class CloudRelease(NamedTuple):
    """The release of nova-scheduler that the cloud would run, as a range of release numbers.

    `oldest` and `newest` differ if shardsched cannot tell which of several releases the cloud has.
    """

    oldest: int = RELEASES[-1].number
    newest: int = RELEASES[-1].number

    @classmethod
    def among(cls, numbers: Sequence[int]) -> "CloudRelease":
        """Return the range of these release numbers. If none are given, assume the newest release in RELEASES."""
        return cls(min(numbers), max(numbers)) if numbers else cls()

    def has(self, change: BehaviorChange) -> bool:
        """Return whether every possible release has the change."""
        return self.oldest >= _FIRST_RELEASE_WITH[change]

    def may_have(self, change: BehaviorChange) -> bool:
        """Return whether any possible release has the change."""
        return self.newest >= _FIRST_RELEASE_WITH[change]

    def __str__(self) -> str:
        numbers = range(self.oldest, self.newest + 1)
        return "Nova " + " or ".join(
            f"{number} ({_SERIES[number]})" if number in _SERIES else str(number) for number in numbers
        )
