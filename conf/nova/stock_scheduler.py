"""Reads the settings that Nova's own ("stock") scheduler would run with. shardsched's own files are ignored."""

from collections.abc import Iterable
from pathlib import Path

from oslo_config import types

from shardsched.conf.nova import nova_mode
from shardsched.conf.parsing.ini import Block
from shardsched.conf.settings import StockSettings

_BOOLEAN_OPTIONS = (
    "enable_isolated_aggregate_filtering",
    "limit_tenants_to_placement_aggregate",
    "placement_aggregate_required_for_tenants",
)


def build_settings(all_blocks: Iterable[Block]) -> StockSettings:
    """Read nova.conf, and any other Nova file in or below nova.conf's folder. Later blocks take precedence."""
    blocks_by_file: dict[str, list[Block]] = {}
    for block in all_blocks:
        if block.location.file and not block.location.in_environment:
            blocks_by_file.setdefault(block.location.file, []).append(block)
    # nova.conf is the file that enables Nova mode, by setting `[api_database] connection`.
    nova_confs = [Path(file) for file, blocks in blocks_by_file.items() if nova_mode.is_enabled(blocks)]
    folder = nova_confs[0].parent if nova_confs else None
    texts = {
        (block.header.lower(), entry.key): entry.text
        for file, blocks in blocks_by_file.items()
        if folder and Path(file).absolute().is_relative_to(folder.absolute()) and nova_mode.is_nova_file(blocks)
        for block in blocks
        for entry in block.entries
    }
    flags = {name: texts.get(("scheduler", name), "").lower() in types.Boolean.TRUE_VALUES for name in _BOOLEAN_OPTIONS}
    if (filters := texts.get(("filter_scheduler", "enabled_filters"))) is None:
        return StockSettings(StockSettings.enabled_filters, **flags)
    return StockSettings(tuple(name for part in filters.split(",") if (name := part.strip())), **flags)
