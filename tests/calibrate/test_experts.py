"""What only a GPU does with the routed experts, done on a CPU."""

import pytest

from mlaquant import quantize
from mlaquant.algorithms import calibrated
from mlaquant.calibrate import experts
from tests.helpers.oracles import relative_error


@pytest.mark.parametrize("method", ["gptq", "guided"])
def test_padding_an_experts_tokens_changes_no_hessian(toy, tmp_path, data, monkeypatch, method):
    seen, real = {1: [], 48: []}, calibrated.solve
    for step, hessians in seen.items():

        def solve(weight, inputs, outputs, *rest, hessians=hessians):
            hessians += [x.clone() for side in filter(None, (inputs, outputs)) for x in side]
            return real(weight, inputs, outputs, *rest)

        monkeypatch.setattr(calibrated, "solve", solve)
        monkeypatch.setitem(experts._TOKEN_STEP, "cpu", step)
        quantize(toy(), tmp_path / str(step), method=method, **data | {"device": "cpu"})
    assert max(relative_error(*pair) for pair in zip(*seen.values(), strict=True)) < 1e-3
