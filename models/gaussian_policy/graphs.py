"""A contextual bandit on random graphs.

Each node carries a load. Given a node and a category, the policy sets one valve for each feature
of the load. The best setting follows the mean load around that node, in the direction that the
category gives, and is often at the valve's limit.
"""

import torch
from torch import Tensor

FEATURES = 2
CATEGORIES = 2
_GAIN = 3.0
_NEIGHBOURS = 2.5  # on average

Graphs = dict[str, Tensor]


def draw(count: int, nodes: int, generator: torch.Generator) -> Graphs:
    """`count` graphs, joined into one as torch_geometric batches them."""
    loads = torch.randn(count, nodes, FEATURES, generator=generator)
    upper = (torch.rand(count, nodes, nodes, generator=generator) < _NEIGHBOURS / nodes).triu(1)
    adjacent = upper | upper.mT
    node = torch.randint(nodes, (count,), generator=generator)
    category = torch.randint(CATEGORIES, (count,), generator=generator)

    each = torch.arange(count)
    around = (adjacent | torch.eye(nodes, dtype=torch.bool))[each, node].unsqueeze(-1)
    local_load = (loads * around).sum(1) / around.sum(1)
    direction = (1 - 2 * category).unsqueeze(-1)
    graph, source, target = adjacent.nonzero().unbind(1)
    return {
        "loads": loads.flatten(0, 1),
        "edges": torch.stack([source, target]) + graph * nodes,
        "graph": each.repeat_interleave(nodes),
        "node": each * nodes + node,
        "category": category,
        "best": (_GAIN * direction * local_load).clamp(-1, 1),
    }


def reward(action: Tensor, graphs: Graphs) -> Tensor:
    return -(action - graphs["best"]).abs().mean(-1)
