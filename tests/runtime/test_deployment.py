"""The files that deploy a cluster on AWS and on Kubernetes."""

import shlex

import yaml
from support.command import CHECKOUT

from boxscore.runtime.private_ray import BOOTSTRAP_CONFIG
from boxscore.runtime.resources import Node, add_autoscaler_nodes

CLUSTER_CONFIG = (CHECKOUT / "cluster.yaml").read_text()
RAY_JOB, CONFIG_MAP, *_ = yaml.safe_load_all((CHECKOUT / "deploy/rayjob.yaml").read_text())
RAY_CLUSTER = RAY_JOB["spec"]["rayClusterSpec"]


def test_cluster_yaml_matches_the_ray_schema():
    from ray.autoscaler._private.util import prepare_config, validate_config

    validate_config(prepare_config(yaml.safe_load(CLUSTER_CONFIG)))


def test_cluster_yaml_restricts_access_and_scales_from_zero():
    config = yaml.safe_load(CLUSTER_CONFIG)
    stack = yaml.safe_load((CHECKOUT / "cluster-access.yaml").read_text())["Resources"]
    profiles = {part["Properties"].get("InstanceProfileName") for part in stack.values()}
    for group in config["available_node_types"].values():
        assert group.get("min_workers", 0) == 0
        assert group["node_config"]["SecurityGroupIds"]
        assert group["node_config"]["IamInstanceProfile"]["Name"] in profiles
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert "RAY_AUTH_MODE=token" in "".join(config["setup_commands"])
    [ssh] = stack["Nodes"]["Properties"]["SecurityGroupIngress"]
    assert (ssh["FromPort"], ssh["ToPort"], ssh["CidrIp"]) == (22, 22, {"Fn::Sub": "${YourAddress}/32"})
    for statement in stack["Buckets"]["Properties"]["PolicyDocument"]["Statement"]:
        if "Fn::If" in statement:  # access to an optional KMS key
            assert statement["Fn::If"][1]["Resource"] in ({"Ref": "DataKey"}, {"Ref": "ResultsKey"})
        else:
            assert all("Bucket}" in resource["Fn::Sub"] for resource in statement["Resource"])


def test_planning_on_kubernetes_counts_the_pods_of_the_worker_groups():
    expected_nodes = []
    for group in RAY_CLUSTER["workerGroupSpecs"]:
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        expected_nodes += [Node(limits["cpu"], limits.get("nvidia.com/gpu", 0))] * group["maxReplicas"]
    assert add_autoscaler_nodes([Node(0)], CONFIG_MAP["data"][BOOTSTRAP_CONFIG]).startable == expected_nodes


def test_the_image_has_the_versions_and_files_that_the_ray_job_needs():
    dockerfile = (CHECKOUT / "deploy/Dockerfile").read_text()
    assert f"FROM python:{(CHECKOUT / '.python-version').read_text().strip()}-" in dockerfile
    assert f"ray=={RAY_CLUSTER['rayVersion']}" in (CHECKOUT / "requirements.lock").read_text().split()
    copied_paths = [
        path for line in dockerfile.splitlines() if line.startswith("COPY") for path in line.split()[1:-1]
    ]
    assert all((CHECKOUT / path).exists() for path in copied_paths)
    script = shlex.split(RAY_JOB["spec"]["entrypoint"])[1]
    assert (CHECKOUT / script).is_file()
    assert script.partition("/")[0] in copied_paths
