"""What a test needs to run Mooncake's own programs and transfer engine."""

import os
import subprocess
import sys

MOONCAKE_ENV = {"MC_TCP_BIND_ADDRESS": "127.0.0.1", "MC_MS_AUTO_DISC": "0"}


def ran_in_network_namespace(test):
    """Runs the test again in a network namespace, unless this is that run. Mooncake's
    clients listen on every interface, whatever they are told."""
    if os.environ.get("IN_NETWORK_NAMESPACE"):
        return False
    shell = 'ip link set lo up && exec "$@"'
    pytest_command = sys.executable, "-m", "pytest", "-m", "matrix", test.nodeid
    command = "unshare", "--map-root-user", "--net", "sh", "-c", shell, "sh"
    env = os.environ | {"IN_NETWORK_NAMESPACE": "1"}
    done = subprocess.run(
        [*command, *pytest_command], env=env, cwd=test.config.rootpath
    )
    assert done.returncode == 0
    return True
