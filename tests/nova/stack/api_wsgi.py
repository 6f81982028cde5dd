"""nova-api, for gunicorn."""

import sys


def application():
    del sys.argv[1:]  # Nova would take gunicorn's options for its own.
    from nova.wsgi import osapi_compute

    return osapi_compute.application
