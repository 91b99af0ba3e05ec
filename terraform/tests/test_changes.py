"""Tests later applies and the destroy. The tests share state, and run in the order of a cluster's lifecycle."""

import shutil

import boto3
from helpers import AGENT_GROUP, CONTROL_GROUPS, check_output, run_command

# moto reports these resource types inaccurately, so every plan shows changes to them.
TYPES_WITH_SPURIOUS_CHANGES = {"aws_autoscaling_group", "aws_autoscaling_lifecycle_hook", "aws_launch_template"}


def get_address(resource):
    return f"{resource['module']}.{resource['type']}.{resource['name']}"


def list_resource_ids(deployment):
    return {
        (resource["type"], instance["attributes"]["id"])
        for resource in deployment.list_managed_resources()
        for instance in resource["instances"]
    }


def test_the_destroy_guard_depends_on_every_other_resource_in_the_module(deployment):
    resources = deployment.list_managed_resources()
    module_resources = {get_address(resource): resource for resource in resources if "module" in resource}
    (guard,) = module_resources.pop("module.drystone.terraform_data.guard")["instances"]
    assert module_resources.keys() - set(guard["dependencies"]) == set()


def test_no_secret_is_in_the_state_or_the_user_data(deployment):
    user_data = "".join(deployment.get_user_data(group_name) for group_name in [AGENT_GROUP, *CONTROL_GROUPS])
    exposed_text = deployment.read_state() + user_data
    assert len(deployment.initial_secrets) == 2
    assert not [secret for secret in deployment.initial_secrets if secret in exposed_text]


def test_an_apply_preserves_an_external_resize_and_a_key_rotation(deployment):
    boto3.client("autoscaling").set_desired_capacity(AutoScalingGroupName=AGENT_GROUP, DesiredCapacity=9)
    boto3.client("secretsmanager").put_secret_value(SecretId=deployment.settings["keys_secret"], SecretString="r" * 40)

    changed_resources = deployment.plan_changes()

    assert {resource["type"] for resource in changed_resources} <= TYPES_WITH_SPURIOUS_CHANGES
    (group_change,) = [resource["change"] for resource in changed_resources if resource["name"] == "agents"]
    assert group_change["actions"] == ["update"]
    assert group_change["after"]["desired_capacity"] == 9


def test_changing_size_hook_timeout_ami_and_package_replaces_only_the_package(deployment, package_path, tmp_path):
    modified_package_path = shutil.copy(package_path, tmp_path)
    with open(modified_package_path, "ab") as package_file:
        package_file.write(b"\0")
    deployment.override_input("hook_timeout_seconds", 1800)
    deployment.variables |= {
        "size": 6,
        "package": modified_package_path,
        "ami": boto3.client("ec2").describe_images()["Images"][1]["ImageId"],
    }
    original_keys = deployment.get_keys()

    changed_resources = deployment.plan_changes()
    replaced_names = [resource["name"] for resource in changed_resources if resource["change"]["actions"] != ["update"]]
    assert replaced_names == ["package"]
    check_output(deployment.run_tofu("apply", "-parallelism=40", "plan"))

    hooks = boto3.client("autoscaling").describe_lifecycle_hooks(AutoScalingGroupName=AGENT_GROUP)["LifecycleHooks"]
    assert [hook["HeartbeatTimeout"] for hook in hooks] == [1800, 1800]
    assert deployment.describe_group(AGENT_GROUP)["DesiredCapacity"] == 6
    assert deployment.get_launch_template(AGENT_GROUP)["ImageId"] == deployment.variables["ami"]
    assert deployment.get_keys() == original_keys


def test_destroy_removes_nothing_until_the_cluster_is_decommissioned(deployment):
    original_resource_ids = list_resource_ids(deployment)

    result = deployment.run_tofu("destroy", "-auto-approve", "-refresh=false")

    assert result.returncode != 0
    assert "is not decommissioned" in result.stdout
    assert list_resource_ids(deployment) == original_resource_ids


def test_destroy_retains_the_bucket_and_deletes_the_volumes(deployment):
    s3 = boto3.client("s3")
    bucket = deployment.bucket
    s3.put_object(Bucket=bucket, Key="backups/decommissioned")
    deletable_volume = deployment.create_detached_volume()
    retained_volume = deployment.create_detached_volume({"drystone:keep": ""})
    # The controller removes scale-in protection on decommission. moto would ignore the provider's own, later call.
    instance_ids = deployment.list_instance_ids(AGENT_GROUP)
    boto3.client("autoscaling").set_instance_protection(
        AutoScalingGroupName=AGENT_GROUP, InstanceIds=instance_ids, ProtectedFromScaleIn=False
    )
    # Remove the SQS resources from the state, because the provider polls for minutes to confirm their deletion.
    resources = deployment.list_managed_resources()
    sqs_addresses = [get_address(resource) for resource in resources if "sqs" in resource["type"]]
    check_output(run_command("tofu", "state", "rm", *sqs_addresses, cwd=deployment.example_directory))

    check_output(deployment.run_tofu("destroy", "-auto-approve", "-parallelism=40"))

    assert deployment.list_managed_resources() == []
    assert deployment.list_volume_ids() & {deletable_volume, retained_volume} == {retained_volume}
    assert s3.head_object(Bucket=bucket, Key="backups/decommissioned")["ContentLength"] == 0
