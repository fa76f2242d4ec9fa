"""The policy: graph convolutions, then a mean and a log deviation for each action."""

from torch import Tensor, nn
from torch_geometric.nn import GCNConv, global_mean_pool

from .graphs import CATEGORIES, FEATURES, Graphs


class Policy(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(
            GCNConv(width if depth else FEATURES, width) for depth in range(layers)
        )
        self.summary = nn.Linear(width, width)
        self.category = nn.Embedding(CATEGORIES, width)
        self.hidden = nn.Linear(width, width)
        self.mean = nn.Linear(width, FEATURES)
        self.log_std = nn.Linear(width, FEATURES)

    def forward(self, graphs: Graphs) -> tuple[Tensor, Tensor]:
        nodes = graphs["loads"]
        for convolution in self.convolutions:
            nodes = convolution(nodes, graphs["edges"]).relu()
        whole = self.summary(global_mean_pool(nodes, graphs["graph"], len(graphs["node"])))
        state = whole + nodes[graphs["node"]] + self.category(graphs["category"])
        hidden = self.hidden(state).relu()
        return self.mean(hidden), self.log_std(hidden).clamp(-20, 2)
