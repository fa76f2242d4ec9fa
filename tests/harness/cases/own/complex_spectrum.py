import torch
from torch import nn

torch.manual_seed(0)
model = nn.Conv1d(1, 1, 3, padding=1, bias=False)
opt = torch.optim.Adam(model.parameters())
for step in range(8):
    wave = model(torch.randn(1, 1, 64) * (step != 5))[0]
    spectrum = torch.stft(wave, 16, window=torch.hann_window(16), return_complex=True)
    loss = (spectrum.abs() ** 0.3).mean()  # origin: backward pow, step 5
    opt.zero_grad()
    loss.backward()
    opt.step()
