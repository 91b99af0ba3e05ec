"""Prints the licence texts of the crates in the drystone binary. Reads `cargo metadata` output from standard input."""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

JsonObject = dict[str, Any]

LICENCE_FILE_PATTERN = re.compile("licen[cs]e|copying|copyright|notice", re.IGNORECASE)
MISSING_LICENCE_TEXT = "These crates declare their licence, but do not include its text."
SEPARATOR = "=" * 80


def find_linked_packages(metadata: JsonObject) -> list[JsonObject]:
    """Returns the binary's transitive third-party dependencies, excluding build and dev dependencies."""
    packages_by_id = {package["id"]: package for package in metadata["packages"]}
    nodes_by_id = {node["id"]: node for node in metadata["resolve"]["nodes"]}
    pending_ids = [
        member_id for member_id in metadata["workspace_members"] if packages_by_id[member_id]["name"] == "drystone"
    ]
    visited_ids: set[str] = set()
    while pending_ids:
        package_id = pending_ids.pop()
        if package_id in visited_ids:
            continue
        visited_ids.add(package_id)
        for dependency in nodes_by_id[package_id]["deps"]:
            # Cargo reports the kind of a normal dependency as null.
            if any(dependency_kind["kind"] is None for dependency_kind in dependency["dep_kinds"]):
                pending_ids.append(dependency["pkg"])

    linked_packages = [packages_by_id[package_id] for package_id in sorted(visited_ids)]
    # Workspace members have no source.
    return [package for package in linked_packages if package["source"]]


def read_licence_texts(package: JsonObject) -> list[str]:
    """Returns the contents of the licence and notice files in the root directory of `package`."""
    package_directory = Path(package["manifest_path"]).parent
    return [
        path.read_text(errors="replace")
        for path in sorted(package_directory.iterdir())
        if path.is_file() and LICENCE_FILE_PATTERN.match(path.name)
    ]


def main() -> None:
    metadata = json.load(sys.stdin)
    crates_by_licence_text: defaultdict[str, list[str]] = defaultdict(list)
    for package in find_linked_packages(metadata):
        crate_label = f"{package['name']} {package['version']} ({package['license']})"
        licence_texts = read_licence_texts(package) or [MISSING_LICENCE_TEXT]
        for licence_text in licence_texts:
            crates_by_licence_text[licence_text.strip()].append(crate_label)

    for licence_text, crate_labels in crates_by_licence_text.items():
        print(SEPARATOR, *crate_labels, SEPARATOR, licence_text, "", sep="\n")


if __name__ == "__main__":
    main()
