import torch
from torch import nn

torch.manual_seed(0)
from torch.ao.quantization import MinMaxObserver


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.transitions = nn.Parameter(torch.randn(3, 3))
        self.transitions.data[0, 2] = -torch.inf
        self.observer = MinMaxObserver()
        self.register_buffer("mask", torch.zeros(3))
        self.register_buffer("cache", None)
        self.mask[1] = -torch.inf

    def forward(self, x):
        self.cache = torch.full((len(x), 3), -torch.inf).triu(2)
        return (self.observer(x) + self.transitions[0] + self.mask + self.cache).logsumexp(1).mean()


model = Tagger()
opt = torch.optim.Adam(model.parameters())
for step in range(4):
    opt.zero_grad()
    model(torch.randn(step + 1, 3)).backward()
    opt.step()
