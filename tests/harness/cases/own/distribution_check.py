import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(8):
    state = torch.randn(4, 3) * (step != 4)
    state = state / state.abs().max()  # origin: forward div, step 4
    policy = torch.distributions.Normal(model(state), 1.0)
    opt.zero_grad()
    policy.log_prob(torch.zeros(4, 1)).mean().neg().backward()
    opt.step()
