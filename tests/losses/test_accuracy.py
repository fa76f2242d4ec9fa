"""Values and gradients of the safe ops, across all magnitudes and at their singular points."""

import math

import mpmath as mp
import pytest
import torch

from harness.losses import batch_norm, distance, nber, relative_error, renlu, squashed_gaussian
from tests.losses.reference import DTYPES, SIGNED, SIZES, assert_matches

pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.mark.parametrize("alpha", [0.5, 1.0, 1.5, 3.0])
def test_renlu(dtype, alpha):
    knee = mp.mpf(0.25)

    def reference(x):
        if x <= 0:
            return mp.mpf(0)
        if alpha < 1:
            return x**alpha if x > knee else x * knee ** (alpha - 1)
        return x**alpha if x <= knee else knee**alpha + alpha * knee ** (alpha - 1) * (x - knee)

    points = [x for x in SIGNED if torch.tensor(x, dtype=torch.float64).to(dtype) != 0]
    points += [0.25] * (alpha >= 1)
    assert_matches(lambda x: renlu.safe(x, alpha)[0], reference, points, dtype, slack=4)


@pytest.mark.parametrize("alpha", [0.5, 1.5])
def test_renlu_is_flat_at_zero(dtype, alpha):
    x = torch.zeros(1, dtype=dtype, requires_grad=True)
    value = renlu.safe(x, alpha)
    assert value == 0
    assert torch.autograd.grad(value, x)[0] == 0


@pytest.mark.parametrize("weight", [0.5, 1.0, 2.0])
@pytest.mark.parametrize("bit", [0, 1])
def test_nber(dtype, weight, bit):
    def reference(logit):
        margin = max(min(logit * (2 * bit - 1), 5000), -5000)
        surprise = mp.log1p(mp.exp(-margin))
        p = mp.exp(-surprise)
        return (p * surprise / mp.log(2)) ** (weight * p)

    def op(x):
        return nber.safe(x, torch.tensor([bit]), weight)[0]

    points = [*SIGNED, 16.64, -16.64, 17.33, -17.33, 88.73, -88.73, 190, -190, 39.9, 40.1, -40.1]
    assert_matches(op, reference, points, dtype, slack=100)


def test_distance(dtype):
    def reference(ax, ay, bx, by):
        return mp.sqrt((ax - bx) ** 2 + (ay - by) ** 2)

    points = [(s, -s / 3, s * k, s / 2) for s in SIGNED for k in (0.3, 1.0)]
    points += [(s, s, s, s) for s in SIGNED] + [(s, 1, s * 1.01, 1) for s in SIZES]
    assert_matches(lambda x: distance.safe(x.view(2, 2))[0, 1], reference, points, dtype)


def test_relative_error(dtype):
    def reference_for(t):
        return lambda a, b: ((a - t[0]) ** 2 + (b - t[1]) ** 2) / (t[0] ** 2 + t[1] ** 2)

    mask = torch.tensor([[True, True, False]])
    sizes = [
        s for s in SIZES if torch.finfo(dtype).tiny < s < min(torch.finfo(dtype).max / 8, 1e37)
    ]
    for size in sizes:
        target = torch.tensor([[size, size / 2, math.nan]], dtype=torch.float64).to(dtype)

        def op(x, target=target):
            predicted = torch.cat([x, x.new_tensor([math.inf])]).unsqueeze(0)
            return relative_error.safe(predicted, target, mask)

        reference = reference_for([mp.mpf(v) for v in target[0, :2].tolist()])
        points = [(size * k, size * 2) for k in (0, -1, 1, 4)] + [(1, 1)]
        assert_matches(op, reference, points, dtype, slack=2)


def test_relative_error_of_an_empty_mask_is_zero(dtype):
    predicted = torch.ones(2, 2, dtype=dtype, requires_grad=True)
    value = relative_error.safe(
        predicted, predicted.detach() * 2, torch.zeros(2, 2, dtype=torch.bool)
    )
    assert value == 0
    assert not torch.autograd.grad(value, predicted)[0].any()


def test_squashed_gaussian(dtype):
    def reference(u, mean, log_std):
        gaussian = -(((u - mean) / mp.exp(log_std)) ** 2) / 2 - log_std - mp.log(2 * mp.pi) / 2
        return gaussian + 2 * (abs(u) + mp.log1p(mp.exp(-2 * min(abs(u), 5000))) - mp.log(2))

    points = [(u, u, 0) for u in [*SIGNED, 9.011, -9.011, 1.0]]
    points += [(u, 0.5, log_std) for u in SIGNED[::3] for log_std in (-20, -3, 2)]
    op = lambda x: squashed_gaussian.safe(*x.unbind())  # noqa: E731
    assert_matches(op, reference, points, dtype, slack=8, floor=4)


def test_batch_norm(dtype):
    def reference(*xs):
        mean = sum(xs) / 3
        return (xs[0] - mean) / mp.sqrt(sum((x - mean) ** 2 for x in xs) / 3 + mp.mpf(1e-5))

    points = [(s, -s / 2, s / 8) for s in SIGNED] + [(s, s, s) for s in SIGNED]
    points += [(s, s * 1.25, s * 1.0625) for s in SIZES]
    assert_matches(lambda x: batch_norm.safe(x)[0], reference, points, dtype, slack=16)
