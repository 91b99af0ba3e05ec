"""Tests the local cloud with boto3, so that its wire format is checked by a parser other than the Rust SDK's."""

import os
from collections.abc import Callable
from typing import Any

import boto3
from botocore.exceptions import ClientError
from cluster import JsonObject, is_settled, wait_until

GROUP_NAME = "drystone-dev"

autoscaling = boto3.client("autoscaling", endpoint_url=os.environ["CLOUD"])
ec2 = boto3.client("ec2", endpoint_url=os.environ["CLOUD"])


def describe_group() -> JsonObject:
    (group,) = autoscaling.describe_auto_scaling_groups(AutoScalingGroupNames=[GROUP_NAME])["AutoScalingGroups"]
    return group


def get_instance_ids() -> set[str]:
    return {instance["InstanceId"] for instance in describe_group()["Instances"]}


def capture_error(api_method: Callable[..., Any], **parameters: Any) -> str:
    """Asserts that `api_method` fails for `parameters`, and returns the error as `CODE: MESSAGE`."""
    try:
        api_method(**parameters)
    except ClientError as error:
        return "{Code}: {Message}".format(**error.response["Error"])
    raise AssertionError(f"expected {api_method.__name__} to raise ClientError for {parameters}")


def check_group_description(group: JsonObject) -> None:
    assert group["DesiredCapacity"] == 3
    assert [instance["AvailabilityZone"] for instance in group["Instances"]] == group["AvailabilityZones"]
    for instance in group["Instances"]:
        assert instance["LifecycleState"] == "InService"
        assert instance["ProtectedFromScaleIn"]
    assert autoscaling.describe_auto_scaling_groups(AutoScalingGroupNames=["other"])["AutoScalingGroups"] == []
    assert len(autoscaling.describe_lifecycle_hooks(AutoScalingGroupName=GROUP_NAME)["LifecycleHooks"]) == 2


def check_instance_descriptions(first_instance_id: str) -> None:
    paginator = autoscaling.get_paginator("describe_auto_scaling_instances")
    pages = paginator.paginate(PaginationConfig={"PageSize": 2})
    assert [len(page["AutoScalingInstances"]) for page in pages] == [2, 1]

    (reservation,) = ec2.describe_instances(InstanceIds=[first_instance_id])["Reservations"]
    assert reservation["Instances"][0]["Placement"]["AvailabilityZone"] == "us-east-1a"
    assert ec2.describe_instances(Filters=[{"Name": "instance-id", "Values": ["i-0"]}])["Reservations"] == []


def check_errors(instance_id: str) -> None:
    # The error response quotes this id, so it parses only if the XML is escaped.
    error = capture_error(ec2.describe_instances, InstanceIds=["i-<0>&"])
    assert error.startswith("InvalidInstanceID.NotFound")
    error = capture_error(autoscaling.set_desired_capacity, AutoScalingGroupName="other", DesiredCapacity=1)
    assert "not found" in error
    error = capture_error(autoscaling.set_desired_capacity, AutoScalingGroupName=GROUP_NAME, DesiredCapacity=-1)
    assert "DesiredCapacity" in error

    completed_action = {
        "AutoScalingGroupName": GROUP_NAME,
        "LifecycleHookName": "drystone-launch",
        "InstanceId": instance_id,
    }
    expected_error = f"ValidationError: No active Lifecycle Action found with instance ID {instance_id}"
    error = capture_error(autoscaling.complete_lifecycle_action, **completed_action, LifecycleActionResult="CONTINUE")
    assert error == expected_error
    error = capture_error(autoscaling.record_lifecycle_action_heartbeat, **completed_action)
    assert error == expected_error


def check_protection_is_restored(first_instance_id: str) -> None:
    autoscaling.set_instance_protection(
        AutoScalingGroupName=GROUP_NAME, InstanceIds=[first_instance_id], ProtectedFromScaleIn=False
    )
    wait_until(
        f"the controller has restored the scale-in protection of {first_instance_id}",
        lambda: describe_group()["Instances"][0]["ProtectedFromScaleIn"],
    )


def check_unhealthy_instance_is_replaced(instance_id: str) -> None:
    autoscaling.set_instance_health(InstanceId=instance_id, HealthStatus="Unhealthy")
    wait_until(f"{instance_id} is replaced", lambda: instance_id not in get_instance_ids() and is_settled(3))


def check_scale_out_and_in(instance_id: str) -> None:
    """Adds a fourth instance, and then terminates `instance_id` without a replacement."""
    autoscaling.update_auto_scaling_group(AutoScalingGroupName=GROUP_NAME, DesiredCapacity=4)
    wait_until("the cluster has settled with 4 hosts", lambda: is_settled(4))
    autoscaling.terminate_instance_in_auto_scaling_group(InstanceId=instance_id, ShouldDecrementDesiredCapacity=True)
    wait_until(f"{instance_id} is terminated", lambda: instance_id not in get_instance_ids() and is_settled(3))


def main() -> None:
    group = describe_group()
    first_instance_id, second_instance_id, _ = (instance["InstanceId"] for instance in group["Instances"])
    check_group_description(group)
    check_instance_descriptions(first_instance_id)
    check_errors(first_instance_id)
    check_protection_is_restored(first_instance_id)
    check_unhealthy_instance_is_replaced(first_instance_id)
    check_scale_out_and_in(second_instance_id)


if __name__ == "__main__":
    main()
