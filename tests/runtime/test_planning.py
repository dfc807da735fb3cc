"""Worker allocation on different hardware."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.command import CHECKOUT

from boxscore.errors import InputError
from boxscore.runtime.placement import Placement, allocate_workers
from boxscore.runtime.resources import Node, Resources, add_autoscaler_nodes

HEAD, GPU_NODE, CPU_NODE = Node(0), Node(8, 1), Node(16)
CLUSTER_CONFIG = (CHECKOUT / "cluster.yaml").read_text()


@pytest.mark.parametrize(
    ("nodes", "requested_workers", "batch_size", "model_count", "expected"),
    [
        ([Node(2)], None, 16, 3, Placement(1, 1, 2, on_gpus=False)),
        ([Node(2)], 2, 16, 3, Placement(1, 2, 1, on_gpus=False)),
        ([Node(64)], None, 16, 1, Placement(1, 2, 16, on_gpus=False)),
        ([Node(64)], None, 16, 3, Placement(3, 2, 10, on_gpus=False)),
        ([HEAD, Node(4), Node(4)], None, 16, 1, Placement(1, 2, 4, on_gpus=False)),
        ([HEAD, Node(4), Node(4)], None, 16, 2, Placement(2, 1, 4, on_gpus=False)),
        ([HEAD, Node(4), Node(4)], None, 16, 3, Placement(1, 2, 4, on_gpus=False)),
        ([Node(32, 4)], None, 16, 1, Placement(1, 1, 0, on_gpus=True)),
        ([Node(32, 4)], None, 16, 3, Placement(3, 1, 0, on_gpus=True)),
        ([Node(32, 4)], None, 128, 2, Placement(2, 2, 0, on_gpus=True)),
        ([Node(32, 4)], 4, 16, 2, Placement(1, 4, 0, on_gpus=True)),
    ],
)
def test_the_fastest_placement_is_selected(nodes, requested_workers, batch_size, model_count, expected):
    assert allocate_workers(Resources(nodes), requested_workers, batch_size, model_count) == expected


@given(
    st.lists(st.builds(Node, st.integers(1, 96), st.sampled_from([0, 0, 1, 4])), min_size=1, max_size=5),
    st.none() | st.integers(1, 8),
    st.sampled_from([16, 32, 128]),
    st.integers(1, 6),
)
def test_every_accepted_placement_fits_the_resources(nodes, requested_workers, batch_size, model_count):
    resources = Resources(nodes)
    if (requested_workers or 1) > (resources.gpus or resources.cpus):
        with pytest.raises(InputError, match="Reduce --workers"):
            allocate_workers(resources, requested_workers, batch_size, model_count)
        return
    placement = allocate_workers(resources, requested_workers, batch_size, model_count)
    worker_slot_count = (
        resources.gpus if placement.on_gpus else sum(node.cpus // placement.cpus_per_worker for node in nodes)
    )
    assert 1 <= placement.concurrent_model_count <= model_count
    assert placement.concurrent_model_count * placement.worker_count <= worker_slot_count
    assert placement.worker_count == (requested_workers or placement.worker_count)


def test_a_cluster_without_cpus_or_gpus_is_rejected():
    with pytest.raises(InputError, match="0 CPUs and 0 GPUs on 1 node"):
        allocate_workers(Resources([HEAD]), None, 16, 1)


@pytest.mark.parametrize("alive_nodes", [[HEAD], [HEAD, GPU_NODE, CPU_NODE, CPU_NODE]])
def test_planning_counts_startable_nodes(alive_nodes):
    resources = add_autoscaler_nodes(alive_nodes, CLUSTER_CONFIG)
    assert (resources.cpus, resources.gpus, len(resources.nodes)) == (160, 4, 13)
    assert allocate_workers(resources, None, 16, 3) == Placement(3, 1, 0, on_gpus=True)


def test_max_workers_limits_the_startable_nodes():
    resources = add_autoscaler_nodes(
        [HEAD, CPU_NODE], CLUSTER_CONFIG.replace("max_workers: 12", "max_workers: 3")
    )
    assert resources.startable == [GPU_NODE, GPU_NODE]


def test_an_empty_cluster_config_adds_no_nodes():
    assert add_autoscaler_nodes([CPU_NODE], "{}").nodes == [CPU_NODE]
