"""Runs the example's user data and SSM documents on simulated hosts, with the real package."""

import json

import boto3
from helpers import AGENT_GROUP, CONTROL_GROUPS, check_output, run_command, wait_until

LIBEXEC_DIRECTORY = "/opt/drystone/current/libexec"


def run_drystone(fleet, *arguments):
    """Runs the CLI on a control host, which is faster than `drystone-aws cli`."""
    (host,) = fleet.get_hosts(CONTROL_GROUPS[1])
    flags = ["--admin", f"https://{host.address}:7380", "--secrets-file", "/etc/drystone/keys"]
    return host.run_command("/opt/drystone/current/bin/drystone", *arguments, *flags)


def wait_until_healthy(fleet):
    def is_healthy():
        return run_drystone(fleet, "wait", "--hosts=3", "--timeout=20s").returncode == 0

    wait_until("the cluster is healthy", is_healthy)


def is_fully_replicated(fleet):
    status = json.loads(check_output(run_drystone(fleet, "status", "--json")))
    return status["signals"]["whole"]


def run_redis_command(fleet, *command):
    return check_output(fleet.run_drystone_aws("connect", "default", *command)).strip()


def get_current_release(host):
    return host.run_script("realpath /opt/drystone/current")


def get_metric_identities(metrics):
    return sorted((metric["Namespace"], metric["MetricName"], metric["Dimensions"]) for metric in metrics)


def test_the_user_data_passes_shellcheck(deployment):
    for group_name in [AGENT_GROUP, *CONTROL_GROUPS]:
        user_data = deployment.get_user_data(group_name)
        assert check_output(run_command("shellcheck", "-", input=user_data)) == ""


def test_the_user_data_starts_a_cluster_that_serves_through_the_load_balancer(fleet):
    wait_until_healthy(fleet)
    assert run_redis_command(fleet, "set", "greeting", "hello") == "OK"
    assert run_redis_command(fleet, "get", "greeting") == "hello"

    for host in fleet.hosts.values():
        assert host.run_script("stat --format %a /etc/drystone/keys /etc/drystone/zookeeper-password") == "600\n600"
        assert fleet.deployment.get_keys() not in host.read_logs() + "".join(host.read_stub_calls())

    agent = fleet.get_hosts(AGENT_GROUP)[0]
    unauthenticated_result = run_command("redis-cli", "-h", agent.address, "-p", "7379", "get", "greeting")
    assert "NOAUTH" in unauthenticated_result.stdout


def test_control_hosts_publish_the_metrics_that_the_alarms_use(fleet):
    wait_until_healthy(fleet)
    host = fleet.get_hosts(*CONTROL_GROUPS)[0]
    assert "systemctl enable --quiet --now drystone-task@publish-signals.timer" in host.read_stub_calls()

    host.run_script(f"{LIBEXEC_DIRECTORY}/publish-signals")

    cloudwatch = boto3.client("cloudwatch")
    alarm_metrics = get_metric_identities(cloudwatch.describe_alarms()["MetricAlarms"])
    published_metrics = get_metric_identities(cloudwatch.list_metrics(Namespace="Drystone")["Metrics"])
    assert len(alarm_metrics) == 3
    assert published_metrics == alarm_metrics


def test_a_viewer_token_can_discover_every_agent_and_scrape_every_host(fleet):
    wait_until_healthy(fleet)
    ca_file = fleet.operator_host.directory / "ca.pem"
    ca_file.write_text(check_output(fleet.run_drystone_aws("cli", "secrets", "show", "ca")))
    token = check_output(fleet.run_drystone_aws("cli", "secrets", "show", "viewer-token")).strip()
    auth_flags = ["--header", f"authorization: Bearer {token}"]

    def fetch_url(url, *flags):
        curl_command = ["curl", "--silent", "--show-error", "--fail", "--cacert", ca_file]
        return fleet.operator_host.run_command(*curl_command, *flags, url)

    discovery_url = f"{fleet.deployment.settings['admin_url']}/v1/prometheus-targets"
    target_groups = json.loads(check_output(fetch_url(discovery_url, *auth_flags)))
    agent_addresses = sorted(target for group in target_groups for target in group["targets"])
    assert agent_addresses == sorted(f"{host.address}:7385" for host in fleet.get_hosts(AGENT_GROUP))

    controller_addresses = [f"{host.address}:7380" for host in fleet.get_hosts(*CONTROL_GROUPS)]
    for address in agent_addresses + controller_addresses:
        check_output(fetch_url(f"https://{address}/healthz"))
        assert "401" in fetch_url(f"https://{address}/metrics").stderr
        assert "drystone_build_info" in check_output(fetch_url(f"https://{address}/metrics", *auth_flags))


def test_a_detached_volume_is_deleted_only_after_60_runs_find_the_cluster_fully_replicated(fleet):
    wait_until_healthy(fleet)
    deployment = fleet.deployment
    control_host = fleet.get_hosts(*CONTROL_GROUPS)[0]
    run_counts_file = control_host.directory / "run/drystone-spare-volumes"
    deletable_volume = deployment.create_detached_volume()
    retained_volumes = {
        deployment.create_detached_volume({"drystone:keep": ""}),
        deployment.create_detached_volume({"drystone:data-of": "another"}),
    }

    def run_delete_volumes(previous_run_count):
        lines = [f"{volume_id} {previous_run_count}\n" for volume_id in [deletable_volume, *retained_volumes]]
        run_counts_file.write_text("".join(lines))
        control_host.run_script(f"{LIBEXEC_DIRECTORY}/delete-volumes")

    run_delete_volumes(previous_run_count=58)
    assert deletable_volume in deployment.list_volume_ids()

    agent = fleet.get_hosts(AGENT_GROUP)[0]
    agent.run_script("kill -9 $(cat /run/drystone-agent.service.pid)")
    wait_until("the controller detects the agent's failure", lambda: not is_fully_replicated(fleet))
    run_delete_volumes(previous_run_count=59)
    assert deletable_volume in deployment.list_volume_ids()
    assert run_counts_file.read_text() == ""

    agent.run_script("systemctl restart drystone-agent.service")
    wait_until_healthy(fleet)
    run_delete_volumes(previous_run_count=59)
    assert deletable_volume not in deployment.list_volume_ids()
    assert retained_volumes <= deployment.list_volume_ids()


