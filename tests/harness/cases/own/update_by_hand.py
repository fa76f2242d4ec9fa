import torch

torch.manual_seed(0)
w = torch.randn(3, requires_grad=True)
for step in range(8):
    x = torch.randn(4, 3) * (step != 5)
    (x @ w).square().mean().backward()
    with torch.no_grad():
        w -= 0.1 * w.grad / w.grad.norm()  # origin: optimizer div, step 5
        w.grad = None
