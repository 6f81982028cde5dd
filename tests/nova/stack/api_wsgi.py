"""The WSGI application of nova-api, for gunicorn."""

import sys


def application():
    del sys.argv[1:]  # Nova would otherwise parse gunicorn's options.
    from nova.wsgi import osapi_compute

    return osapi_compute.application
