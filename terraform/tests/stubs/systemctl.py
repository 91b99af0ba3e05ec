#!/usr/bin/env python3
"""A systemctl stub that records every call. `restart` runs the unit's ExecStart with its EnvironmentFile."""

import configparser
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path


def stop_process(pid_file):
    """Sends SIGTERM to the process in `pid_file`, if any, and waits until it has exited."""
    try:
        pid = int(pid_file.read_text())
        os.kill(pid, signal.SIGTERM)
        while "State:\tZ" not in Path(f"/proc/{pid}/status").read_text():
            time.sleep(0.05)
    except (FileNotFoundError, ProcessLookupError):
        pass


def restart_unit(unit_name):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read_string(Path("/etc/systemd/system", unit_name).read_text())
    service = unit["Service"]

    environment = dict(os.environ)
    if "EnvironmentFile" in service:
        for line in Path(service["EnvironmentFile"]).read_text().splitlines():
            name, value = line.split("=", 1)
            environment[name] = value
    if "StateDirectory" in service:
        Path("/var/lib", service["StateDirectory"]).mkdir(exist_ok=True)

    pid_file = Path("/run", f"{unit_name}.pid")
    stop_process(pid_file)
    with open(f"/run/{unit_name}.log", "a") as log_file:
        process = subprocess.Popen(shlex.split(service["ExecStart"]), env=environment, stdout=log_file, stderr=log_file)
    pid_file.write_text(str(process.pid))


with open("/run/calls", "a") as calls_file:
    print("systemctl", *sys.argv[1:], file=calls_file)
if sys.argv[1] == "restart":
    restart_unit(sys.argv[2])
