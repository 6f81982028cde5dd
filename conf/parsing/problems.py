"""Mistakes in the configuration, and where they stand."""

import re
from dataclasses import dataclass

from shardsched.model.errors import quoted

_URL_TAIL = re.compile(r"://.*|:[^:@\s]+@.*", re.DOTALL)


@dataclass(frozen=True)
class Problem:
    """`file` is a path, `$NAME` for an environment variable, or None for a default. A warning stops nothing."""

    file: str | None
    line: int | None
    message: str
    is_error: bool = True

    @property
    def severity(self) -> str:
        return "error" if self.is_error else "warning"

    def __str__(self) -> str:
        return f"{Place(self.file, self.line)}: {self.message}"


@dataclass(frozen=True)
class Place:
    file: str | None = None
    line: int | None = None

    @property
    def in_environment(self) -> bool:
        return self.line is None and self.file is not None and self.file.startswith("$")

    def error(self, message: str) -> Problem:
        return Problem(self.file, self.line, message)

    def warning(self, message: str) -> Problem:
        return Problem(self.file, self.line, message, is_error=False)

    def __str__(self) -> str:
        if self.file is None:
            return "default"
        name = self.file if self.file.isprintable() else repr(self.file)
        return f"{name}:{self.line}" if self.line else name


def shown(text: str) -> str:
    """Quote text from a file. A URL can be pasted on any line, so whatever might be its password is cut."""
    return quoted(without_password(text))


def without_password(text: str) -> str:
    return _URL_TAIL.sub(":***", text)


def names_a_secret(option: str) -> bool:
    """Another program's option, or a plugin's, may hold a credential, and nothing but its name says so."""
    return bool(re.search("password|passwd|secret|token|credential|key$", option))
