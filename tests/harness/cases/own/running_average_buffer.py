import torch
from torch import nn

torch.manual_seed(0)


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(3, 3)
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, x, members):
        h = self.project(x)
        self.centre = 0.9 * self.centre + h.detach()[members].mean(0)  # origin: forward mean, step 3
        return h.square().mean()


model = Codebook()
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(6):
    opt.zero_grad()
    model(torch.randn(4, 3), torch.arange(4) < (step != 3)).backward()
    opt.step()
