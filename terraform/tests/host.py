"""A simulated EC2 instance: a set of namespaces with an address on the bridge and overlays of the system directories.

The scripts in `stubs/` replace systemd and the disk utilities.
"""

import itertools
import os
import shutil
import subprocess
from pathlib import Path

from helpers import BRIDGE_ADDRESS, check_output, run_command

STUBS_DIRECTORY = Path(__file__).parent / "stubs"
STUBBED_COMMANDS = ["aws", "blkid", "dnf", "journalctl", "lsblk", "mdadm", "mkfs.xfs", "mount", "sleep"]
MOCK_SERVICES_PORT = 8000
HOST_COUNTER = itertools.count()

# Runs as PID 1 until its standard input is closed. When it exits, the kernel kills the host's other processes.
INIT_SCRIPT = """
set -e
for directory in /etc /opt /var/lib; do
    mount -t overlay overlay -o "lowerdir=$directory,upperdir=$1/upper$directory,workdir=$1/work$directory" "$directory"
done
mount --bind "$1/run" /run
echo ready
read -r
"""


class Host:
    def __init__(self, parent_directory, instance_id, address, zone="us-east-1a", hosts_entry=""):
        host_index = next(HOST_COUNTER)
        self.instance_id = instance_id
        self.address = address
        self.zone = zone
        self.directory = parent_directory / f"{instance_id}-{host_index}"
        self.disks_directory = self.directory / "run/disks"
        self.link_name = f"host{host_index}"
        self.environment = os.environ | {
            "PATH": f"{self.directory}/bin:{os.environ['PATH']}",
            "REAL_PATH": os.environ["PATH"],
            "VOLUMES_DIRECTORY": str(parent_directory),
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://{BRIDGE_ADDRESS}:{MOCK_SERVICES_PORT}",
            "AWS_ENDPOINT_URL_SSM": f"http://{BRIDGE_ADDRESS}:{MOCK_SERVICES_PORT}",
            "XDG_RUNTIME_DIR": "/run",
        }
        self._create_files(hosts_entry)
        self._start_init_process()
        self._connect_to_bridge()

    def _create_files(self, hosts_entry):
        for path in ["work/etc", "work/opt", "work/var/lib", "upper/opt", "bin", "run/disks"]:
            (self.directory / path).mkdir(parents=True)
        for path in ["etc/systemd/system", "etc/profile.d", "var/lib/cloud/data"]:
            (self.directory / "upper" / path).mkdir(parents=True)

        system_files = {
            # The user namespace maps only uid 0, so `drystone` is an alias of root.
            "etc/passwd": "root:x:0:0::/root:/bin/sh\ndrystone:x:0:0::/:/bin/false\n",
            "etc/group": "root:x:0:\ndrystone:x:0:\n",
            "etc/fstab": "",
            "etc/hosts": f"127.0.0.1 localhost\n{self.address} {os.uname().nodename}\n{hosts_entry}\n",
            "var/lib/cloud/data/instance-id": self.instance_id,
        }
        for path, content in system_files.items():
            (self.directory / "upper" / path).write_text(content)

        (self.directory / "bin/systemctl").symlink_to(STUBS_DIRECTORY / "systemctl.py")
        for command in STUBBED_COMMANDS:
            (self.directory / "bin" / command).symlink_to(STUBS_DIRECTORY / "machine")

    def _start_init_process(self):
        unshare_command = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc"]
        command = [*unshare_command, "bash", "-c", INIT_SCRIPT, "init", self.directory]
        self.init_process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.init_process.stdout.readline() == b"ready\n"

    def _connect_to_bridge(self):
        peer_arguments = ["peer", "name", "eth0", "netns", str(self.init_process.pid)]
        check_output(run_command("ip", "link", "add", "name", self.link_name, "type", "veth", *peer_arguments))
        check_output(run_command("ip", "link", "set", self.link_name, "master", "vpc", "up"))
        # The MAC address is derived from the IP address, because an interface keeps both when it changes instance.
        mac_address = "02:00:" + ":".join(f"{int(octet):02x}" for octet in self.address.split("."))
        self.run_script(f"""
            ip link set lo up
            ip address add {self.address}/16 dev eth0
            ip link set eth0 address {mac_address} up
        """)

    def run_command(self, *command, **extra_environment):
        """Runs `command` in the host's namespaces, and returns the completed process."""
        namespace_directory = f"/proc/{self.init_process.pid}/ns"
        nsenter_command = [
            shutil.which("nsenter"),
            f"--net={namespace_directory}/net",
            f"--mount={namespace_directory}/mnt",
            f"--pid={namespace_directory}/pid_for_children",
        ]
        environment = self.environment | extra_environment
        return run_command(*nsenter_command, *command, env=environment, stdin=subprocess.DEVNULL)

    def run_script(self, script):
        """Runs a Bash script on the host, asserts that it succeeded, and returns its stripped standard output."""
        return check_output(self.run_command("bash", "-ec", script)).strip()

    def read_stub_calls(self):
        """Returns the command lines of the stubbed commands that the host has run."""
        return (self.directory / "run/calls").read_text().splitlines()

    def read_logs(self):
        log_files = self.directory.glob("run/*.log")
        return "".join(f"== {self.instance_id} {log_file.name}\n{log_file.read_text()}" for log_file in log_files)

    def terminate(self):
        if self.init_process.poll() is None:
            check_output(run_command("ip", "link", "delete", self.link_name))
            self.init_process.communicate()
