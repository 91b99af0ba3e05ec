"""Runs moto_server, with patches for three differences from AWS."""

from moto.autoscaling.models import FakeAutoScalingGroup
from moto.cloudwatch import urls
from moto.server import main
from moto.sqs.models import Queue

original_launch_instances = FakeAutoScalingGroup.replace_autoscaling_group_instances
original_get_attributes = Queue.attributes.fget


def launch_across_zones(group, instance_count, tags):
    """Assigns subnets round-robin, because moto launches every instance in the group's first subnet."""
    zone_identifier = group.vpc_zone_identifier
    for _ in range(instance_count):
        if zone_identifier:
            subnet_ids = zone_identifier.split(",")
            subnet_index = len(group.instance_states) % len(subnet_ids)
            group.vpc_zone_identifier = subnet_ids[subnet_index]
        original_launch_instances(group, 1, tags)
    group.vpc_zone_identifier = zone_identifier


def get_compact_attributes(queue):
    """Removes the spaces that moto adds to a redrive policy, which would appear as a change in every plan."""
    attributes = original_get_attributes(queue)
    if attributes.get("RedrivePolicy"):
        attributes["RedrivePolicy"] = attributes["RedrivePolicy"].replace(" ", "")
    return attributes


FakeAutoScalingGroup.replace_autoscaling_group_instances = launch_across_zones
Queue.attributes = property(get_compact_attributes)
# The AWS provider calls CloudWatch with the CBOR protocol, and moto's own route for that protocol never matches.
urls.url_paths["{0}/service/(?P<service>[^/]+)/operation/(?P<operation>[^/]+)$"] = urls.CloudWatchResponse.dispatch
main()
