"""The scheduler options that Nova has removed since its release 16, which an old nova.conf may still set."""

from typing import Final

_BARE_METAL: Final = "bare-metal flavors now request a custom resource class"
# This maps a section and an option's name to the first release without the option, and the reason for its removal.
_REMOVED: Final = {
    ("scheduler", "host_manager"): (18, "one host manager now serves every hypervisor"),
    ("filter_scheduler", "use_baremetal_filters"): (18, _BARE_METAL),
    ("filter_scheduler", "baremetal_enabled_filters"): (18, _BARE_METAL),
    ("scheduler", "driver"): (23, "the filter scheduler is the only driver"),
    ("scheduler", "periodic_task_interval"): (23, "only other scheduler drivers used it"),
    ("scheduler", "query_placement_for_availability_zone"): (28, "availability zones are always enforced"),
}
# This maps an old name in [DEFAULT] to the first release that ignores it, and the option's current name.
_MOVED_FROM_DEFAULT: Final = {
    "scheduler_max_attempts": (24, "[scheduler] max_attempts"),
    "scheduler_available_filters": (24, "[filter_scheduler] available_filters"),
    "scheduler_default_filters": (24, "[filter_scheduler] enabled_filters"),
    "scheduler_host_subset_size": (24, "[filter_scheduler] host_subset_size"),
    "scheduler_tracks_instance_changes": (24, "[filter_scheduler] track_instance_changes"),
    "scheduler_weight_classes": (24, "[filter_scheduler] weight_classes"),
} | {
    name: (19 if name.startswith("soft_") else 24, f"[filter_scheduler] {name}")
    for name in (
        *("aggregate_image_properties_isolation_namespace", "aggregate_image_properties_isolation_separator"),
        *("isolated_hosts", "isolated_images", "restrict_isolated_hosts_to_isolated_images"),
        *("max_instances_per_host", "max_io_ops_per_host"),
        *("disk_weight_multiplier", "io_ops_weight_multiplier", "ram_weight_multiplier"),
        *("soft_affinity_weight_multiplier", "soft_anti_affinity_weight_multiplier"),
    )
}


def describe_removal(section: str, key: str) -> str | None:
    """Say when Nova removed the option and what to do, or return None if it is not a removed option."""
    if (section, key) in _REMOVED:
        release, cause = _REMOVED[section, key]
        return f"[{section}] {key} was removed in Nova {release}, because {cause}; delete it"
    if section == "DEFAULT" and key in _MOVED_FROM_DEFAULT:
        release, current = _MOVED_FROM_DEFAULT[key]
        return f"[DEFAULT] {key} has been ignored since Nova {release}; delete it, or set {current} instead"
    return None
