"""Calls Nova's compute API with the operator's own credentials, to migrate servers and disable hosts.

The state of servers and migrations is not read here, but from Nova's databases.
"""

import os
from pathlib import Path
from typing import Any, Final, NamedTuple

import openstack
import requests
import yaml
from keystoneauth1 import exceptions as auth_errors
from openstack import exceptions as sdk_errors
from openstack.config.loader import CONFIG_FILES, SECURE_FILES

from shardsched.model.errors import InvalidInput, SchedulerError, Unreachable

# From this microversion on, a live migration cannot be forced, so the scheduler always checks the destination.
MICROVERSION: Final = "2.68"
_CALL_TIMEOUT_SECONDS: Final = 60
_CREDENTIALS_HINT: Final = "choose a cloud from clouds.yaml with --os-cloud or OS_CLOUD, or set the OS_* variables"


class CallRejected(SchedulerError):
    """Raised when Nova rejects a call because of the state of the server or the host. Nothing was changed."""


class ComputeService(NamedTuple):
    uuid: str
    is_disabled: bool
    disabled_reason: str | None


class ComputeApi:
    """A client for the compute API calls that a migration needs.

    Every method raises InvalidInput if the credentials are refused, and Unreachable if the call's outcome is unknown.
    """

    def __init__(self, cloud: str | None) -> None:
        try:
            _require_valid_yaml(os.environ.get("OS_CLIENT_CONFIG_FILE", ""), *CONFIG_FILES)
            _require_valid_yaml(os.environ.get("OS_CLIENT_SECURE_FILE", ""), *SECURE_FILES)
            # The session's time-out also covers the login and the discovery of the API's version.
            self._connection = openstack.connect(cloud, app_name="shardsched", api_timeout=_CALL_TIMEOUT_SECONDS)
        except (sdk_errors.SDKException, auth_errors.ClientException) as error:
            raise InvalidInput(
                f"cannot use the OpenStack credentials: {_one_line(error)}; {_CREDENTIALS_HINT}"
            ) from None
        except yaml.YAMLError as error:
            # The parser's own message may quote a line that has a password.
            mark = getattr(error, "problem_mark", None)
            where = f"{mark.name}, line {mark.line + 1}" if mark else "clouds.yaml or secure.yaml"
            raise InvalidInput(f"cannot use the OpenStack credentials: {where} is not valid YAML") from None

    def services(self) -> dict[str, ComputeService]:
        """Return each host's compute service. The services of a cell that is down are left out."""
        listed = self._call("GET", "/os-services?binary=nova-compute").json()["services"]
        return {
            service["host"]: ComputeService(service["id"], service["status"] == "disabled", service["disabled_reason"])
            for service in listed
        }

    def disable(self, service: ComputeService, reason: str) -> None:
        self._call("PUT", f"/os-services/{service.uuid}", {"status": "disabled", "disabled_reason": reason})

    def migrate(self, server: str, host: str, *, live: bool) -> str:
        """Start a migration, and return the id of the request."""
        action = {"os-migrateLive": {"host": host, "block_migration": "auto"}} if live else {"migrate": {"host": host}}
        return self._call("POST", f"/servers/{server}/action", action).headers["x-openstack-request-id"]

    def confirm(self, server: str) -> None:
        self._call("POST", f"/servers/{server}/action", {"confirmResize": None})

    def abort(self, server: str, migration_id: int) -> None:
        self._call("DELETE", f"/servers/{server}/migrations/{migration_id}")

    def close(self) -> None:
        self._connection.close()

    def _call(self, method: str, path: str, body: dict[str, Any] | None = None) -> requests.Response:
        try:
            # The library must not retry. If the first attempt had started a migration, Nova would reject the second,
            # and the running migration would be recorded as refused.
            response = self._connection.compute.request(
                path,
                method,
                json=body,
                microversion=MICROVERSION,
                connect_retries=0,
                status_code_retries=0,
                skip_cache=True,
            )
            sdk_errors.raise_from_response(response)
        except sdk_errors.HttpException as error:
            if error.status_code in (401, 403):
                raise InvalidInput(
                    f"Nova refused the credentials, which need the admin role: {error.details}"
                ) from None
            if error.status_code in (400, 404, 406, 409):
                raise CallRejected(error.details) from None
            raise Unreachable(f"Nova's API answered with status {error.status_code}: {error.details}") from None
        except (auth_errors.HTTPClientError, auth_errors.AuthPluginException, auth_errors.CatalogException) as error:
            raise InvalidInput(f"cannot use the OpenStack credentials: {_one_line(error)}") from None
        except (auth_errors.ClientException, sdk_errors.SDKException) as error:
            raise Unreachable(f"cannot reach Nova's API: {_one_line(error)}") from None
        return response


def _require_valid_yaml(*paths: str) -> None:
    """Raise YAMLError if the first readable file among `paths` is broken.

    Without this check, recent releases of openstacksdk would skip the broken file and use the next one. They would also
    log the parser's message, which can quote a password.
    """
    first = next((path for path in paths if os.access(path, os.R_OK) and Path(path).is_file()), None)
    if first and not first.endswith(".json"):
        with Path(first).open("rb") as file:
            yaml.safe_load(file)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()).removesuffix(".")
