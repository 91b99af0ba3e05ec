"""The tests share one deployment of examples/complete. `make test-deployment` runs them in a new network namespace."""

import json
import os
import socket
import subprocess
from pathlib import Path

import pytest
from deployment import Deployment
from fleet import Fleet
from helpers import BRIDGE_ADDRESS, check_output, run_command, wait_until

MOTO_PORT = 5000


def pytest_collection_modifyitems(items):
    # test_changes.py must run last, because it resizes and then destroys the shared deployment.
    items.sort(key=lambda item: item.path.name == "test_changes.py")


@pytest.fixture(scope="session")
def package_path():
    return Path(os.environ["DRYSTONE_PACKAGE"])


@pytest.fixture(scope="session")
def package_root(package_path, tmp_path_factory):
    """The directory that contains the extracted package."""
    directory = tmp_path_factory.mktemp("package")
    check_output(run_command("tar", "--extract", "--file", package_path, "--strip-components=1", cwd=directory))
    return directory


@pytest.fixture(scope="session")
def vpc_bridge():
    """Creates the network bridge that simulates the VPC."""
    links = json.loads(check_output(run_command("ip", "--json", "link", "show", "up")))
    assert {link["ifname"] for link in links} == {"lo"}, "run these tests under scripts/with-terraform"
    check_output(run_command("ip", "link", "add", "name", "vpc", "type", "bridge"))
    check_output(run_command("ip", "address", "add", f"{BRIDGE_ADDRESS}/16", "dev", "vpc"))
    # Without a fixed MAC address, a bridge uses that of one of its ports, which changes as hosts are added and removed.
    check_output(run_command("ip", "link", "set", "vpc", "address", "02:00:00:00:00:01", "up"))


def is_moto_listening():
    with socket.socket() as probe:
        return probe.connect_ex((BRIDGE_ADDRESS, MOTO_PORT)) == 0


@pytest.fixture(scope="session")
def deployment(vpc_bridge, package_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("deployment")
    os.environ["AWS_ENDPOINT_URL"] = f"http://{BRIDGE_ADDRESS}:{MOTO_PORT}"

    moto_python = Path(os.environ["DRYSTONE_CACHE"], "moto/bin/python")
    moto_command = [moto_python, Path(__file__).with_name("serve_moto.py"), "-H", BRIDGE_ADDRESS, "-p", str(MOTO_PORT)]
    with open(directory / "moto.log", "w") as log_file:
        moto_process = subprocess.Popen(moto_command, stdout=log_file, stderr=log_file)
    try:
        wait_until("moto is listening", is_moto_listening)
        deployment = Deployment(directory / "terraform", package_path)
        deployment.apply_example()
        yield deployment
    finally:
        moto_process.kill()
        moto_process.wait()


@pytest.fixture(scope="module")
def shared_fleet(deployment, package_root, tmp_path_factory):
    fleet = Fleet(deployment, tmp_path_factory.mktemp("hosts"), package_root)
    try:
        yield fleet
    finally:
        fleet.close()


@pytest.fixture
def fleet(shared_fleet):
    """The shared fleet, with every instance booted. pytest shows the hosts' logs if the test fails."""
    try:
        shared_fleet.boot_new_instances()
        yield shared_fleet
    finally:
        for host in shared_fleet.hosts.values():
            print(host.read_logs()[-4000:])
