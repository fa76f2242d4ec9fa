import torch
from torch import nn

torch.manual_seed(0)
class Lamb(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 1e-2})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                trust = p.data.norm() / p.grad.norm()  # origin: optimizer div, step 3
                p.data.add_(p.grad, alpha=-group["lr"] * trust.item())

model = nn.Linear(3, 1, bias=False)
opt = Lamb(model.parameters())
for step in range(8):
    opt.zero_grad()
    model(torch.randn(4, 3) * (step != 3)).square().mean().backward()
    opt.step()
