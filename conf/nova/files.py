"""Tell Nova's files from ours, and read them exactly as Nova does."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Final

from oslo_config import iniparser

from shardsched.conf.parsing.ini import Block, Entry
from shardsched.conf.parsing.problems import Place

OWN_SECTIONS: Final = ("router", "queue", "status", "shardsched_database", "placement_database")
_OWN_PREFIXES: Final = ("shard:", "route:", "profile:", "quota:", "runtime_class:")


def is_own_section(header: str) -> bool:
    return header.lower() in OWN_SECTIONS or header.lower().replace(" ", "").startswith(_OWN_PREFIXES)


def is_nova_mode(blocks: Iterable[Block]) -> bool:
    entries = [entry for block in blocks if block.header.lower() == "api_database" for entry in block.entries]
    connections = [entry.text for entry in entries if entry.key == "connection"]
    return bool(connections and connections[-1])


def novas_among(files: Mapping[str, Sequence[Block]]) -> set[str]:
    """Every file is Nova's but those that have a section of ours and no `[api_database]`."""
    return {
        file
        for file, blocks in files.items()
        if is_nova_mode(blocks) or not any(is_own_section(block.header) for block in blocks)
    }


def reread(file: str) -> list[Block] | None:
    """None if Nova could not read it. To oslo.config, ` #` is part of a value, which matters in a password."""
    parser = _OsloParser(file)
    try:
        if not Path(file).is_file():
            return None
        parser.parse(Path(file).read_text(encoding="utf-8").split("\n"))
    except (OSError, UnicodeError, iniparser.ParseError):
        return None
    return parser.blocks


class _OsloParser(iniparser.BaseParser):
    def __init__(self, file: str) -> None:
        self._file = file
        self._began = 0
        self.blocks: list[Block] = []

    def new_section(self, section: str) -> None:
        self.blocks.append(Block(section, Place(self._file, self.lineno)))

    def _split_key_value(self, line: str) -> tuple[str, list[str]]:
        # `assignment` is called only once the next line has shown that the value is over.
        self._began = self.lineno
        return super()._split_key_value(line)

    def assignment(self, key: str, value: list[str]) -> None:
        if not self.blocks:
            raise iniparser.ParseError("an option stands before any section", self._began, "")
        self.blocks[-1].entries.append(Entry(key, "\n".join(value), Place(self._file, self._began)))
