import torch
from torch import nn

torch.manual_seed(0)
from torchvision import tv_tensors
model = nn.Linear(3, 2, bias=False)
opt = torch.optim.Adam(model.parameters())
for step in range(6):
    x = torch.randn(4, 3) * (step != 3)
    image = tv_tensors.Image(x)
    image = image / image.max()  # origin: forward div, step 3
    loss = model(image).sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
