"""Asks the scheduler of Ray's autoscaler what it would launch under our cluster files.

Ray's `AutoscalingCluster` would run the whole autoscaler, but it first ends every Ray on the
machine.
"""

import copy
from pathlib import Path

import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.utils import ResourceRequestUtil
from ray.core.generated.common_pb2 import LabelSelectorOperator

ROOT = Path(__file__).parents[2]
CLUSTER = yaml.safe_load((ROOT / "cluster.yaml").read_text())
JOB = yaml.safe_load((ROOT / "rayjob.yaml").read_text())["spec"]
ON_KUBERNETES = _derive_autoscaling_config_from_ray_cr(
    {"metadata": {"name": "a", "namespace": "b"}, "spec": JOB["rayClusterSpec"]}
)


def request(resources, labels):
    """A waiting task, as the autoscaler sees it."""
    constraints = []
    for name, rule in labels.items():
        operator = "LABEL_OPERATOR_NOT_IN" if rule.startswith("!") else "LABEL_OPERATOR_IN"
        values = rule.removeprefix("!").removeprefix("in(").removesuffix(")").split(",")
        constraints.append((name, LabelSelectorOperator.Value(operator), values))
    return ResourceRequestUtil.make(resources, label_selectors=[constraints] if labels else None)


def launches(config, requests):
    """How many nodes of each type an empty cluster launches for these requests."""
    config = AutoscalingConfig(copy.deepcopy(config), skip_content_hash=True)
    types = config.get_node_type_configs()
    del types[config.get_head_node_type()]
    reply = ResourceDemandScheduler().schedule(
        SchedulingRequest(
            disable_launch_config_check=True,
            node_type_configs=types,
            resource_requests=ResourceRequestUtil.group_by_count(requests),
        )
    )
    return {launch.instance_type: launch.count for launch in reply.to_launch}
