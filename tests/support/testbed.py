"""Ray clusters on `Node`s that share only an S3 server."""

import json
import os
import re
import secrets
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import psutil
import yaml

from support.command import CHECKOUT
from support.hub import create_random_weights, start_model_hub
from support.nodes import BRIDGE_ADDRESS, Node, build_isolated_command, create_bridge
from support.s3 import start_s3_server

TINY = "test_resnet.r160_in1k"
PIPELINE_URL = "s3://bucket/train.yaml"
DASHBOARD_URL = "http://127.0.0.1:8265"
_OBJECT_STORE_BYTES = 300 << 20
_START_COMMAND = ["ray", "start", f"--object-store-memory={_OBJECT_STORE_BYTES}", "--num-gpus=0"]
_START_COMMAND += ["--include-log-monitor=false"]  # it polls files for logs that no driver prints
# A raylet waits for each agent that selects its own port, and exits if a busy machine takes too long.
_START_COMMAND += [
    "--metrics-export-port=8080",
    "--dashboard-agent-grpc-port=8081",
    "--runtime-env-agent-port=8082",
]
# Named as an external provider, since the wheel lacks the defaults that the type `fake_multinode` reads.
_PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
_HEAD_ID = "f" * 51 + "00000"  # the one that Ray's test autoscaler expects


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition is still false after {timeout_seconds} s"
        time.sleep(0.05)
    return result


def wait_for_checkpoint(job, output_directory, timeout_seconds=600):
    """Wait until `job` writes its next checkpoint to `output_directory`."""
    previous_listing = output_directory.list_files("_work/checkpoints")

    def has_new_checkpoint():
        assert job.is_running(), job.wait_for_exit()
        return output_directory.list_files("_work/checkpoints") != previous_listing

    wait_until(has_new_checkpoint, timeout_seconds)


@contextmanager
def open_network():
    """Restart this script in new namespaces, create the nodes' bridge, and yield a temporary directory."""
    if os.getpid() != 1:
        os.execvp("unshare", build_isolated_command(sys.executable, "-u", *sys.argv))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        create_bridge(Path(directory))
        yield Path(directory)


@contextmanager
def open_testbed(directory):
    """Start an S3 server and a model hub with random weights. Call this inside `open_network`."""
    (directory / "s3").mkdir()
    with (
        start_s3_server(directory / "s3", BRIDGE_ADDRESS) as server,
        start_model_hub(create_random_weights(TINY), BRIDGE_ADDRESS) as (hub, downloads),
    ):
        os.environ.update(server.environment)
        yield ClusterTestbed(directory, hub, downloads)