def test_a_replacement_control_host_reuses_the_address_and_the_volume(fleet):
    wait_until_healthy(fleet)
    (failed_host,) = fleet.get_hosts(CONTROL_GROUPS[0])
    failed_host.terminate()
    result = fleet.run_drystone_aws("deploy")
    assert result.returncode != 0
    assert "unsafe to stop another" in result.stderr
    assert fleet.installs == []

    del fleet.hosts[failed_host.instance_id]
    ec2 = boto3.client("ec2")
    volume_id = (failed_host.disks_directory / "sdf").readlink().name
    ec2.detach_volume(VolumeId=volume_id, InstanceId=failed_host.instance_id, Device="/dev/sdf")
    ec2.terminate_instances(InstanceIds=[failed_host.instance_id])
    fleet.boot_new_instances()

    (new_host,) = fleet.get_hosts(CONTROL_GROUPS[0])
    wait_until(
        "the replacement joins the quorum",
        lambda: new_host.run_command(f"{LIBEXEC_DIRECTORY}/check-host").returncode == 0,
    )
    assert new_host.instance_id != failed_host.instance_id
    assert not [call for call in new_host.read_stub_calls() if call.startswith("mkfs")]


def test_a_deploy_installs_in_place_while_each_agent_is_deregistered(fleet):
    wait_until_healthy(fleet)
    assert run_redis_command(fleet, "set", "before", "deploy") == "OK"
    original_releases = {host.instance_id: get_current_release(host) for host in fleet.hosts.values()}

    check_output(fleet.run_drystone_aws("deploy"))

    agent_ids = set(fleet.deployment.list_instance_ids(AGENT_GROUP))
    assert sorted(instance_id for instance_id, _ in fleet.installs) == sorted(original_releases)
    assert not [instance_id for instance_id, target_ids in fleet.installs if instance_id in target_ids]
    assert set(fleet.list_target_ids(fleet.redis_target_group)) == agent_ids
    for host in fleet.hosts.values():
        assert get_current_release(host) != original_releases[host.instance_id]
    status = json.loads(check_output(fleet.run_drystone_aws("cli", "status", "--json")))
    assert [host["restored_bytes"] for host in status["hosts"]] == [0, 0, 0]
    assert run_redis_command(fleet, "get", "before") == "deploy"


def test_a_release_that_fails_its_health_checks_is_rolled_back(fleet):
    host = fleet.get_hosts(AGENT_GROUP)[0]
    original_release = get_current_release(host)
    user_data = fleet.deployment.get_user_data(AGENT_GROUP)
    invalid_user_data = user_data.replace("DRYSTONE_BACKUPS=s3://", "DRYSTONE_BACKUPS=invalid://")

    result = host.run_command("bash", "-c", invalid_user_data, START_ATTEMPTS="2")

    assert result.returncode != 0
    assert "was rolled back" in result.stderr
    assert get_current_release(host) == original_release
    wait_until_healthy(fleet)


def test_a_package_with_a_checksum_mismatch_is_not_installed(fleet):
    host = fleet.get_hosts(AGENT_GROUP)[0]
    original_releases = host.run_script("ls /opt/drystone/releases")
    s3 = boto3.client("s3")
    bucket = fleet.deployment.bucket
    s3.put_object(Bucket=bucket, Key="corrupt/package", Body=b"truncated")
    (staged_package,) = s3.list_objects_v2(Bucket=bucket, Prefix="packages/")["Contents"]
    user_data = fleet.deployment.get_user_data(AGENT_GROUP).replace(staged_package["Key"], "corrupt/package")

    result = host.run_command("bash", "-c", user_data)

    assert result.returncode != 0
    assert "did NOT match" in result.stderr
    assert host.run_script("ls /opt/drystone/releases") == original_releases


def test_hosts_keep_their_keys_when_the_secret_is_invalid(fleet):
    host = fleet.get_hosts(AGENT_GROUP)[0]
    original_keys = fleet.deployment.get_keys()
    secret_arn = fleet.deployment.settings["keys_secret"]
    secrets_manager = boto3.client("secretsmanager")

    secrets_manager.put_secret_value(SecretId=secret_arn, SecretString="short")
    result = host.run_command(f"{LIBEXEC_DIRECTORY}/fetch-secrets")
    secrets_manager.put_secret_value(SecretId=secret_arn, SecretString=original_keys)

    assert result.returncode != 0
    assert host.run_script("cat /etc/drystone/keys") == original_keys


def test_a_rotation_replaces_the_key_on_every_host(fleet):
    old_key = fleet.deployment.get_keys()
    assert "has 1 keys" in fleet.run_drystone_aws("rotate", "retire").stderr

    for step in ["add", "promote", "retire"]:
        check_output(fleet.run_drystone_aws("rotate", step))

    (new_key,) = fleet.deployment.get_keys().split()
    assert new_key != old_key
    assert {host.run_script("cat /etc/drystone/keys") for host in fleet.hosts.values()} == {new_key}
    wait_until(
        "the new password is accepted",
        lambda: fleet.run_drystone_aws("connect", "default", "set", "a", "b").stdout == "OK\n",
    )
