"""The CPUs and GPUs of a cluster, including the nodes that its autoscaler can start."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import yaml


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int = 0

    @classmethod
    def from_resources(cls, resources: Mapping[str, float]) -> Self:
        return cls(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))


@dataclass(frozen=True)
class Resources:
    """A cluster's nodes. `cpus` and `gpus` are totals over alive and startable nodes."""

    alive: Sequence[Node]
    startable: Sequence[Node] = ()

    @property
    def nodes(self) -> list[Node]:
        return [*self.alive, *self.startable]

    @property
    def cpus(self) -> int:
        return sum(node.cpus for node in self.nodes)

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.nodes)

    def drop_gpus(self) -> "Resources":
        """Return the same nodes with only their CPUs."""
        return Resources(
            [Node(node.cpus) for node in self.alive], [Node(node.cpus) for node in self.startable]
        )

    def __str__(self) -> str:
        description = _describe_nodes(self.alive)
        return (
            f"{description}, and can scale to {_describe_nodes(self.nodes)}"
            if self.startable
            else description
        )


def add_autoscaler_nodes(alive_nodes: Sequence[Node], cluster_config_text: str) -> Resources:
    """Add the startable nodes from the `ray up` configuration, because Ray reports only alive nodes."""
    config = yaml.safe_load(cluster_config_text) or {}
    node_types, max_workers = config.get("available_node_types", {}), config.get("max_workers", 0)
    startable_nodes = []
    for name, node_type in node_types.items():
        is_head = name == config["head_node_type"]
        count = node_type.get("max_workers", 0 if is_head else max_workers) + is_head
        startable_nodes += [Node.from_resources(node_type.get("resources", {}))] * count
    for node in alive_nodes:
        if node in startable_nodes:
            startable_nodes.remove(node)
    startable_nodes.sort(key=lambda node: -node.gpus)
    max_node_count = max_workers + 1  # `max_workers` excludes the head node
    return Resources(alive_nodes, startable_nodes[: max(max_node_count - len(alive_nodes), 0)])


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _describe_nodes(nodes: Sequence[Node]) -> str:
    total = Resources(nodes)
    cpus, gpus = format_count(total.cpus, "CPU"), format_count(total.gpus, "GPU")
    return f"{cpus} and {gpus} on {format_count(len(nodes), 'node')}"
