"""Builds the settings for out-of-tree classes, which are an operator's own nova-scheduler filters and weighers.

It also reports unknown filter and weigher names in the configuration.
"""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from shardsched.conf.opts import scheduler
from shardsched.conf.parsing.ini import Block
from shardsched.conf.parsing.problems import Problem, format_header
from shardsched.conf.validation.sections import Sections
from shardsched.model.out_of_tree import OutOfTreeSettings


def build_settings(sections: Sections, blocks: Sequence[Block], nova_files: Collection[str]) -> OutOfTreeSettings:
    blocks = [block for block in blocks if block.location.file in nova_files]
    files = dict.fromkeys(str(Path(block.location.file or "").absolute()) for block in blocks)
    content = [(block.header, entry.key, entry.text) for block in blocks for entry in block.entries]
    filter_paths = sections["filter_scheduler"].values.get("available_filters", OutOfTreeSettings.available_filters)
    return OutOfTreeSettings(
        **sections["out_of_tree"].with_defaults(scheduler.OUT_OF_TREE_OPTS),
        available_filters=tuple(filter(None, filter_paths)),
        config_files=tuple(files),
        config_digest=hashlib.blake2b(repr(content).encode()).hexdigest(),
    )


def find_unknown_classes(sections: Sections, settings: OutOfTreeSettings) -> Iterator[Problem]:
    """Report the filter and weigher names that are not built in and cannot be out-of-tree classes either.

    These names were accepted when each option was parsed, because `available_filters` was not yet known.
    """
    for name, section in sections.items():
        for key, resolve in scheduler.CLASS_LIST_VALIDATORS.items():
            # A name with a colon is a section such as [shard:NAME] or [profile:NAME].
            if key in section.values and (name == "filter_scheduler" or ":" in name):
                try:
                    resolve(section.values[key], settings.may_provide)
                except ValueError as error:
                    yield section.locations[key].error(f"{format_header(name)} {key}: {error}")
