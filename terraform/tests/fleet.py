"""Simulates what moto records but does not execute: instance boot and metadata, SSM commands and the load balancer."""

import contextlib
import json
import os
import socket
import socketserver
import threading
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
from helpers import AGENT_GROUP, BRIDGE_ADDRESS, CONTROL_GROUPS, check_output
from host import MOCK_SERVICES_PORT, Host


class Fleet:
    def __init__(self, deployment, directory, package_root):
        self.deployment = deployment
        self.directory = directory
        self.package_root = package_root
        self.hosts = {}
        self.invocations_by_command_id = {}
        # For each install through SSM: the instance id, and the load balancer's Redis targets at that time.
        self.installs = []
        self.ssm = boto3.client("ssm")
        self.elb = boto3.client("elbv2")
        self.ec2 = boto3.client("ec2")

        settings = deployment.settings
        self.redis_target_group = settings["target_group"]
        hosts_entry = f"{BRIDGE_ADDRESS} {settings['redis_host']}"
        self.operator_host = Host(directory, "operator", "10.0.0.3", hosts_entry=hosts_entry)

        self.servers = [ThreadingHTTPServer((BRIDGE_ADDRESS, MOCK_SERVICES_PORT), MockServicesHandler)]
        load_balancer_arn = self.elb.describe_load_balancers()["LoadBalancers"][0]["LoadBalancerArn"]
        for listener in self.elb.describe_listeners(LoadBalancerArn=load_balancer_arn)["Listeners"]:
            server = socketserver.ThreadingTCPServer((BRIDGE_ADDRESS, listener["Port"]), LoadBalancerHandler)
            server.target_group_arn = listener["DefaultActions"][0]["TargetGroupArn"]
            self.servers.append(server)
        for server in self.servers:
            server.fleet = self
            server.daemon_threads = True
            threading.Thread(target=server.serve_forever, daemon=True).start()

    def boot_new_instances(self):
        """Creates a host for every instance that has none, and runs the new hosts' user data concurrently."""
        new_hosts = []
        user_data_scripts = []
        for group_name in [*CONTROL_GROUPS, AGENT_GROUP]:
            for index, instance in enumerate(self.deployment.describe_group(group_name)["Instances"]):
                instance_id = instance["InstanceId"]
                if instance_id in self.hosts:
                    continue
                if group_name == AGENT_GROUP:
                    host = Host(self.directory, instance_id, f"10.0.1.{index + 10}", instance["AvailabilityZone"])
                    (host.disks_directory / "sdf").mkdir()
                else:
                    host = Host(self.directory, instance_id, self.get_control_address(group_name))
                self.hosts[instance_id] = host
                new_hosts.append(host)
                user_data_scripts.append(self.deployment.get_user_data(group_name))

        def run_user_data(host, script):
            check_output(host.run_command("bash", "-c", script))

        with ThreadPoolExecutor() as executor:
            list(executor.map(run_user_data, new_hosts, user_data_scripts))

    def get_control_address(self, group_name):
        template = self.deployment.get_launch_template(group_name)
        interface_id = template["NetworkInterfaces"][0]["NetworkInterfaceId"]
        (interface,) = self.ec2.describe_network_interfaces(NetworkInterfaceIds=[interface_id])["NetworkInterfaces"]
        return interface["PrivateIpAddress"]

    def get_hosts(self, *group_names):
        return [
            self.hosts[instance_id]
            for group_name in group_names
            for instance_id in self.deployment.list_instance_ids(group_name)
        ]

    def run_drystone_aws(self, *arguments):
        return self.operator_host.run_command(self.package_root / "bin/drystone-aws", "example", *arguments)

    def list_target_ids(self, target_group_arn):
        descriptions = self.elb.describe_target_health(TargetGroupArn=target_group_arn)["TargetHealthDescriptions"]
        return [description["Target"]["Id"] for description in descriptions]

    def send_command(self, request):
        """Implements SSM's SendCommand synchronously, and stores the results for ListCommandInvocations."""
        document = json.loads(self.ssm.get_document(Name=request["DocumentName"], DocumentFormat="JSON")["Content"])
        is_install_document = "parameters" not in document
        script = "\n".join(document["mainSteps"][0]["inputs"]["runCommand"])
        for name, (value,) in request.get("Parameters", {}).items():
            assert value in document["parameters"][name]["allowedValues"]
            script = script.replace(f"{{{{ {name} }}}}", value)

        def run_on_instance(instance_id):
            if is_install_document:
                self.installs.append((instance_id, self.list_target_ids(self.redis_target_group)))
            result = self.hosts[instance_id].run_command("bash", "-c", script)
            status = "Success" if result.returncode == 0 else "Failed"
            return {"InstanceId": instance_id, "Status": status, "CommandPlugins": [{"Output": result.stderr}]}

        command_id = str(uuid.uuid4())
        with ThreadPoolExecutor() as executor:
            self.invocations_by_command_id[command_id] = list(executor.map(run_on_instance, request["InstanceIds"]))
        return {"Command": {"CommandId": command_id}}

    def close(self):
        for host in [self.operator_host, *self.hosts.values()]:
            host.terminate()
        for server in self.servers:
            server.shutdown()
            server.server_close()


class MockServicesHandler(BaseHTTPRequestHandler):
    """Serves instance metadata (PUT and GET) and SSM (POST)."""

    def write_response(self, status, body, extra_headers=None):
        self.send_response(status)
        self.send_header("content-length", len(body))
        for name, value in (extra_headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_PUT(self):
        self.write_response(200, b"token", {"x-aws-ec2-metadata-token-ttl-seconds": 21600})

    def do_GET(self):
        client_ip = self.client_address[0]
        host = next(host for host in self.server.fleet.hosts.values() if host.address == client_ip)
        metadata = {
            "instance-id": host.instance_id,
            "local-ipv4": host.address,
            "placement/availability-zone": host.zone,
        }
        value = metadata.get(self.path.removeprefix("/latest/meta-data/"), "")
        self.write_response(200 if value else 404, value.encode())

    def do_POST(self):
        fleet = self.server.fleet
        body = self.rfile.read(int(self.headers["content-length"]))
        match self.headers["x-amz-target"].removeprefix("AmazonSSM."):
            case "SendCommand":
                response = fleet.send_command(json.loads(body))
            case "ListCommandInvocations":
                command_id = json.loads(body)["CommandId"]
                response = {"CommandInvocations": fleet.invocations_by_command_id[command_id]}
            case _:
                moto_request = urllib.request.Request(os.environ["AWS_ENDPOINT_URL"], body, dict(self.headers))
                response = json.load(urllib.request.urlopen(moto_request))
        self.write_response(200, json.dumps(response).encode())

    def log_message(self, *_):
        pass


class LoadBalancerHandler(socketserver.BaseRequestHandler):
    """Proxies a connection to the first of the listener's targets that accepts it."""

    def handle(self):
        fleet = self.server.fleet
        target_group_arn = self.server.target_group_arn
        port = fleet.elb.describe_target_groups(TargetGroupArns=[target_group_arn])["TargetGroups"][0]["Port"]
        for instance_id in fleet.list_target_ids(target_group_arn):
            try:
                target_socket = socket.create_connection((fleet.hosts[instance_id].address, port), timeout=2)
            except (KeyError, OSError):
                continue
            with target_socket:
                target_socket.settimeout(None)
                threading.Thread(target=copy_stream, args=(self.request, target_socket), daemon=True).start()
                copy_stream(target_socket, self.request)
            return


def copy_stream(source, destination):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            destination.sendall(data)
        destination.shutdown(socket.SHUT_WR)
