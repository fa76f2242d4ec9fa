import torch
from torch import nn

torch.manual_seed(0)
@torch.jit.script
def magnitude(re: torch.Tensor, im: torch.Tensor) -> torch.Tensor:
    return torch.sqrt(re * re + im * im)

model = nn.Linear(3, 2, bias=False)
opt = torch.optim.Adam(model.parameters())
for step in range(8):
    out = model(torch.randn(4, 3) * (step != 5))
    loss = magnitude(out[:, 0], out[:, 1]).mean()  # origin: backward sqrt, step 5
    opt.zero_grad()
    loss.backward()
    opt.step()
