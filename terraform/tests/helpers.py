"""Constants and subprocess helpers that the tests share."""

import subprocess
import time
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
# The address of the test process, on the bridge that simulates the VPC.
BRIDGE_ADDRESS = "10.0.0.2"
AGENT_GROUP = "drystone-example-agents"
CONTROL_GROUPS = [f"drystone-example-control-{number}" for number in (1, 2, 3)]
WAIT_TIMEOUT_SECONDS = 180


def run_command(*command, **options):
    return subprocess.run(command, text=True, capture_output=True, timeout=600, check=False, **options)


def check_output(result):
    """Asserts that the completed process `result` succeeded, and returns its standard output."""
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr
    return result.stdout


def wait_until(description, predicate):
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline, f"timed out after {WAIT_TIMEOUT_SECONDS} s waiting until {description}"
        time.sleep(0.3)
