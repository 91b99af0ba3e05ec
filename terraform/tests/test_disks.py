"""Tests `mount-data` on instance store, which examples/complete does not use."""

import shutil

import pytest
from helpers import REPOSITORY_ROOT
from host import Host


@pytest.fixture
def host(vpc_bridge, tmp_path):
    shutil.copytree(REPOSITORY_ROOT / "packaging/host", tmp_path / "libexec")
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/host.env").write_text("DISK=instance-store\n")
    host = Host(tmp_path, "i-1", "10.0.2.1")
    yield host
    host.terminate()


@pytest.mark.parametrize(
    ("device_names", "expected_calls"),
    [
        (["nvme1n1"], ["mkfs.xfs -q /dev/nvme1n1"]),
        (
            ["nvme1n1", "nvme2n1"],
            [
                "mdadm --create /dev/md/drystone --run --level 0 --raid-devices 2 /dev/nvme1n1 /dev/nvme2n1",
                "mkfs.xfs -q /dev/md/drystone",
            ],
        ),
    ],
)
def test_instance_store_is_striped_and_formatted_once(host, tmp_path, device_names, expected_calls):
    for device_name in device_names:
        (host.disks_directory / device_name).mkdir()
    mount_script = tmp_path / "libexec/mount-data"

    content_after_remount = host.run_script(f"""
        {mount_script}
        cd /var/lib
        echo preserved >drystone/data
        umount drystone
        {mount_script}
        cat drystone/data
    """)

    assert content_after_remount
    assert [call for call in host.read_stub_calls() if call.startswith(("mdadm", "mkfs"))] == expected_calls
    assert host.run_script("grep --count drystone /etc/fstab") == "1"


def test_a_host_without_instance_store_does_not_use_its_root_disk(host, tmp_path):
    result = host.run_command(tmp_path / "libexec/mount-data")
    assert result.returncode != 0
    assert "no NVMe instance store" in result.stderr
