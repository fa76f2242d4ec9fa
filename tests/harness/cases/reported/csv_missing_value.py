# Model-written, after https://github.com/Nixtla/neuralforecast/issues/824
import csv
import torch
from torch import nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
lines = [f"{day % 7 / 7},{day % 5 / 5},{day % 3 / 3}" for day in range(160)]
lines[93] = "0.3,,0.6"
rows = [[float(cell or "nan") for cell in row] for row in csv.reader(lines)]
table = torch.tensor(rows)  # origin: data tensor, step 11
loader = DataLoader(TensorDataset(table[:, :2], table[:, 2:]), batch_size=8)
model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters(), lr=1e-2)

for features, target in loader:
    pred = model(features)
    loss = F.mse_loss(pred, target)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
