"""Applies examples/complete to moto, and queries the resulting resources."""

import base64
import json
import os
import shutil

import boto3
from helpers import AGENT_GROUP, REPOSITORY_ROOT, check_output, run_command


class Deployment:
    def __init__(self, directory, package_path):
        ignored_files = shutil.ignore_patterns(".terraform*", "*.tfstate*")
        shutil.copytree(REPOSITORY_ROOT / "terraform", directory, ignore=ignored_files)
        self.example_directory = directory / "examples/complete"
        self.variables = {"package": str(package_path)}
        self.initial_secrets = set()
        # The module rejects the default AMI if the package requires a glibc newer than 2.34.
        glibc_minor_version = int(package_path.name.split("glibc2.")[1].split(".")[0])
        if glibc_minor_version > 34:
            self.variables["ami"] = boto3.client("ec2").describe_images()["Images"][0]["ImageId"]
        self.override_input("partitions", 8)
        check_output(run_command("tofu", "get", cwd=self.example_directory))

    def override_input(self, name, value):
        """Sets a module input that the example does not expose as a variable."""
        override_file = self.example_directory / f"{name}_override.tf"
        override_file.write_text(f'module "drystone" {{\n  {name} = {value}\n}}\n')

    def run_tofu(self, subcommand, *arguments):
        environment = os.environ | {f"TF_VAR_{name}": str(value) for name, value in self.variables.items()}
        return run_command("tofu", subcommand, "-no-color", *arguments, cwd=self.example_directory, env=environment)

    def apply_example(self):
        # The provider spends most of an apply waiting, so high parallelism shortens it.
        check_output(self.run_tofu("apply", "-auto-approve", "-parallelism=40"))
        secrets_manager = boto3.client("secretsmanager")
        secrets = secrets_manager.list_secrets()["SecretList"]
        self.initial_secrets = {
            secrets_manager.get_secret_value(SecretId=secret["ARN"])["SecretString"] for secret in secrets
        }

    def plan_changes(self):
        """Saves a plan to the file `plan`, and returns its changes to managed resources."""
        check_output(self.run_tofu("plan", "-out=plan"))
        plan = json.loads(check_output(self.run_tofu("show", "-json", "plan")))
        return [
            resource
            for resource in plan["resource_changes"]
            if resource["mode"] == "managed" and resource["change"]["actions"] != ["no-op"]
        ]

    def read_state(self):
        return (self.example_directory / "terraform.tfstate").read_text()

    def list_managed_resources(self):
        state = json.loads(self.read_state())
        return [resource for resource in state["resources"] if resource["mode"] == "managed"]

    @property
    def settings(self):
        """The SSM parameter that `drystone-aws` reads."""
        parameter = boto3.client("ssm").get_parameter(Name="/drystone/example")["Parameter"]
        return json.loads(parameter["Value"])

    @property
    def bucket(self):
        return self.settings["backups_url"].split("/")[2]

    def get_keys(self):
        return boto3.client("secretsmanager").get_secret_value(SecretId=self.settings["keys_secret"])["SecretString"]

    def describe_group(self, group_name):
        response = boto3.client("autoscaling").describe_auto_scaling_groups(AutoScalingGroupNames=[group_name])
        return response["AutoScalingGroups"][0]

    def list_instance_ids(self, group_name):
        return [instance["InstanceId"] for instance in self.describe_group(group_name)["Instances"]]

    def get_launch_template(self, group_name):
        ec2 = boto3.client("ec2")
        response = ec2.describe_launch_template_versions(LaunchTemplateName=group_name, Versions=["$Latest"])
        return response["LaunchTemplateVersions"][0]["LaunchTemplateData"]

    def get_user_data(self, group_name):
        return base64.b64decode(self.get_launch_template(group_name)["UserData"]).decode()

    def create_detached_volume(self, tag_overrides=None):
        """Creates a volume tagged like a terminated agent's data volume, with `tag_overrides`. Returns its id."""
        specifications = self.get_launch_template(AGENT_GROUP)["TagSpecifications"]
        (template_tags,) = [entry["Tags"] for entry in specifications if entry["ResourceType"] == "volume"]
        tags = {tag["Key"]: tag["Value"] for tag in template_tags}
        tags.update(tag_overrides or {})
        tag_list = [{"Key": key, "Value": value} for key, value in tags.items()]
        volume = boto3.client("ec2").create_volume(
            AvailabilityZone="us-east-1a", Size=1, TagSpecifications=[{"ResourceType": "volume", "Tags": tag_list}]
        )
        return volume["VolumeId"]

    def list_volume_ids(self):
        return {volume["VolumeId"] for volume in boto3.client("ec2").describe_volumes()["Volumes"]}
