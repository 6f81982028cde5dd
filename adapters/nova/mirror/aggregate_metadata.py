"""Validates the metadata of Nova's aggregates, and derives host labels and taints from it."""

from collections.abc import Iterable, Mapping
from typing import Final

from msgspec.structs import replace

from shardsched.api.validation.inventory import check_shard_name
from shardsched.conf.rules import check_conf_metadata
from shardsched.model.errors import InvalidInput, quoted, suggestion
from shardsched.model.hosts import isolation
from shardsched.model.hosts.inventory import SHARD_KEY, Aggregate, Inventory
from shardsched.model.labels import taints
from shardsched.model.out_of_tree import OutOfTreeSettings
from shardsched.model.text.names import check_name

_PREFIX: Final = "shardsched:"
_LABEL_PREFIX: Final = f"{_PREFIX}label:"
_TAINTS_KEY: Final = f"{_PREFIX}taints"

LabelsAndTaints = tuple[dict[str, str], tuple[str, ...]]


def drop_invalid_metadata(
    aggregate: Aggregate, previous: Mapping[str, str], warnings: list[str], out_of_tree: OutOfTreeSettings | None
) -> Aggregate:
    """Return the aggregate without its invalid metadata, and add a warning for each invalid value.

    `previous` is the aggregate's earlier metadata. If a key's new value is invalid, a valid earlier value is kept.
    """
    name = aggregate.name
    valid: dict[str, str] = {}
    # The shard is validated first, because a `conf:` key is valid only on an aggregate that names a shard.
    for key, value in sorted(aggregate.metadata.items(), key=lambda entry: (entry[0] != SHARD_KEY, entry[0])):
        if (error := _find_error(name, key, value, valid, out_of_tree)) is None:
            valid[key] = value
            continue
        action = "it is ignored"
        if key in previous and _find_error(name, key, previous[key], valid, out_of_tree) is None:
            valid[key], action = previous[key], f"the previous value {quoted(previous[key])} stays"
        subject = f"the property {quoted(key)} of the aggregate {quoted(name)}"
        warnings.append(f"{subject} is not valid, so {action}: {error}")
    validated = replace(aggregate, metadata=valid)
    warnings += isolation.find_mistakes(validated)
    return validated


def _find_error(
    name: str, key: str, value: str, valid: Mapping[str, str], out_of_tree: OutOfTreeSettings | None
) -> str | None:
    shard = {SHARD_KEY: valid[SHARD_KEY]} if SHARD_KEY in valid else {}
    try:
        if key == SHARD_KEY:
            check_shard_name(value)
        elif key.startswith(_LABEL_PREFIX):
            check_name(key.removeprefix(_LABEL_PREFIX), ())
        elif key == _TAINTS_KEY:
            for taint in _split_commas(value):
                check_name(taint, ())
                taints.parse_taint(taint)
        elif key.lower().startswith(_PREFIX) and key != isolation.ISOLATED_KEY:
            known_keys = [_TAINTS_KEY, isolation.ISOLATED_KEY, _LABEL_PREFIX + key.rpartition(":")[2]]
            return f"it is not known{suggestion(key, known_keys)}"
        check_conf_metadata(Inventory(aggregates=(Aggregate(name, metadata={**shard, key: value}),)), out_of_tree)
    except InvalidInput as error:
        return error.cause
    return None


def labels_by_host(aggregates: Iterable[Aggregate], warnings: list[str]) -> dict[str, LabelsAndTaints]:
    """Collect each host's labels and taints. If aggregates disagree on a label, the first aggregate by name wins."""
    by_host: dict[str, LabelsAndTaints] = {}
    for aggregate in sorted(aggregates, key=lambda aggregate: aggregate.name):
        metadata = aggregate.metadata
        labels = {key.removeprefix(_LABEL_PREFIX): metadata[key] for key in metadata if key.startswith(_LABEL_PREFIX)}
        new_taints = _split_commas(metadata.get(_TAINTS_KEY, ""))
        if not labels and not new_taints:
            continue
        for host in aggregate.hosts:
            old_labels, old_taints = by_host.get(host, ({}, ()))
            by_host[host] = labels | old_labels, tuple(sorted({*old_taints, *new_taints}))
            warnings += [
                f"the host {quoted(host)} keeps the label {quoted(f'{key}={old_labels[key]}')}, "
                f"although the aggregate {quoted(aggregate.name)} sets it to {quoted(value)}"
                for key, value in labels.items()
                if old_labels.get(key, value) != value
            ]
    return by_host


def _split_commas(value: str) -> list[str]:
    return [item for part in value.split(",") if (item := part.strip())]
