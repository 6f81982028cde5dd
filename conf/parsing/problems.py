"""Configuration errors and warnings, and helpers that keep passwords out of their messages."""

import re
from dataclasses import dataclass

from shardsched.model.errors import quoted

_POSSIBLE_PASSWORD = re.compile(r"://.*|:[^:@\s]+@.*", re.DOTALL)


@dataclass(frozen=True)
class Problem:
    """An error or a warning about the configuration. Only an error prevents loading."""

    file: str | None
    line: int | None
    message: str
    is_error: bool = True

    @property
    def severity(self) -> str:
        return "error" if self.is_error else "warning"

    def __str__(self) -> str:
        return f"{Location(self.file, self.line)}: {self.message}"


@dataclass(frozen=True)
class Location:
    """The origin of a value. `file` is a path, `$NAME` for an environment variable, or None for a default."""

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


def mask_password(text: str) -> str:
    return _POSSIBLE_PASSWORD.sub(":***", text)


def quote_masked(text: str) -> str:
    """Quote text from a file for a message. Any line may contain a pasted URL, so passwords are always masked."""
    return quoted(mask_password(text))


def format_header(section: str) -> str:
    """Return `[section]` for a message. The name is masked like other text from a file, but has no quotes."""
    return f"[{quote_masked(section)[1:-1]}]"


def is_secret_name(option: str) -> bool:
    """Guess from its name whether an option of a plugin or of another program holds a credential."""
    return bool(re.search("password|passwd|secret|token|credential|key$", option))
