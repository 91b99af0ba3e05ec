"""Tests `drystone-aws refresh` against a stub AWS CLI, because no emulator supports both instance refreshes and SSM."""

import json
import os
import subprocess
from pathlib import Path

# Appends a line to the file `calls` for each health check ("check") and each instance refresh ("GROUP PREFERENCES").
AWS_STUB = """#!/bin/bash
case $2 in
get-parameter) echo '{"agent_group": "agents", "control_groups": ["c1", "c2", "c3"], "task_document": "task"}' ;;
describe-auto-scaling-groups)
    jq -n '{AutoScalingGroups: [{Instances: [range(3) | {InstanceId: "i-\\(.)", LifecycleState: "InService"}]}]}' ;;
send-command) echo check >>calls ;;
list-command-invocations)
    status=Success
    if grep -q "^$UNHEALTHY_GROUP " calls; then status=Failed; fi
    jq -n --arg status $status '{CommandInvocations: [range(3) | {InstanceId: "i-\\(.)", Status: $status}]}' ;;
start-instance-refresh) echo "$4 $6" >>calls ;;
describe-instance-refreshes) if [[ $4 == "$FAILING_GROUP" ]]; then echo Failed; else echo Successful; fi ;;
*) exit 1 ;;
esac
"""
SLEEP_STUB = "#!/bin/sh\n"


def run_refresh(directory, unhealthy_group="none", failing_group="none"):
    """Returns the exit status and the recorded calls.

    Health checks fail once `unhealthy_group` has been refreshed. The instance refresh of `failing_group` fails.
    """
    for name, script in {"aws": AWS_STUB, "sleep": SLEEP_STUB}.items():
        (directory / name).write_text(script)
        (directory / name).chmod(0o755)
    environment = {
        "PATH": f"{directory}:{os.environ['PATH']}",
        "UNHEALTHY_GROUP": unhealthy_group,
        "FAILING_GROUP": failing_group,
    }
    command = [Path(__file__).parents[1] / "drystone-aws", "test", "refresh"]
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, timeout=300, check=False)
    calls = [line.split(" ", 1) for line in (directory / "calls").read_text().splitlines()]
    return result.returncode, calls


def test_refresh_replaces_control_hosts_sequentially_and_then_the_protected_agents(tmp_path):
    exit_status, calls = run_refresh(tmp_path)
    assert exit_status == 0
    assert [call[0] for call in calls] == ["check", "c1", "check", "c2", "check", "c3", "check", "agents"]
    agent_preferences = json.loads(calls[-1][1])
    assert agent_preferences["ScaleInProtectedInstances"] == "Refresh"
    assert agent_preferences["MinHealthyPercentage"] == 100


def test_refresh_stops_if_a_control_host_stays_unhealthy(tmp_path):
    exit_status, calls = run_refresh(tmp_path, unhealthy_group="c2")
    assert exit_status != 0
    assert [call[0] for call in calls if call != ["check"]] == ["c1", "c2"]


def test_refresh_stops_if_an_instance_refresh_fails(tmp_path):
    exit_status, calls = run_refresh(tmp_path, failing_group="c1")
    assert exit_status != 0
    assert [call[0] for call in calls] == ["check", "c1"]
