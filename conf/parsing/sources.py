"""Find and read the files and environment variables that make up a configuration, the weakest first."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final

from oslo_config import cfg

from shardsched.conf.parsing import ini
from shardsched.conf.parsing.problems import Place, Problem
from shardsched.model import limits
from shardsched.model.errors import suggestion

PROJECT: Final = "shardsched"

_VARIABLE = re.compile(r"OS_(.+?)__(.+)")


def find_files(config_files: Sequence[str], config_dirs: Sequence[str], problems: list[Problem]) -> list[str]:
    """As in any oslo service, naming a file replaces the default file, and naming a folder the default folder."""
    files = [] if config_files else cfg.find_config_files(PROJECT, PROJECT)[:1]
    for folder in [] if config_dirs else cfg.find_config_dirs(PROJECT, PROJECT)[:1]:
        files += _files_in(folder, problems, may_be_empty=True)
    files += [_expanded(file) for file in config_files]
    for folder in config_dirs:
        files += _files_in(_expanded(folder), problems)
    return files


def read_file(file: str, problems: list[Problem]) -> list[ini.Block]:
    try:
        with Path(file).open("rb") as stream:
            data = stream.read(limits.FILE_BYTES + 1)
    except IsADirectoryError:
        cause = "this is a folder; pass it with --config-dir"
    except FileNotFoundError:
        cause = f"there is no such file{_similar_path(file)}"
    except OSError as error:
        cause = f"cannot read this file: {error.strerror}"
    else:
        if len(data) <= limits.FILE_BYTES:
            return ini.parse(data, file, problems)
        cause = f"this is over the limit of {limits.FILE_BYTES // 2**20} MB a file"
    problems.append(Place(file).error(cause))
    return []


def read_environment() -> Iterator[ini.Block]:
    """oslo's `OS_SECTION__OPTION` variables, which override every file."""
    for name, text in sorted(os.environ.items()):
        if variable := _VARIABLE.fullmatch(name):
            place = Place(f"${name}")
            header = "DEFAULT" if variable[1] == "DEFAULT" else variable[1].lower()
            yield ini.Block(header, place, [ini.Entry(variable[2].lower(), text.strip(), place)])


def _expanded(path: str) -> str:
    return os.path.expanduser(path)  # noqa: PTH111 (pathlib's raises for an unknown user)


def _files_in(folder: str, problems: list[Problem], *, may_be_empty: bool = False) -> list[str]:
    try:
        paths = [path for path in Path(folder).iterdir() if path.suffix == ".conf" and not path.name.startswith(".")]
    except NotADirectoryError:
        cause = "this is a file; pass it with --config-file"
    except FileNotFoundError:
        cause = f"there is no such folder{_similar_path(folder)}"
    except OSError as error:
        cause = f"cannot read this folder: {error.strerror}"
    else:
        if not paths and not may_be_empty:
            problems.append(Place(folder).warning("this folder has no *.conf file, so it sets nothing"))
        return sorted(map(str, paths))
    problems.append(Place(folder).error(cause))
    return []


def _similar_path(path: str) -> str:
    try:
        return suggestion(Path(path).name, (other.name for other in Path(path).parent.iterdir()))
    except OSError:
        return ""