class ClusterTestbed:
    def __init__(self, directory, hub, downloads):
        self.hub, self.downloads, self._directory, self._host_numbers = hub, downloads, directory, count(2)
        self.token = secrets.token_hex(16)
        # Variables that disable telemetry are not inherited, because boxscore must set them itself.
        inherited = ("PYTHON", "AWS_", "OMP_", "GOMP_", "BOXSCORE_CHECKPOINT")
        self._client_environment = {
            name: value for name, value in os.environ.items() if name.startswith(inherited)
        } | hub
        self._client_environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self._ray_environment = self._client_environment | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "off",
            "RAY_health_check_period_ms": "1000",  # to notice a lost node in 20 s and not 65
            "RAY_health_check_timeout_ms": "3000",
            "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "180",  # nine processes start at once
            "REPORTER_UPDATE_INTERVAL_MS": "600000",  # no trial reads the nodes' hardware metrics
            "RAY_worker_niceness": "0",  # all nodes share this machine's cores with the trial itself
            "BOXSCORE_TRAIN_PIPELINE": PIPELINE_URL,
        }

    @cached_property
    def cluster(self):
        """A head without CPUs, and two workers with one each, which start with the first job."""
        head = self.create_ray_node()
        head.run(*_START_COMMAND, "--head", "--num-cpus=0", f"--node-ip-address={head.address}")
        return Cluster(self, head, worker_count=2)

    def start_autoscaling_cluster(self, **node_types):
        """Start a head node whose autoscaler starts the `node_types` as local processes."""
        node_types["ray.head.default"] = {"resources": {"CPU": 0}, "max_workers": 0}
        for node_type in node_types.values():
            node_type |= {"node_config": {}, "min_workers": 0}
            node_type["resources"]["object_store_memory"] = _OBJECT_STORE_BYTES
        provider = {
            "type": "external",
            "module": _PROVIDER,
            "use_node_id_as_ip": True,
            "launch_multiple": True,
        }
        provider |= {"disable_node_updaters": True, "disable_launch_config_check": True}
        cluster_config = {
            "cluster_name": "test",
            "provider": provider | {"head_node_id": _HEAD_ID},
            "auth": {},
        }
        cluster_config |= {
            "head_node_type": "ray.head.default",
            "available_node_types": node_types,
            "max_workers": 8,
        }
        cluster_config |= {"file_mounts": {}, "cluster_synced_files": [], "upscaling_speed": 4}
        cluster_config |= {f"{kind}_commands": [] for kind in ("setup", "head_setup", "worker_setup")}
        cluster_config |= {f"{kind}_start_ray_commands": [] for kind in ("head", "worker")}
        head = self.create_ray_node(cluster_config)
        head.run(
            *(
                *_START_COMMAND,
                "--head",
                "--num-cpus=0",
                "--autoscaling-config=/mnt/ray_bootstrap_config.yaml",
            ),
            RAY_FAKE_CLUSTER="1",
            RAY_enable_autoscaler_v2="1",
            RAY_CLOUD_INSTANCE_ID=_HEAD_ID,
            RAY_OVERRIDE_NODE_ID_FOR_TESTING=_HEAD_ID,
            AUTOSCALER_UPDATE_INTERVAL_S="1",
        )
        wait_until(lambda: "Active:" in head.run("ray", "status"), 60)
        return Cluster(self, head, worker_count=0)

    def create_ray_node(self, cluster_config=None):
        node = Node(next(self._host_numbers), self._directory, self._ray_environment)
        # This file disables cloud metadata requests.
        (node.disk / "ray_bootstrap_config.yaml").write_text(yaml.safe_dump(cluster_config or {}))
        return node

    def create_client_node(self):
        """Create a node on the same network, without Ray's environment variables."""
        return Node(next(self._host_numbers), self._directory, self._client_environment)

    def start_documented_steps(self):
        """Run step 5 of docs/clusters.md on a new client node. The pipeline file must be at `PIPELINE_URL`.

        The commands that need the internet or AWS are replaced with their effects.
        """
        step = (CHECKOUT / "docs/clusters.md").read_text().partition("\n5. ")[2]
        script = step.partition("```sh\n")[2].partition("```")[0]
        script, count = re.subn(r"(?m)^ *(scripts/setup|ray up|ray dashboard) .*\n", "", script)
        assert count == 3, script
        client = self.create_client_node()
        self.cluster.start_missing_nodes()  # `ray up` starts the cluster, with the client's token
        (client.disk / ".ray").mkdir()
        (client.disk / ".ray/auth_token").write_text(self.token)
        client.forward_port(8265, self.cluster.head)  # `ray dashboard`
        return Job(client.start_command("timeout", "900", "bash", "-ec", script))

    def suspend_s3(self, seconds):
        [server] = [child for child in psutil.Process().children() if child.name() == "weed"]
        server.suspend()
        time.sleep(seconds)
        server.resume()


class Cluster:
    def __init__(self, testbed, head, worker_count):
        self.head, self.workers, self._testbed, self._worker_count = head, [], testbed, worker_count

    def start_missing_nodes(self):
        """Start the worker nodes, or replace those that were killed."""
        while len(self.workers) < self._worker_count:
            self.start_worker_node()

    def start_worker_node(self):
        self.workers.append(node := self._testbed.create_ray_node())
        addresses = [f"--address={self.head.address}:6379", f"--node-ip-address={node.address}"]
        node.run(*_START_COMMAND, "--num-cpus=1", *addresses)
        return node

    def submit_job(self, script, *arguments, options=()):
        """Start any missing worker node, then run `script` through `ray job submit`."""
        self.start_missing_nodes()
        submit = ["ray", "job", "submit", f"--address={DASHBOARD_URL}", *options]
        return Job(self.head.start_command(*submit, "--", "python", f"jobs/{script}", *arguments))

    def stop_job(self, submission_id):
        self.head.run("ray", "job", "stop", f"--address={DASHBOARD_URL}", submission_id)

    def kill_node(self, node):
        self.workers.remove(node)
        node.simulate_failure()

    def find_worker_processes(self, prefix):
        """Return `(node, process)` for each worker process whose command line starts with `prefix`."""
        return [(node, process) for node in self.workers for process in node.find_processes(prefix)]

    def list_ray_state(self, kind):
        """Return Ray's records of `kind`: nodes, actors or tasks."""
        return self._get_json(f"/api/v0/{kind}?limit=10000")["data"]["result"]["result"]

    def list_train_runs(self):
        """Return the records that the dashboard's Train page shows."""
        return self._get_json("/api/train/v2/runs/v1")["train_runs"]

    def _get_json(self, path):
        request = Request(DASHBOARD_URL + path, headers={"Authorization": f"Bearer {self._testbed.token}"})
        with self.head.call_in_network(build_opener(ProxyHandler({})).open, request) as response:
            return json.load(response)


class Job:
    def __init__(self, process):
        self._process, self.log = process, ""

    def is_running(self):
        return self._process.poll() is None

    def wait_for_log(self, text):
        for line in self._process.stdout:
            self.log += line
            if text in line:
                return
        raise AssertionError(f"The job exited before it logged {text!r}:\n{self.log}")

    def wait_for_exit(self, status=0):
        """Assert that the job exits with `status`, and return its log."""
        self.log += self._process.stdout.read()
        assert self._process.wait() == status, self.log
        return self.log.partition("Status message:")[0]  # after a failure, Ray repeats the last lines
