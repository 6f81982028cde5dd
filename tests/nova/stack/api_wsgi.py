"""The WSGI application of nova-api, for gunicorn."""

import sys

from stack import INSTALLED_RELEASE


def application():
    del sys.argv[1:]  # Nova would otherwise parse gunicorn's options.
    if INSTALLED_RELEASE == 29:
        from nova.api.openstack.compute import wsgi

        return wsgi.init_application()
    from nova.wsgi import osapi_compute

    return osapi_compute.application
