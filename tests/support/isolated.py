"""Ray listens on every interface, so it runs in a network namespace that has only loopback."""

import shutil
import subprocess

import pytest

# Ends with the command: a process namespace takes all of its processes along.
_UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]


def isolated(*command):
    """The command, to be run in there. Skips the test where that cannot be done."""
    prefix = [*_UNSHARE, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs iproute2, and a network namespace to keep Ray off this machine's interfaces")
    return [*prefix, *map(str, command)]
