"""Tests the archive from `make dist`, extracted outside the repository."""

import hashlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

PACKAGE_PATH = Path(os.environ["DRYSTONE_PACKAGE"])
REPOSITORY_ROOT = Path(__file__).parents[2]


def run_checked(*command, **options):
    """Asserts that `command` succeeds, and returns its standard output followed by its standard error."""
    result = subprocess.run(command, text=True, capture_output=True, timeout=300, check=False, **options)
    output = result.stdout + result.stderr
    assert result.returncode == 0, output
    return output


@pytest.fixture(scope="module")
def package_root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("path with spaces")
    run_checked("tar", "--extract", "--file", PACKAGE_PATH, "--strip-components=1", cwd=directory)
    return directory


def test_the_checksum_file_matches_the_archive():
    digest = hashlib.sha256(PACKAGE_PATH.read_bytes()).hexdigest()
    assert Path(f"{PACKAGE_PATH}.sha256").read_text() == f"{digest}  {PACKAGE_PATH.name}\n"


def test_dev_runs_without_the_repository_the_cache_or_the_build_tools(package_root, tmp_path):
    script = """
        for hidden_directory; do
            if [[ -d $hidden_directory ]]; then
                mount -t tmpfs none "$hidden_directory"
            fi
        done
        ip link set lo up
        PATH=$PACKAGE_ROOT/bin
        drystone dev --partitions 4 >log 2>&1 &
        until drystone wait --hosts 3 --timeout 10s >/dev/null 2>&1; do kill -0 $!; done
        "$REDIS_CLI" -c -p 7379 set greeting hello
        "$REDIS_CLI" -c -p 7379 get greeting
        drystone verify >/dev/null
    """
    shutil.copy(shutil.which("redis-cli", path=os.defpath), tmp_path)
    hidden_directories = [
        REPOSITORY_ROOT,
        os.environ["DRYSTONE_CACHE"],
        Path.home() / ".cargo",
        Path.home() / ".rustup",
    ]
    environment = {
        "PATH": "/usr/bin:/bin:/usr/sbin",
        "PACKAGE_ROOT": str(package_root),
        "REDIS_CLI": str(tmp_path / "redis-cli"),
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    unshare_command = ["unshare", "--mount", "--net", "--pid", "--kill-child", "--mount-proc"]
    command = [*unshare_command, "bash", "-ec", script, "bash", *hidden_directories]
    assert run_checked(*command, cwd=tmp_path, env=environment) == "OK\nhello\n"


def test_the_binary_requires_only_glibc_from_the_system(package_root):
    ldd_output = run_checked("ldd", package_root / "bin/drystone")
    if not (package_root / "lib/libstdc++.so.6").exists():
        # RocksDB was linked statically, against the system's C++ runtime.
        assert "rocksdb" not in ldd_output
        return
    libraries = re.findall(r"(\S+) => (.*) \(", ldd_output)
    system_libraries = {soname.split(".")[0] for soname, path in libraries if not path.startswith(str(package_root))}
    assert system_libraries <= {"libc", "libdl", "libm", "libpthread", "librt"}


def test_the_archive_includes_the_licences_of_its_dependencies(package_root):
    licence_directory = package_root / "share/licenses"
    assert "\ntokio " in (licence_directory / "rust-crates.txt").read_text()
    assert (licence_directory / "libzookeeper-java/copyright").exists()

    metadata_files = list(licence_directory.glob("*/PACKAGE"))
    shared_libraries = list(package_root.glob("lib/*.so*"))
    assert len(metadata_files) == len(shared_libraries)
    for metadata_file in metadata_files:
        file_count = sum(path.is_file() for path in metadata_file.parent.rglob("*"))
        assert file_count >= 2, f"{metadata_file.parent} contains no licence text"


def test_the_archive_includes_completions_for_bash_zsh_and_fish(package_root):
    bash_completions = package_root / "share/bash-completion/completions/drystone"
    zsh_completions = package_root / "share/zsh/site-functions/_drystone"
    fish_completions = package_root / "share/fish/vendor_completions.d/drystone.fish"
    script = """
        source "$0"
        COMP_WORDS=(drystone sta)
        COMP_CWORD=1
        _drystone drystone sta drystone
        echo $COMPREPLY
    """
    assert run_checked("bash", "-c", script, bash_completions) == "status\n"
    assert zsh_completions.read_text().startswith("#compdef drystone")
    assert "complete -c drystone" in fish_completions.read_text()


def test_systemd_accepts_the_units(package_root, tmp_path):
    (tmp_path / "current").symlink_to(package_root)
    for unit_file in package_root.glob("lib/systemd/system/*"):
        relocated_unit = unit_file.read_text().replace("/opt/drystone", str(tmp_path))
        (tmp_path / unit_file.name).write_text(relocated_unit)
    unit_names = [
        "drystone-agent.service",
        "drystone-controller.service",
        "drystone-zookeeper.service",
        "drystone-task@fetch-secrets.service",
        "drystone-task@fetch-secrets.timer",
    ]
    unit_paths = [tmp_path / unit_name for unit_name in unit_names]
    assert "drystone" not in run_checked("systemd-analyze", "verify", *unit_paths)
