"""Every command on a shrunken model of one type, held against transformers' own. Each step raises if it disagrees."""

import random
from collections import defaultdict
from contextlib import ExitStack
from functools import cached_property
from unittest.mock import patch

import torch

import mlaquant
from mlaquant.algorithms import calibrated
from mlaquant.calibrate.activation_buffer import WorkFolder
from tests.helpers.layerwise import streamed_logits
from tests.helpers.oracles import relative_error, sequences_of, token_kl
from tests.helpers.shrunk import make_shrunk, model_class

SAMPLES, LENGTH = 3, 40
STEPS = ("gptq", "guided", "validate", "generate", "plan", "split")


class ExactWork(WorkFolder):
    """Keeps activations in float32. In BF16, a token would now and then go to another expert."""

    def __init__(self, *args):
        super().__init__(*args)
        self.saved = {}

    def scratch(self, name, dtype, shape=None):
        return torch.empty(shape or self.shape)

    def save(self, name, rows, keep=None):
        self.saved[name] = rows.clone()

    def has(self, name):
        return name in self.saved

    def load(self, name, target):
        return name in self.saved and target.copy_(self.saved[name]) is target


def whole_model(folder, model_type):
    model, report = model_class(model_type).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return getattr(model, "thinker", model).eval()


class Sweep:
    def __init__(self, folder, model_type):
        self.folder, self.model_type, self.source = folder, model_type, make_shrunk(folder / "source", model_type)
        self.text = folder / "text.txt"
        self.text.write_text(
            "".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz 0123456789", k=SAMPLES * LENGTH))
        )
        self.sizes = {"samples": SAMPLES, "seq_len": LENGTH, "device": "cpu"}
        self.ids = sequences_of(self.source, self.text, SAMPLES, LENGTH)
        scope = "experts" if model_type == "deepseek_v4" else "all"  # engines take no other
        self.settings = {"calibration": self.text, "scope": scope, "allow_unloadable": True, **self.sizes}

    @cached_property
    def reference(self):
        return whole_model(self.source, self.model_type)

    @cached_property
    def dequantized(self):
        mlaquant.dequantize(self.folder / "guided", self.folder / "plain", device="cpu")
        return whole_model(self.folder / "plain", self.model_type)

    def gptq(self):
        """In BF16, as on a GPU. With static scales, so every matrix and every KV cache must have been seen to run."""
        settings = self.settings | {"format": "nvfp4", "kv_cache": None if self.model_type == "deepseek_v4" else "fp8"}
        with patch("mlaquant.layerwise.model.working_dtype", lambda _: torch.bfloat16):
            mlaquant.quantize(self.source, self.folder / "gptq", method="gptq", **settings)
        self._check("gptq")

    def _check(self, name):
        """No server takes gpt-oss in NVFP4, or a split of Mistral Large 4. Nothing else may be wrong with those."""
        unserved = self.model_type == "gpt_oss" or (self.model_type, name) == ("mistral_large4", "split")
        errors = [x for x in mlaquant.check(self.folder / name, sample=0).findings if x.severity == "error"]
        assert {x.rule for x in errors} <= ({"family-class", "moe-kernel"} if unserved else set()), errors

    def guided(self):
        """The gradient of each expert's down_proj, and the norm of its first matrix's, are those of autograd."""
        direction, found = torch.randn(320, generator=torch.Generator().manual_seed(0)), []

        class Experts(calibrated.ExpertStatistics):
            def __init__(self, *args):
                super().__init__(*args)
                found.append(defaultdict(int))

            def add(self, expert, inputs, inner, routing, grads):
                found[-1][expert, "first"] += grads.gate_up.T @ inputs
                found[-1][expert, "down"] += grads.outputs.T @ inner
                super().add(expert, inputs, inner, routing, grads)

        patches = {
            "calibrate.passes.logit_probe": lambda logits, _: logits.softmax(-1) * direction,
            "algorithms.calibrated.ROUTER_PROBE": 0,
            "calibrate.tokens.FIRST_TOKEN_SHARE": 0,
            "calibrate.experts.ExpertStatistics": Experts,
            "quantization.calibrated.WorkFolder": ExactWork,
        }
        with ExitStack() as stack:
            for name, value in patches.items():
                stack.enter_context(patch(f"mlaquant.{name}", value))
            mlaquant.quantize(self.source, self.folder / "guided", method="guided", format="nvfp4a16", **self.settings)

        logits = self.reference(self.ids, use_cache=False).logits
        logits.backward(logits.detach().softmax(-1) * direction)
        modules = [x for name, x in self.reference.named_modules() if name.endswith(".experts") and _ran(x)]
        for got, module in zip(found[::-1], modules, strict=True):
            first = module.gate_up_proj if hasattr(module, "gate_up_proj") else module.up_proj
            for (expert, matrix), gradient in got.items():
                if matrix == "first":  # its rows may be in another order
                    gradient, expected = gradient.flatten().sort().values, first.grad[expert].flatten().sort().values
                elif (expected := module.down_proj.grad[expert]).shape != gradient.shape:
                    expected = expected.T
                assert not expected.any() or relative_error(gradient, expected) < 2e-3, (expert, matrix)

    @torch.no_grad()
    def validate(self):
        """The dequantized output is near the source, and transformers finds the same KL for it."""
        expected = token_kl(*(x(self.ids, use_cache=False).logits for x in (self.reference, self.dequantized))).mean()
        with patch.multiple("mlaquant.layerwise.model", BATCH_TOKENS=2 * LENGTH, STATE_TOKENS=1):
            result = mlaquant.validate(self.folder / "plain", reference=self.source, text=self.text, **self.sizes)
        assert abs(result.kl / expected - 1) < 0.01, (result.kl, expected)
        assert result.passed, [gate.sentence() for gate in result.gates if not gate.passed]
        pairs = zip(self.reference.parameters(), self.dequantized.parameters(), strict=True)
        assert all(torch.equal(x, plain) or relative_error(plain, x) < 0.3 for x, plain in pairs)

    @torch.no_grad()
    def generate(self):
        """Each token is the likeliest in the model that `validate` runs. Dequantizing would round the weights."""
        new = mlaquant.generate(
            self.folder / "guided", self.text.read_text()[:20], max_tokens=6, device="cpu"
        ).token_ids
        logits = streamed_logits(self.folder / "guided", torch.tensor([self.ids[0, :20].tolist() + new]))[0, 19:-1]
        shortfalls = (logits.amax(1) - logits[range(len(new)), new]) / logits.std()
        assert shortfalls.max() < 0.01, shortfalls

    def plan(self):
        """From the config alone, it counts the matrices and the weights that the files have."""
        files, config = (
            mlaquant.plan(x, method="search", device="cpu", allow_unloadable=True)
            for x in (self.source, self.source / "config.json")
        )
        assert (config.quantized_matrices, config.active_parameters) == (
            files.quantized_matrices,
            files.active_parameters,
        )

    def split(self):
        mlaquant.split(self.folder / "guided", self.folder / "split", ranks=2)
        self._check("split")


def _ran(experts):
    return isinstance(getattr(experts, "down_proj", None), torch.Tensor) and experts.down_proj.grad is not None
