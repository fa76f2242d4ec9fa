"""descent.py as a script that knows nothing of the harness."""

import argparse

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--seed", type=int)
args = parser.parse_args()

torch.manual_seed(args.seed)
curvature = 30 * torch.randn(()).mul(0.15).exp().item()
w = torch.ones((), requires_grad=True)
optimizer = torch.optim.SGD([w], lr=args.lr)
for _ in range(30):
    optimizer.zero_grad()
    ((curvature / 2 * w) * w).backward()
    optimizer.step()
