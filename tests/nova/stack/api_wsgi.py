"""The WSGI application of nova-api, for gunicorn."""

import sys

from stack import INSTALLED_RELEASE
from stack.fleet import PROJECT, ROLES_BY_TOKEN, USER


def application():
    """Return nova-api, behind a stand-in for Keystone's middleware that knows the tokens in ROLES_BY_TOKEN."""
    nova_api = _load_nova_api()

    def add_identity(environ, start_response):
        if roles := ROLES_BY_TOKEN.get(environ.get("HTTP_X_AUTH_TOKEN")):
            environ |= {"HTTP_X_USER_ID": USER, "HTTP_X_PROJECT_ID": PROJECT, "HTTP_X_ROLES": roles}
        return nova_api(environ, start_response)

    return add_identity


def _load_nova_api():
    del sys.argv[1:]  # Nova would otherwise parse gunicorn's options.
    if INSTALLED_RELEASE == 29:
        from nova.api.openstack.compute import wsgi

        return wsgi.init_application()
    from nova.wsgi import osapi_compute

    return osapi_compute.application
