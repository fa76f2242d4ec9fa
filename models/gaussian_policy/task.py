"""REINFORCE with a baseline and an entropy bonus."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from .graphs import Graphs, draw, reward
from .network import Policy

LogProb = Callable[[Tensor, Tensor, Tensor], Tensor]

_HELD_OUT_GRAPHS = 1024


class PolicyGradient(nn.Module):
    def __init__(
        self,
        log_prob: LogProb,
        entropy_weight: float,
        width: int,
        layers: int,
        nodes: int,
        batch_size: int,
    ) -> None:
        super().__init__()
        self.log_prob, self.entropy_weight = log_prob, entropy_weight
        self.nodes, self.batch_size = nodes, batch_size
        self.policy = Policy(width, layers)

    def batches(self, generator: torch.Generator) -> Iterator[Graphs]:
        while True:
            yield draw(self.batch_size, self.nodes, generator)

    def forward(self, graphs: Graphs) -> Tensor:
        mean, log_std = self.policy(graphs)
        gaussian = Normal(mean, log_std.exp())
        u = gaussian.rsample().detach()
        advantage = reward(u.tanh(), graphs) - reward(mean.detach().tanh(), graphs)
        log_prob = self.log_prob(u, mean, log_std).sum(-1)
        entropy: Tensor = gaussian.entropy().sum(-1)
        return -(advantage * log_prob + self.entropy_weight * entropy).mean()

    def score(self) -> float:
        """One minus the mean action's held-out error, over that of doing nothing. Chance is 0."""
        device = next(self.parameters()).device
        drawn = draw(_HELD_OUT_GRAPHS, self.nodes, torch.Generator().manual_seed(0))
        graphs = {name: tensor.to(device) for name, tensor in drawn.items()}
        action = self.policy(graphs)[0].tanh()
        idle = reward(torch.zeros_like(action), graphs).mean()
        return float(1 - reward(action, graphs).mean() / idle)


def probe(log_prob: LogProb, u: Tensor) -> Tensor:
    """The log-density at the mean of a policy with deviation 1, where only the squashing varies."""
    return log_prob(u, u, torch.zeros_like(u))
