"""Checking a function's value and gradient against mpmath."""

import mpmath
import torch

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
# From under the smallest float32 to near the largest, and densely where ops change their form.
SIZES = [1.3 * 10.0**e for e in range(-44, 39, 2)] + [1.7**e / 10 for e in range(16)]
SIGNED = [0.0, *SIZES, *(-size for size in SIZES)]


def assert_matches(op, reference, points, dtype, slack=1, floor=0.0):
    """`op` takes a 1-D tensor and `reference` its elements. Both give one number.

    Each result must be finite and close wherever the true one fits `dtype`. `slack` is the
    condition number that is allowed for, and `floor` an absolute error in units of epsilon.
    """
    info = torch.finfo(dtype)
    working = torch.finfo(torch.promote_types(dtype, torch.float32))
    tolerance = 2 * info.eps + 8 * slack * working.eps
    checked = 0
    for point in points:
        x = torch.tensor(point, dtype=torch.float64).reshape(-1).to(dtype).requires_grad_()
        if not x.isfinite().all():
            continue
        value = op(x)
        assert value.dtype == dtype
        (gradient,) = torch.autograd.grad(value, x)
        with mpmath.workdps(400):
            truths = _value_and_gradient(reference, [mpmath.mpf(v) for v in x.tolist()])
        if abs(truths[0]) > info.max:
            continue
        for found, true in zip([value.item(), *gradient.tolist()], truths, strict=True):
            if abs(true) < info.max:
                allowed = tolerance * abs(true) + 4 * info.tiny + floor * info.eps
                assert abs(found - true) <= allowed, f"at {x.tolist()}: {found}, not {float(true)}"
                checked += 1
    assert checked >= len(points) / 4


def _value_and_gradient(reference, xs):
    h = mpmath.mpf(10) ** -120

    def moved(index, by):
        return reference(*(x + by * (i == index) for i, x in enumerate(xs)))

    slopes = [(moved(i, h) - moved(i, -h)) / (2 * h) for i in range(len(xs))]
    return [reference(*xs), *slopes]
