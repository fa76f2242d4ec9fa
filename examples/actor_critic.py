"""Soft actor-critic on a one-step task, with an optimizer each for critic, actor and temperature.

The best action is often at the bound, so the actor drives tanh towards 1. The script sets no seed.
"""

import argparse
import math

import torch
from torch import Tensor, nn
from torch.distributions import Normal

import harness

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=300)
parser.add_argument("--stable-log-prob", action="store_true")
options = parser.parse_args()

TARGET_ENTROPY = -2.0

device = "cuda" if torch.cuda.is_available() else "cpu"
actor = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 2)).to(device)
critic = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1)).to(device)
log_temperature = torch.tensor(-3.0, device=device, requires_grad=True)
actor_optimizer = torch.optim.Adam(actor.parameters(), lr=3e-3)
critic_optimizer = torch.optim.Adam(critic.parameters(), lr=1e-2)
temperature_optimizer = torch.optim.Adam([log_temperature], lr=1e-2)


def reward(state: Tensor, action: Tensor) -> Tensor:
    return -(action - state.sum(1, keepdim=True).clamp(-1, 1)).abs()


def act(state: Tensor) -> tuple[Tensor, Tensor]:
    mean, log_std = actor(state).chunk(2, dim=1)
    gaussian = Normal(mean, log_std.clamp(-5, 2).exp())
    u = gaussian.rsample()
    if options.stable_log_prob:
        log_slope = 2 * (math.log(2) - u - nn.functional.softplus(-2 * u))
    else:
        log_slope = torch.log(1 - u.tanh().square())
    return u.tanh(), gaussian.log_prob(u) - log_slope


def minimise(loss: Tensor, optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


for _ in range(options.rounds):
    state = torch.randn(64, 3, device=device)
    tried = 2 * torch.rand(64, 1, device=device) - 1
    error = critic(torch.cat([state, tried], 1)) - reward(state, tried)
    minimise(error.square().mean(), critic_optimizer)

    action, log_prob = act(state)
    value = critic(torch.cat([state, action], 1))
    minimise((log_temperature.detach().exp() * log_prob - value).mean(), actor_optimizer)
    minimise(-log_temperature * (log_prob.detach().mean() + TARGET_ENTROPY), temperature_optimizer)

state = torch.randn(1024, 3, device=device)
earned = reward(state, actor(state)[:, :1].tanh()).mean().item()
print(f"The mean reward is {earned:.3f}.")
harness.log_score(1 - earned / reward(state, torch.zeros(1, device=device)).mean().item())
