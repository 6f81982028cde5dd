"""Validates broker, database and HTTP URLs. The error messages never show the URL, which may contain a password.

The URL parsers of oslo.messaging and SQLAlchemy are not used, because they are slow to import. They also mistake the
end of an unescaped password for a host or a port, and then print that part of the password in their errors.
"""

import re

from shardsched.model.errors import suggestion

_URL = re.compile(r"(?P<scheme>[A-Za-z]\w{0,30})(\+\w+)*://(?P<rest>.*)")
_ADDRESS = re.compile(r"(\[[\w:.%]+\]|[\w.%-]*)(:(?P<port>[0-9]{1,5}))?")
_BROKER_SCHEMES = ("rabbit", "kombu", "fake")
_DATABASE_SCHEMES = ("mysql", "mariadb", "postgresql", "sqlite")
_ESCAPE_HINT = "in a password, write @ as %40, / as %2F, # as %23, ? as %3F and a comma as %2C"


def validate_transport_url(url: str, schemes: tuple[str, ...] = _BROKER_SCHEMES) -> str:
    rest = _strip_scheme(url, schemes, "rabbit://USER:PASSWORD@HOST:5672/")
    servers, *tail = re.split(r"[/?#]", rest, maxsplit=1)
    # If the `@` comes only after a `/`, `?` or `#`, the password probably has an unescaped `/`, `?` or `#`.
    if ":" in servers and "@" not in servers and "@" in "".join(tail):
        raise ValueError(f"cannot separate the password from the host; {_ESCAPE_HINT}")
    for server in servers.split(","):
        _validate_address(server.rpartition("@")[2])
    return url


def validate_database_url(url: str) -> str:
    rest = _strip_scheme(url, _DATABASE_SCHEMES, "mysql+pymysql://USER:PASSWORD@HOST/DATABASE")
    if url.startswith("sqlite"):
        if rest and not rest.startswith("/"):
            raise ValueError("expected sqlite:///RELATIVE/PATH or sqlite:////ABSOLUTE/PATH")
        return url
    address = re.sub(r"^[^:/@]*(:[^@]*)?@", "", rest)
    if "@" in address.partition("?")[0]:
        raise ValueError(f"cannot separate the password from the host; {_ESCAPE_HINT}")
    _validate_address(re.split(r"[/?]", address, maxsplit=1)[0])
    return url


def validate_http_url(url: str) -> str:
    server, _, path = _strip_scheme(url, ("http", "https"), "http://HOST:9090").partition("/")
    if "@" in path or "?" in url or "#" in url:
        raise ValueError(f"expected no query after the host; {_ESCAPE_HINT}")
    if not (address := server.rpartition("@")[2]):
        raise ValueError("expected a host after ://")
    _validate_address(address)
    return url


def _strip_scheme(url: str, schemes: tuple[str, ...], example: str) -> str:
    """Return the part of the URL after `://`. Raise ValueError if its scheme is not in `schemes`."""
    if not (match := _URL.fullmatch(url)):
        raise ValueError(f"expected a URL such as {example}")
    if match["scheme"] not in schemes:
        hint = suggestion(match["scheme"], schemes) or f"; write {example}"
        raise ValueError(f"{match['scheme']}:// is not supported{hint}")
    return match["rest"]


def _validate_address(address: str) -> None:
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match["port"] or 1) < 2**16:
        raise ValueError(f"expected HOST or HOST:PORT after the password; {_ESCAPE_HINT}")
