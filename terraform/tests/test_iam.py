"""Checks that each IAM role allows exactly the API calls in the Rust source and the scripts that its hosts run."""

import json
import re

import boto3
import botocore.session
import pytest
from botocore import xform_name
from helpers import REPOSITORY_ROOT

# The glob patterns of the source files that call AWS, by the role that runs them.
SOURCE_PATTERNS_BY_ROLE = {
    "agent": ["backup/src/**/*.rs", "packaging/host/fetch-secrets", "terraform/templates/*"],
    "control": ["asg-hook/src/**/*.rs", "packaging/host/*", "terraform/templates/*"],
}

# The API calls that are authorised by an IAM action with a different name.
IAM_ACTION_BY_CALL = {
    "s3:CompleteMultipartUpload": "s3:PutObject",
    "s3:CreateMultipartUpload": "s3:PutObject",
    "s3:DeleteObjects": "s3:DeleteObject",
    "s3:HeadObject": "s3:GetObject",
    "s3:ListObjectsV2": "s3:ListBucket",
    "s3:UploadPart": "s3:PutObject",
    "sqs:DeleteMessageBatch": "sqs:DeleteMessage",
}

# These crates call only emulators, never AWS.
EMULATOR_CRATES = {"local-cloud", "localstack-tests"}


def get_operations(service):
    """Maps the snake_case name of each operation of `service` to `service:OperationName`."""
    operation_names = botocore.session.get_session().get_service_model(service).operation_names
    return {xform_name(name): f"{service}:{name}" for name in operation_names}


def find_sdk_calls(rust_source):
    # An SDK call is a method that is named after its operation and takes no arguments.
    method_names = set(re.findall(r"\.(\w+)\(\)", rust_source))
    services = set(re.findall(r"\baws_sdk_(\w+)", rust_source))
    calls = set()
    for service in services:
        for method_name, call in get_operations(service).items():
            if method_name in method_names:
                calls.add(call)
    return calls


def find_cli_calls(script):
    calls = set()
    for service, subcommand in re.findall(r"\baws (\w+) ([\w-]+)", script):
        if (service, subcommand) == ("s3", "cp"):
            calls.add("s3:GetObject")
        else:
            calls.add(get_operations(service)[subcommand.replace("-", "_")])
    return calls


def find_aws_calls(path):
    if path.suffix == ".rs":
        return find_sdk_calls(path.read_text())
    return find_cli_calls(path.read_text())


def list_source_files(role):
    return {path for pattern in SOURCE_PATTERNS_BY_ROLE[role] for path in REPOSITORY_ROOT.glob(pattern)}


@pytest.mark.parametrize("role", SOURCE_PATTERNS_BY_ROLE)
def test_a_role_allows_exactly_the_calls_in_its_source_files(deployment, role):
    policy = boto3.client("iam").get_role_policy(RoleName=f"{deployment.bucket}-{role}", PolicyName="drystone")
    statements = [statement for statement in policy["PolicyDocument"]["Statement"] if statement["Sid"] != "SsmAgent"]
    allowed_actions = set()
    for statement in statements:
        if statement["Effect"] == "Allow":
            allowed_actions.update(statement["Action"])

    calls = {call for path in list_source_files(role) for call in find_aws_calls(path)}
    required_actions = {IAM_ACTION_BY_CALL.get(call, call) for call in calls}
    assert allowed_actions == required_actions

    for statement in statements:
        is_scoped = "*" not in statement["Resource"] or "Condition" in statement
        is_describe_only = all(":Describe" in action for action in statement["Action"])
        assert is_scoped or is_describe_only, json.dumps(statement)


def test_no_other_source_file_calls_aws():
    manifests = [*REPOSITORY_ROOT.glob("*/Cargo.toml"), *REPOSITORY_ROOT.glob("crates/*/Cargo.toml")]
    production_crates = [manifest.parent for manifest in manifests if manifest.parent.name not in EMULATOR_CRATES]
    rust_files = [path for crate in production_crates for path in crate.glob("src/**/*.rs")]
    files_with_calls = {path for path in rust_files if find_aws_calls(path)}
    assert files_with_calls
    assert files_with_calls <= list_source_files("agent") | list_source_files("control")
