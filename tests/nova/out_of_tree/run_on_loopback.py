"""`python run_on_loopback.py SCRIPT ARGS` runs a script that imports Nova. Unlike `stack`, it changes nothing else."""

import runpy
import sys
from pathlib import Path

from oslo_utils import netutils

# On import, nova.conf finds the default of my_ip by connecting a UDP socket to an address outside this machine.
netutils.get_my_ipv4 = lambda: "127.0.0.1"

del sys.argv[0]
sys.path[0] = str(Path(sys.argv[0]).parent)
runpy.run_path(sys.argv[0], run_name="__main__")
