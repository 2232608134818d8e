"""The checkpoints of the cases, each made when it is first asked for, and the commands that mlaquant prints."""

import logging
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from engines import damage
from engines.cases import LARGE, LARGE_SIZES, Case
from transformers.utils.logging import disable_progress_bar

from mlaquant import InputError, quantize, split
from mlaquant.engines import Verdict
from mlaquant.utils.progress import log
from tests.helpers import toys
from tests.helpers.releases import ROUTING, make_release

TEXT = Path(__file__).resolve().parents[2] / "mlaquant/data/smoke.txt"
# The engines' kernels take only the releases' head sizes. Two ranks must be able to share a group of 128.
_MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_ROUTED = ROUTING | {"n_routed_experts": 8, "n_group": 2, "topk_group": 2}
_ALWAYS = {"method": "rtn", "device": "cpu", "allow_unloadable": True, "overwrite": True}
_SIZES = {
    "deepseek_v2": _MLA | {"topk_method": "greedy", "moe_layer_freq": 1, "scoring_func": "softmax"},
    "deepseek_v3": _MLA | _ROUTED | {"num_hidden_layers": 3, "moe_intermediate_size": 256},
    "deepseek_v32": _MLA | ROUTING | {"index_head_dim": 128},
    "deepseek_v4": {"head_dim": 512, "qk_rope_head_dim": 64, "index_head_dim": 128},
    "kimi_k2": _MLA | ROUTING | {"hidden_size": 256},  # SGLang misplaces the scales if one group spans it
    "kimi_k25": _MLA,
    "kimi_linear": _MLA,
    "kimi_k3": _MLA | {"routed_expert_hidden_size": 128, "hidden_act": "silu"},
    "glm4_moe_lite": _MLA | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},  # llama.cpp would go by its size
    "glm_5": _MLA | {"index_head_dim": 128},
    "qwen3_moe": {"norm_topk_prob": True},  # as released, and llama.cpp knows no other way
    "mimo_v2_flash": {"head_dim": 192, "v_head_dim": 128, "swa_head_dim": 192, "swa_v_head_dim": 128},
}


@dataclass(frozen=True)
class Output:
    folder: Path
    """What the engine is given."""
    sound: Path
    """What our side runs: the same, but whole and undamaged."""
    verdicts: dict[str, Verdict]
    """What mlaquant says of each engine."""

    @property
    def commands(self) -> list[str]:
        """As printed, for every engine."""
        return [verdict.command for verdict in self.verdicts.values() if verdict.command]

    def command(self, start: str) -> list[str] | None:
        """The words of the printed command that contains `start`, as a shell expands them."""
        if not (found := next((command for command in self.commands if start in command), None)):
            return None
        expand = ["bash", "-c", f"printf '%s\\0' {found}"]
        return subprocess.check_output(expand, env=os.environ | {"MODEL": str(self.folder)}, text=True).split("\0")[:-1]


class Outputs:
    def __init__(self, work: Path, model: str | None = None) -> None:
        """`model` takes the place of the DeepSeek-V3 toy."""
        self.work, self._model, self._made = work, model, dict[str, Output]()
        log.setLevel(logging.ERROR)
        disable_progress_bar()

    def __getitem__(self, case: Case) -> Output:
        """Raises InputError if mlaquant refuses the case."""
        if case.name not in self._made:
            self._made[case.name] = self._make(case)
        return self._made[case.name]

    def source(self, case: Case) -> Path:
        if self._model and case.family == "deepseek_v3":
            return Path(self._model).resolve()
        folder, family = self.work / f"source-{case.family}{'-mtp' * case.draft}", case.family
        sizes = _SIZES.get(family, {})
        if family == LARGE:
            family, sizes = "deepseek_v3", _SIZES["deepseek_v3"] | LARGE_SIZES
        if not folder.exists():
            folder.mkdir()
            if family in toys.FAMILIES:
                toys.make_toy(folder, family, **sizes)
                with toys.editing_json(folder / "config.json") as config:
                    config.pop("layer_types", None)  # no release has it, and sglang-kt refuses V3.2's
                if case.draft:
                    toys.add_mtp_layer(folder)
            else:
                make_release(folder, case.family, quantized=False, **sizes)  # with its MTP layer, if it has one
        return folder

    def _make(self, case: Case) -> Output:
        source, folder = self.source(case), self.work / case.name
        if case.options is None:
            return Output(source, source, {})
        data = {"calibration": str(TEXT), "samples": 4, "seq_len": 128} if case.is_calibrated else {}
        made = quantize(source, folder, **_ALWAYS, **case.options, **data)
        served, verdicts = folder, made.engines
        if case.split:
            verdicts = split(folder, root := self.work / f"{case.name}-split", **case.split).engines
            served = root / "node-00"
        if case.damage:
            served = shutil.copytree(folder, self.work / f"{case.name}-damaged", dirs_exist_ok=True)
            getattr(damage, case.damage)(served)
        if case.flagless:
            verdicts = {engine: Verdict(loads=not x.flags and x.loads) for engine, x in verdicts.items()}
        return Output(served, folder, verdicts)

    def says(self, case: Case, engine: str) -> bool | None:
        """Whether mlaquant says that the engine loads it. None if it does not know."""
        try:
            return case.options is None or self[case].verdicts[engine].loads
        except InputError:
            return False
