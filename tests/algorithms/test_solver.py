"""The batched solver against a plain float64 one, and its kernels against their reference."""

from collections import Counter

import pytest
import torch

from mlaquant.algorithms import cholesky, products, solver
from mlaquant.algorithms.hessian import Hessian
from mlaquant.algorithms.solver import solve
from mlaquant.formats.nvfp4 import NVFP4
from mlaquant.formats.registry import labelled_scheme, weight_only_schemes
from mlaquant.kernels.quantize import (
    gptq_block_cpu,
    gptq_block_gpu,
    gptq_block_reference,
    ldl_block_gpu,
    ldl_block_reference,
)
from mlaquant.kernels.quantize.gptq_block_reference import Tiles
from tests.helpers.hessians import loss, random_gram
from tests.helpers.oracles import E2M1, decode_int4, decode_nvfp4, relative_error

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SCHEMES = [x for x in weight_only_schemes() if x.format.bits == 4]
each_scheme = pytest.mark.parametrize("scheme", SCHEMES[1:], ids=lambda scheme: f"{scheme.name}-{scheme.group_size}")
E4M3 = torch.arange(8, 127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()


def curvature(grams, damping=0.05):
    return Hessian(torch.stack(grams).to(DEVICE), torch.full((len(grams),), damping, device=DEVICE))


def decode(result, index, scheme):
    codes, scales = result.codes[index].cpu(), result.scales[index].cpu()
    if scheme.format is NVFP4:
        return decode_nvfp4(codes, scales, float(result.global_scales[index]))
    return decode_int4(codes.view(torch.int32), scales)


def plain_solve(weight, h, g, scheme, global_scale):
    """Textbook GPTQ through Cholesky factors of the inverses, entry by entry, on both sides."""
    size = scheme.group_size
    groups = sorted(range(0, len(h), size), key=lambda start: -h.diagonal()[start : start + size].max())
    columns = [j for start in groups for j in sorted(range(start, start + size), key=lambda j: -h[j, j])]
    rows = sorted(range(len(g)), key=lambda i: -g[i, i])
    ui, uo = (torch.linalg.cholesky(x[o][:, o].double().inverse(), upper=True) for x, o in ((h, columns), (g, rows)))
    w = weight.double()[rows][:, columns]
    grid = torch.cat([E2M1, -E2M1]) if scheme.format is NVFP4 else torch.arange(-8.0, 8).double()
    choices = torch.tensor(scheme.format.gptq_candidates)
    for i in range(len(w)):
        before = w[i].clone()
        for start in range(0, w.shape[1], size):
            amax = w[i, start : start + size].abs().max()
            if scheme.format is NVFP4:
                closest = (E4M3 - amax / 6 / global_scale).abs().argmin()
                steps = E4M3[(closest + choices).clamp(0, len(E4M3) - 1)] * global_scale
            else:
                steps = (amax / 7.5 * choices).bfloat16().double()
            trials, costs = w[i].repeat(len(steps), 1), 0
            for j in range(start, start + size):
                rounded = grid[(trials[:, j, None] / steps[:, None] - grid).abs().argmin(1)] * steps
                error = (trials[:, j] - rounded) / ui[j, j]
                trials -= error[:, None] * ui[j]
                costs += error**2
            w[i] = trials[costs.argmin()]
        w[i + 1 :] -= uo[i, i + 1 :, None] / uo[i, i] * (before - w[i])
    return w[torch.tensor(rows).argsort()][:, torch.tensor(columns).argsort()]


@pytest.mark.parametrize(
    "scheme, rows, columns, two_sided",
    [
        (SCHEMES[0], 140, 144, True),
        (SCHEMES[0], 9, 272, False),
        (SCHEMES[2], 20, 288, True),
        (SCHEMES[4], 9, 384, False),
    ],
)
def test_the_batched_solver_matches_a_plain_float64_one(scheme, rows, columns, two_sided):
    torch.manual_seed(0)
    weight = (torch.randn(2, rows, columns) * 0.02).bfloat16()
    hs, gs = [random_gram(columns) for _ in weight], [random_gram(rows) for _ in weight]
    fallbacks = Counter()
    result = solve(weight.to(DEVICE), curvature(hs), curvature(gs) if two_sided else None, scheme, fallbacks)
    h, g = hs[1] + 0.05 * torch.eye(columns), (gs[1] + 0.05 * torch.eye(rows) if two_sided else torch.eye(rows))
    expected = plain_solve(weight[1], h, g, scheme, float(result.global_scales[1]))
    got = decode(result, 1, scheme)
    # One near tie that falls the other way changes everything downstream of it, but not the loss. A GPU's shorter
    # operands make such a tie certain among many rows.
    if DEVICE == "cpu" or not two_sided:
        assert torch.isclose(got, expected, rtol=1e-4, atol=1e-7).double().mean() > 0.8
    assert loss(got - weight[1], h, g) == pytest.approx(loss(expected - weight[1], h, g), rel=0.02)
    assert not fallbacks


@pytest.mark.parametrize("count, rows, columns", [(1, 384, 512), (2, 520, 256), (2, 100, 384)])
def test_tiles_that_share_a_product_get_the_same_targets(monkeypatch, count, rows, columns):
    """As on a GPU. Rounding that ignores the targets keeps a near tie from hiding the comparison."""
    torch.manual_seed(0)
    weight, seen = torch.randn(count, rows, columns).to(DEVICE), {1: [], 3: []}
    h, g = (curvature([random_gram(size) for _ in weight]) for size in (columns, rows))
    for run, targets in seen.items():

        def halve(tiles, scheme, _, targets=targets):
            targets.append(tiles.targets.mul_(0.5).clone())
            return torch.zeros_like(tiles.targets, dtype=torch.uint8), tiles.targets[..., :: scheme.group_size].abs()

        monkeypatch.setattr(solver, "gptq_block", halve)
        monkeypatch.setitem(solver.TILES_IN_PRODUCT, DEVICE, run)
        monkeypatch.setitem(products.SIZE_STEP, DEVICE, {1: 1, 3: 256}[run])
        solve(weight, h, g, SCHEMES[0], Counter())
    assert relative_error(torch.cat(seen[3]), torch.cat(seen[1])) < (1e-5 if DEVICE == "cpu" else 1e-2)


@pytest.mark.parametrize("operands", [torch.float32, torch.float16])
@pytest.mark.parametrize("size", [40, 128, 300])
def test_the_factors_match_float64(monkeypatch, size, operands):
    """Few tokens and little damping make it ill-conditioned: one float16 alone would not do."""
    torch.manual_seed(0)
    monkeypatch.setitem(products.OPERANDS, "cpu", operands)
    monkeypatch.setitem(products.SIZE_STEP, "cpu", 256)
    hessian, damping = curvature([random_gram(size, tokens=size // 2) for _ in range(2)], damping=0.01)
    result = cholesky.factor(hessian, damping, 4, fallbacks := Counter())
    for i, order in enumerate(result.order):
        damped = hessian[i][order][:, order].double() + 0.01 * torch.eye(size, device=DEVICE)
        upper = torch.linalg.cholesky(damped.flip(0, 1)).flip(0, 1)
        assert relative_error(result.costs[:, i].flatten()[:size], upper.diagonal() ** 2) < 1e-4
        unit = torch.block_diag(upper / upper.diagonal(), torch.eye(-size % 128, device=DEVICE))
        for j, start in enumerate(range(0, size, 128)):
            above, within = unit[:start, start : start + 128], unit[start : start + 128, start : start + 128]
            assert relative_error(result.within[j, i], within) < 1e-3
            assert not j or relative_error(result.between[j, i, :start], above @ within.inverse()) < 1e-3
    assert not fallbacks


@pytest.mark.parametrize("kernel", [ldl_block_reference, ldl_block_gpu], ids=["reference", "triton"])
def test_a_block_is_factored_or_shows_its_failure(kernel):
    torch.manual_seed(0)
    wide = torch.stack([random_gram(48) + 0.05 * torch.eye(48) for _ in range(2)]).to(DEVICE)
    wide[1, 20, 20] = -1
    factors, inverses, pivots = kernel.ldl_block(wide[:, 16:, 16:])
    assert (pivots > 0).all(1).tolist() == [True, False]
    assert torch.equal(factors[0].tril().cpu(), torch.eye(32))
    assert relative_error(factors[0] * pivots[0] @ factors[0].T, wide[0, 16:, 16:]) < 1e-5
    assert relative_error(inverses[0], factors[0].double().inverse()) < 1e-5


@pytest.mark.parametrize("scheme", [SCHEMES[0], SCHEMES[2]], ids=lambda scheme: scheme.name)
@pytest.mark.parametrize("two_sided", [False, True])
def test_feedback_in_float16_loses_nothing_at_any_magnitude(monkeypatch, scheme, two_sided):
    torch.manual_seed(0)
    weight = torch.randn(3, 200, 384) * torch.tensor([1e-12, 0.02, 1e7]).view(3, 1, 1)
    h, g, losses = random_gram(384), random_gram(200), []
    sides = [Hessian(x.expand(3, -1, -1), torch.full((3,), 0.01)) for x in (h, g)]
    for operands in (torch.float32, torch.float16):
        monkeypatch.setitem(products.OPERANDS, "cpu", operands)
        monkeypatch.setitem(products.SIZE_STEP, "cpu", 1 if operands is torch.float32 else 256)
        result = solve(weight, sides[0], sides[1] if two_sided else None, scheme, Counter())
        losses.append([loss(decode(result, i, scheme) - weight[i], h, g if two_sided else None) for i in range(3)])
    assert losses[1] == pytest.approx(losses[0], rel=0.03, abs=0)


@each_scheme
@pytest.mark.parametrize("two_sided", [False, True])
@pytest.mark.parametrize(
    "kernel", [gptq_block_reference, gptq_block_cpu, gptq_block_gpu], ids=["torch", "numba", "triton"]
)
def test_the_kernels_match_their_reference(kernel, scheme, two_sided):
    torch.manual_seed(1)
    interpreted = kernel is gptq_block_gpu and DEVICE == "cpu"
    check_kernel(kernel, scheme, two_sided, *((1, 2) if interpreted else (3, 35)))


@pytest.mark.parametrize("label", ["int2-g32", "int3-g128", "int8-g64", "fp8"])
@pytest.mark.parametrize("kernel", [gptq_block_cpu, gptq_block_gpu], ids=["numba", "triton"])
def test_the_kernels_match_their_reference_at_other_widths(kernel, label):
    torch.manual_seed(1)
    interpreted = kernel is gptq_block_gpu and DEVICE == "cpu"
    check_kernel(kernel, labelled_scheme(label), True, *((1, 2) if interpreted else (3, 35)))


def test_the_wavefront_passes_feedback_between_blocks_of_rows():
    torch.manual_seed(1)
    check_kernel(gptq_block_gpu, SCHEMES[0], True, *((1, 18, 64) if DEVICE == "cpu" else (3, 128)))


def check_kernel(kernel, scheme, two_sided, count, rows, width=128):
    targets = torch.randn(count, rows, width) * 10 ** torch.empty(count, 1, 1).uniform_(-9, 2)
    targets[0, 0] = 0
    down = torch.randn(count, rows, rows) * 0.1 if two_sided else None
    along, costs = torch.randn(count, width, width).triu(1) * 0.05, torch.rand(count, width) + 0.1
    global_scales = targets.abs().amax((1, 2)) / 1536 if scheme.format is NVFP4 else torch.ones(count)

    device = "cpu" if kernel is gptq_block_cpu else DEVICE
    tiles = Tiles(*(x if x is None else x.clone().to(device) for x in (targets, down, along, costs, global_scales)))
    codes, scales, errors = (x.cpu() for x in (*kernel.gptq_block(tiles, scheme), tiles.targets))
    # Each row is judged after the kernel's own rows above it, or one near tie would change all that follow.
    pending = targets + down.tril(-1) @ errors if two_sided else targets.clone()
    expected = gptq_block_reference.gptq_block(Tiles(pending, None, along, costs, global_scales), scheme)
    values = torch.tensor(scheme.format.values)
    assert (values[codes.int()] == values[expected[0].int()]).double().mean() > 0.98
    assert (scales == expected[1]).double().mean() > 0.98
    rounded = values[codes.int()] * scales.repeat_interleave(scheme.group_size, 2) * global_scales[:, None, None]
    assert ((targets - rounded - errors).abs().amax((1, 2)) < 1e-5 * targets.abs().amax((1, 2))).all()


@each_scheme
def test_each_side_of_the_feedback_lowers_the_loss(scheme):
    for seed in range(3):
        torch.manual_seed(seed)
        weight, h, g = torch.randn(1, 300, 384), random_gram(384), random_gram(300)
        sides = [(torch.eye(384), None), (h, None), (h, curvature([g]))]
        results = [solve(weight.to(DEVICE), curvature([x]), y, scheme, Counter()) for x, y in sides]
        none, one, both = (loss(decode(x, 0, scheme) - weight[0], h, g) for x in results)
        assert both < 0.85 * one < 0.85**2 * none


def test_a_singular_gram_raises_the_damping_and_a_broken_one_falls_back():
    torch.manual_seed(0)
    x = torch.randn(4, 128)
    x[:, 1], x[:, 2] = x[:, 0], 0
    singular = x.T @ x / x.square().sum(0).mean()
    grams = [random_gram(128) + torch.eye(128), singular, torch.eye(128) - 9 * torch.eye(128).flip(0)]
    weight, fallbacks, scheme = torch.randn(3, 32, 128), Counter(), SCHEMES[0]
    result = solve(weight.to(DEVICE), curvature(grams, damping=0.0), None, scheme, fallbacks)
    assert fallbacks == {cholesky.DAMPING_RAISED: 1, cholesky.NOT_FACTORED: 1}
    errors = [decode(result, i, scheme) - weight[i] for i in range(3)]
    assert max(errors[0].norm(), errors[2].norm(), errors[1].norm() / 3) < 0.15 * weight[0].norm()
    assert loss(errors[1], singular) < 0.3 * loss(errors[2], singular)


@each_scheme
def test_zeros_outliers_and_tiny_weights_give_legal_scales(scheme):
    torch.manual_seed(0)
    weight = torch.randn(3, 40, 128) * torch.tensor([0, 1, 1e-25]).view(3, 1, 1)
    weight[1, 3, 5] = 1e4
    result = solve(
        weight.to(DEVICE), curvature([random_gram(128)] * 3), curvature([random_gram(40)] * 3), scheme, Counter()
    )
    scales = result.scales.float()
    assert scales.isfinite().all() and (scales >= (2**-6 if scheme.format is NVFP4 else 1e-31)).all()
    assert not decode(result, 0, scheme).any()
    for i in (1, 2):
        assert (decode(result, i, scheme) - weight[i]).norm() < 0.3 * weight[i].double().norm()
