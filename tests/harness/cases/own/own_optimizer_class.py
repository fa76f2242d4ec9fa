import torch
from torch import nn

torch.manual_seed(0)


class Signed(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.sub_(p.grad * p.grad.square().rsqrt(), alpha=0.01)  # origin: optimizer rsqrt, step 2


model = nn.Linear(3, 1, bias=False)
opt = Signed(model.parameters(), {})
for step in range(6):
    opt.zero_grad()
    model(torch.randn(4, 3) * (step != 2)).square().mean().backward()
    opt.step()
