"""The undocumented Ray interfaces that boxscore depends on.

Ray has no public option to confine an instance to loopback or to skip its cloud metadata requests.
tests/runtime/test_private_ray.py fails when a Ray release changes any of these interfaces.
"""

import json
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

BOOTSTRAP_CONFIG = "ray_bootstrap_config.yaml"
"""The cluster configuration that `ray up` writes into the head node's home directory."""

TUNING_ENVIRONMENT = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # workers use this environment and do not build another
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # the delay before the end of training is detected
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # an extra process whose signal the loop does not use
    # For 20 s after a node is lost, elastic training still requests it, and waits this long for it.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "10",
    # A task on a lost node fails only when a keepalive ping does, by default after seven minutes. Ray's
    # servers accept one ping per minute.
    "RAY_grpc_client_keepalive_time_ms": "60000",
    "RAY_grpc_client_keepalive_timeout_ms": "30000",
}
"""Applies to every Ray connection. Ray reads these variables on import."""

_LOOPBACK_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_STATE_TIMEOUT_SECONDS = 10
_AUTH_TOKEN = secrets.token_hex(32)  # Ray caches the first token that a process sets


def get_submission_id() -> str | None:
    """Return the id of the `ray job submit` that started this process, without importing Ray."""
    job_config = json.loads(os.environ.get(_JOB_CONFIG_VARIABLE) or "{}")
    return job_config.get("metadata", {}).get("job_submission_id")


def confine_to_loopback() -> None:
    """Make Ray listen on loopback, require a token and send no usage statistics. Call before importing it."""
    os.environ.update(_LOOPBACK_ENVIRONMENT)
    os.environ.setdefault("RAY_AUTH_TOKEN", _AUTH_TOKEN)


@contextmanager
def disable_metadata_requests() -> Iterator[str]:
    """Point `HOME` at a directory with an empty `BOOTSTRAP_CONFIG`, and yield the original `HOME`.

    Without that file, `ray.init` queries the cloud metadata addresses to identify the provider.
    """
    home_directory = str(Path.home())
    with tempfile.TemporaryDirectory(prefix="boxscore-home-") as temporary_home:
        Path(temporary_home, BOOTSTRAP_CONFIG).write_text("{}")
        os.environ["HOME"] = temporary_home
        try:
            yield home_directory
        finally:
            os.environ["HOME"] = home_directory


def cancel_orphaned_reservations() -> None:
    """Release the resources of Train runs whose driver was killed or stopped.

    Ray keeps them reserved for 180 s, during which elastic training waits and Ray Data runs a single task.
    """
    import ray

    with suppress(ValueError, ray.exceptions.RayError):  # no Train run has used this cluster
        state_actor = ray.get_actor("train_v2_state_actor", namespace="_train_state_actor")
        coordinator = ray.get_actor("AutoscalingCoordinator", namespace="AutoscalingCoordinator")
        for run in ray.get(state_actor.get_train_runs.remote(), timeout=_STATE_TIMEOUT_SECONDS).values():
            is_finished = run.status in ("FINISHED", "ERRORED")
            if not is_finished and ray._private.state.actors(run.controller_actor_id).get("State") == "DEAD":
                coordinator.cancel_request.remote(f"train-{run.id}")


@contextmanager
def kill_orphaned_agents() -> Iterator[None]:
    """After a block that shuts down Ray, kill the surviving children of a raylet that this process started.

    `ray.shutdown` kills a raylet that takes over a second to exit, which leaves its agents running.
    """
    import psutil

    agents = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.name() == "raylet":
                agents += child.children(recursive=True)
    yield
    for agent in agents:
        with suppress(psutil.Error):
            agent.kill()
