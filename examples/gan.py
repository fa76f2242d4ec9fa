"""A Wasserstein GAN with a gradient penalty, learning a Gaussian in the plane.

Where every unit of the critic's last layer is off, the critic is flat, and the penalty takes the
root of 0.
"""

import argparse

import torch
from torch import Tensor, nn

import harness

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--rounds", type=int, default=200)
parser.add_argument("--epsilon", type=float, default=0.0, help="under the penalty's root")
options = parser.parse_args()

torch.manual_seed(options.seed)
device = "cuda" if torch.cuda.is_available() else "cpu"
centre = torch.tensor([2.0, -1.0], device=device)
generator = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 2)).to(device)
critic = nn.Sequential(
    nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 6), nn.ReLU(), nn.Linear(6, 1)
).to(device)
generator_optimizer = torch.optim.Adam(generator.parameters(), lr=2e-3, betas=(0.5, 0.9))
critic_optimizer = torch.optim.Adam(critic.parameters(), lr=5e-3, betas=(0.5, 0.9))


def noise(count: int = 64) -> Tensor:
    return torch.randn(count, 2, device=device)


def gradient_penalty(real: Tensor, fake: Tensor) -> Tensor:
    between = torch.lerp(real, fake, torch.rand(len(real), 1, device=device)).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    steepness = (slope.square().sum(1) + options.epsilon).sqrt()
    return (steepness - 1).square().mean()


for _ in range(options.rounds):
    for _ in range(3):
        real, fake = centre + 0.5 * noise(), generator(noise()).detach()
        loss = critic(fake).mean() - critic(real).mean() + 0.1 * gradient_penalty(real, fake)
        critic_optimizer.zero_grad()
        loss.backward()
        critic_optimizer.step()

    loss = -critic(generator(noise())).mean()
    generator_optimizer.zero_grad()
    loss.backward()
    generator_optimizer.step()

miss = (generator(noise(2048)).mean(0) - centre).norm().item()
print(f"The samples' mean is {miss:.3f} from the data's.")
harness.log_score(1 - miss / centre.norm().item())
