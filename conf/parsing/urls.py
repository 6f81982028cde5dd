"""Check the broker's and the database's URLs without ever quoting them.

The libraries' own parsers are slow to import, and take the tail of an unescaped password for a host or a port,
which their errors then print.
"""

import re

import platformdirs

from shardsched.conf.parsing.sources import PROJECT
from shardsched.model.errors import suggestion

_URL = re.compile(r"(?P<scheme>[A-Za-z]\w{0,30})(\+\w+)*://(?P<rest>.*)")
_ADDRESS = re.compile(r"(\[[\w:.%]+\]|[\w.%-]*)(:(?P<port>[0-9]{1,5}))?")
_BROKERS = ("rabbit", "kombu", "fake")
_DATABASES = ("mysql", "mariadb", "postgresql", "sqlite")
_ESCAPES = "in a password, write @ as %40, / as %2F, # as %23, ? as %3F and a comma as %2C"


def check_transport_url(url: str) -> str:
    rest = _after_scheme(url, _BROKERS, "rabbit://USER:PASSWORD@HOST:5672/")
    servers, *tail = re.split(r"[/?#]", rest, maxsplit=1)
    if ":" in servers and "@" not in servers and "@" in "".join(tail):
        raise ValueError(f"cannot tell the password from the host; {_ESCAPES}")
    for server in servers.split(","):
        _check_address(server.rpartition("@")[2])
    return url


def check_database_url(url: str) -> str:
    rest = _after_scheme(url, _DATABASES, "mysql+pymysql://USER:PASSWORD@HOST/DATABASE")
    if url.startswith("sqlite"):
        if rest and not rest.startswith("/"):
            raise ValueError("expected sqlite:///RELATIVE/PATH or sqlite:////ABSOLUTE/PATH")
        return url
    address = re.sub(r"^[^:/@]*(:[^@]*)?@", "", rest)
    if "@" in address.partition("?")[0]:
        raise ValueError(f"cannot tell the password from the host; {_ESCAPES}")
    _check_address(re.split(r"[/?]", address, maxsplit=1)[0])
    return url


def with_parameters(url: str, parameters: str) -> str:
    if parameters := parameters.lstrip("?&"):
        return f"{url}{'&' if '?' in url.rpartition('@')[2] else '?'}{parameters}"
    return url


def default_database_url() -> str:
    path = str(platformdirs.user_data_path(PROJECT) / f"{PROJECT}.sqlite")
    if "%" not in path and "?" not in path:
        return f"sqlite:///{path}"
    # How these are escaped depends on SQLAlchemy's version, and only this rare case pays for importing it.
    from sqlalchemy import URL

    return URL.create("sqlite", database=path).render_as_string()


def _after_scheme(url: str, schemes: tuple[str, ...], example: str) -> str:
    parts = _URL.fullmatch(url)
    if not parts:
        raise ValueError(f"expected a URL such as {example}")
    if parts["scheme"] not in schemes:
        hint = suggestion(parts["scheme"], schemes) or f"; write {example}"
        raise ValueError(f"{parts['scheme']}:// is not supported{hint}")
    return parts["rest"]


def _check_address(address: str) -> None:
    parts = _ADDRESS.fullmatch(address)
    if not parts or not 0 < int(parts["port"] or 1) < 2**16:
        raise ValueError(f"expected HOST or HOST:PORT after the password; {_ESCAPES}")
