"""Ray's lifecycle: join the cluster at `RAY_ADDRESS`, or start a private instance on loopback."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from boxscore.core.progress import log_message
from boxscore.errors import InputError
from boxscore.runtime import gpu_probe, private_ray
from boxscore.runtime.resources import Node, Resources, add_autoscaler_nodes


def has_ray_address() -> bool:
    return bool(os.environ.get("RAY_ADDRESS"))


def is_ray_running() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def count_local_cpus() -> int:
    """Return the number of CPUs that this process may use, given its affinity and cgroup v1 or v2 quota."""
    import loky

    return loky.cpu_count()


def has_usable_gpu() -> bool:
    """Return whether a test kernel runs on this machine's GPU, or on all GPU nodes if Ray is in use.

    If there is a GPU and the kernel fails, log the reason once. This can start a GPU node.
    """
    if not (has_ray_address() or is_ray_running()):
        return has_gpu_driver() and _run_gpu_probe(ray_job_id=None)
    if not connect_to_ray().gpus:
        return False
    import ray

    return _run_gpu_probe(ray.get_runtime_context().get_job_id())


def has_gpu_driver() -> bool:
    """Return whether an NVIDIA driver is installed, without importing torch."""
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))  # Linux, WSL


def connect_to_ray() -> Resources:
    """Connect to Ray or start it, and return its resources. Call this before importing any Ray module."""
    if not is_ray_running():
        os.environ.update(private_ray.TUNING_ENVIRONMENT)
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        _join_cluster() if has_ray_address() else _start_private_ray()
        with suppress(ValueError, TypeError):  # not the main thread, or not a Python handler
            signal.signal(signal.SIGTERM, sigterm_handler)  # Ray's handler aborts without cleanup
        _silence_ray_logging()
    import ray

    nodes = [Node.from_resources(node["Resources"]) for node in ray.nodes() if node["Alive"]]
    cluster_config_path = Path.home() / private_ray.BOOTSTRAP_CONFIG
    if has_ray_address() and cluster_config_path.exists():
        return add_autoscaler_nodes(nodes, cluster_config_path.read_text())
    return Resources(nodes)


def list_worker_nodes() -> dict[str, str]:
    """Return the address of each live node that has a CPU or a GPU, by node ID."""
    import ray

    return {
        node["NodeID"]: node["NodeManagerAddress"]
        for node in ray.nodes()
        if node["Alive"] and {"CPU", "GPU"} & node["Resources"].keys()
    }


def build_node_selector(node_id: str) -> dict[str, str]:
    """Return the `label_selector` that pins a task or an actor to the node `node_id`."""
    return {"ray.io/node-id": node_id}


def build_worker_selector() -> dict[str, str]:
    """Return the `label_selector` that excludes this process's node if it declares no CPU and no GPU."""
    import ray

    node_id = ray.get_runtime_context().get_node_id()
    return {} if node_id in list_worker_nodes() else build_node_selector(f"!{node_id}")


@contextmanager
def manage_ray_lifecycle() -> Iterator[None]:
    """On exit, shut down Ray and restore the environment, unless Ray was already running on entry."""
    was_running, environment = is_ray_running(), dict(os.environ)
    try:
        yield
    finally:
        if not was_running and "ray" in sys.modules:
            with private_ray.kill_orphaned_agents():
                sys.modules["ray"].shutdown()
            for name in os.environ.keys() - environment.keys():
                del os.environ[name]
            os.environ.update(environment)


@cache
def _run_gpu_probe(ray_job_id: str | None) -> bool:
    if ray_job_id is None:
        reason = gpu_probe.probe_local_gpus()
    else:
        import ray

        gpu_nodes = [node for node in ray.nodes() if node["Alive"] and "GPU" in node["Resources"]]
        reason = gpu_probe.probe_cluster_gpus([build_node_selector(node["NodeID"]) for node in gpu_nodes])
    if reason:
        log_message(f"Using CPUs instead of GPUs: {reason}")
    return not reason


def _join_cluster() -> None:
    scheme, separator, _ = os.environ["RAY_ADDRESS"].partition("://")
    if separator:  # the rest of the URL can contain a password
        raise InputError(
            f"RAY_ADDRESS is a URL ({scheme}://...), but boxscore must run on a node of the cluster. "
            "Submit it with `ray job submit -- python jobs/train_all.py ...` or `jobs/score.py`. "
            "To run on this machine, unset RAY_ADDRESS; `ray job` also reads RAY_API_SERVER_ADDRESS."
        )
    os.environ.setdefault("RAY_TRAIN_ENABLE_STATE_TRACKING", "1")  # lists Train runs in the dashboard
    import ray

    try:
        ray.init(logging_level=logging.ERROR, log_to_driver=False)
    except ConnectionError as error:
        raise InputError(
            f"No Ray cluster answers at RAY_ADDRESS={os.environ['RAY_ADDRESS']}. "
            "Start it, or unset RAY_ADDRESS to run on this machine."
        ) from error
    private_ray.cancel_orphaned_reservations()


def _start_private_ray() -> None:
    private_ray.confine_to_loopback()
    import ray

    with private_ray.disable_metadata_requests() as home_directory:
        ray.init(
            address="local",
            num_cpus=count_local_cpus(),
            num_gpus=None if has_gpu_driver() else 0,
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
            runtime_env={"env_vars": {"HOME": home_directory}},
        )


def _silence_ray_logging() -> None:
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    for name in ("ray", "ray.data", "ray.train"):
        logging.getLogger(name).setLevel(logging.ERROR)
