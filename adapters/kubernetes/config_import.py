"""kube-scheduler's configuration as profiles of ours, with a word on all that does not carry over."""

from typing import Final, NamedTuple

from shardsched.adapters.kubernetes import config_policy, config_profile
from shardsched.adapters.kubernetes.config_draft import Draft, Omission
from shardsched.adapters.kubernetes.config_fields import Fields
from shardsched.conf.opts.profiles import profile_name
from shardsched.model.errors import InvalidInput, quoted

KINDS: Final = ("KubeSchedulerConfiguration", "Policy")
_DEFAULT: Final = "default-scheduler"
_GROUP: Final = "kubescheduler.config.k8s.io/"
_WHY_NOT: Final = {
    "percentageOfNodesToScore": "every host is scored",
    "leaderElection": "all workers are active at once",
    "clientConnection": "no Kubernetes API server is used",
    "parallelism": "run more workers instead",
}


class Imported(NamedTuple):
    """`sections` has the text of each option, by section."""

    sections: dict[str, dict[str, str]]
    omissions: list[Omission]


def kind_of(raw: object) -> object:
    """A Policy need not state its kind."""
    fields = Fields(raw if isinstance(raw, dict) else None, bare=False)
    return fields.take("kind") or ("Policy" if "predicates" in fields or "priorities" in fields else None)


def translate(raw: object, *, bare: bool) -> Imported:
    """`raw` must be of one of the KINDS. Raises InvalidInput."""
    top = Fields(raw, bare=bare)
    top.take("kind")
    omissions: list[Omission] = []
    if kind_of(raw) == "Policy":
        top.take("apiVersion")
        drafts = {_DEFAULT: Draft(omissions)}
        config_policy.translate(top, drafts[_DEFAULT])
    else:
        drafts = _profiles(top, omissions)
    for draft in drafts.values():
        for extender in top.maps("extenders"):
            draft.extender(extender)
    for path, hint in top.unread():
        omissions.append(Omission(path, _WHY_NOT.get(str(path[-1]), f"it has no counterpart{hint}")))
    sections = {"filter_scheduler": {"profile": _DEFAULT}} if _DEFAULT in drafts else {}
    sections |= {f"profile:{name}": draft.options for name, draft in drafts.items()}
    return Imported(sections, list(dict.fromkeys(omissions)))


def _profiles(top: Fields, omissions: list[Omission]) -> dict[str, Draft]:
    written = top.text("apiVersion")
    if (version := written.removeprefix(_GROUP)) not in config_profile.DEFAULT_WEIGHTS:
        known = ", ".join(config_profile.DEFAULT_WEIGHTS)
        raise InvalidInput(f"expected {_GROUP} and one of {known}, got {quoted(written)}", top.at("apiVersion"))
    drafts: dict[str, Draft] = {}
    for profile in top.maps("profiles") or [Fields(None, bare=False)]:
        try:
            name = profile_name(profile.get("schedulerName", str, _DEFAULT))
        except ValueError as fault:
            raise InvalidInput(str(fault), profile.at("schedulerName")) from None
        if name in drafts:
            raise InvalidInput(f"two profiles are named {quoted(name)}", profile.path)
        drafts[name] = Draft(omissions)
        config_profile.translate(profile, version, drafts[name])
    return drafts
