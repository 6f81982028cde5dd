"""Converts a kube-scheduler configuration to shardsched profiles, and lists what cannot be converted."""

from typing import Final, NamedTuple

from shardsched.adapters.kubernetes import config_policy, config_profile
from shardsched.adapters.kubernetes.config_builder import Omission, ProfileBuilder
from shardsched.adapters.kubernetes.config_fields import FieldReader
from shardsched.conf.opts.named_sections import normalize_profile_name
from shardsched.model.errors import InvalidInput, quoted

KINDS: Final = ("KubeSchedulerConfiguration", "Policy")
_DEFAULT_PROFILE: Final = "default-scheduler"
_API_GROUP: Final = "kubescheduler.config.k8s.io/"
# Why each of these fields is not imported.
_OMISSION_REASONS: Final = {
    "percentageOfNodesToScore": "every host is scored",
    "leaderElection": "all workers are active at once",
    "clientConnection": "no Kubernetes API server is used",
    "parallelism": "run more workers instead",
}


class ImportResult(NamedTuple):
    sections: dict[str, dict[str, str]]  # The options of each INI section, as text.
    omissions: list[Omission]


def kind_of(raw: object) -> object:
    """Return the document's `kind`. A Policy file without a `kind` is recognized by its other fields."""
    fields = FieldReader(raw if isinstance(raw, dict) else None, from_yaml=False)
    return fields.get_raw("kind") or ("Policy" if "predicates" in fields or "priorities" in fields else None)


def translate(raw: object, *, from_yaml: bool) -> ImportResult:
    """Convert a document whose kind is in KINDS. Raises InvalidInput."""
    root = FieldReader(raw, from_yaml=from_yaml)
    root.get_raw("kind")  # Mark the field as read.
    omissions: list[Omission] = []
    if kind_of(raw) == "Policy":
        root.get_raw("apiVersion")  # Mark the field as read.
        builders = {_DEFAULT_PROFILE: ProfileBuilder(omissions)}
        config_policy.translate(root, builders[_DEFAULT_PROFILE])
    else:
        builders = _build_profiles(root, omissions)
    for builder in builders.values():
        for extender in root.get_maps("extenders"):
            builder.add_extender(extender)
    for path, hint in root.unread_fields():
        omissions.append((path, _OMISSION_REASONS.get(str(path[-1]), f"it has no equivalent{hint}")))
    sections = {"filter_scheduler": {"profile": _DEFAULT_PROFILE}} if _DEFAULT_PROFILE in builders else {}
    sections |= {f"profile:{name}": builder.options for name, builder in builders.items()}
    return ImportResult(sections, list(dict.fromkeys(omissions)))


def _build_profiles(root: FieldReader, omissions: list[Omission]) -> dict[str, ProfileBuilder]:
    api_version = root.require_text("apiVersion")
    if (version := api_version.removeprefix(_API_GROUP)) not in config_profile.DEFAULT_WEIGHTS:
        expected = f"{_API_GROUP!r} followed by one of {', '.join(config_profile.DEFAULT_WEIGHTS)}"
        raise InvalidInput(f"expected {expected}, got {quoted(api_version)}", root.path_of("apiVersion"))
    builders: dict[str, ProfileBuilder] = {}
    for profile in root.get_maps("profiles") or [FieldReader(None, from_yaml=False)]:
        try:
            name = normalize_profile_name(profile.get("schedulerName", str, _DEFAULT_PROFILE))
        except ValueError as error:
            raise InvalidInput(str(error), profile.path_of("schedulerName")) from None
        if name in builders:
            raise InvalidInput(f"two profiles are named {quoted(name)}", profile.path)
        builders[name] = ProfileBuilder(omissions)
        config_profile.translate(profile, version, builders[name])
    return builders
