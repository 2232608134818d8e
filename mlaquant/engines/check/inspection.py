"""The rules that need only a checkpoint's configs and tensor specs, so that a planned output can be judged too."""

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace

from mlaquant.checkpoint.files import CONFIG
from mlaquant.checkpoint.location import Location
from mlaquant.config.target import TargetConfig
from mlaquant.engines.check.agreement import agreement_faults
from mlaquant.engines.check.as_saved import as_read
from mlaquant.engines.check.configs import Quantization, ReadConfig, read_quantization, side_file_faults
from mlaquant.engines.check.deployments import deployment_of
from mlaquant.engines.check.modules import Model, gather
from mlaquant.engines.check.params import params_faults
from mlaquant.engines.check.placing import as_written, placement_faults
from mlaquant.engines.check.quirks import quirk_faults
from mlaquant.engines.check.shards import Contents
from mlaquant.engines.check.structure import structure_faults, type_faults
from mlaquant.engines.deployment import Deployment
from mlaquant.engines.judge import Verdict, deployment_faults, verdicts, with_commands
from mlaquant.engines.launch import Launch
from mlaquant.engines.split_rules import SplitDeployment
from mlaquant.models import Architecture, Unsupported, text_config
from mlaquant.models.architecture import MTP_TREE
from mlaquant.utils.errors import InputError
from mlaquant.utils.faults import Fault

_FOUR_BIT = ".weight_packed", ".weight_scale_2"
"""One of these is in each 4-bit matrix that is not as DeepSeek released it."""


class Inspection:
    """`faults` fills in the model and its quantization, for the rules that go on to read values."""

    def __init__(self, read: ReadConfig, contents: Contents, target: TargetConfig, partial: bool = False) -> None:
        self._read, self._contents, self._target = read, contents, target
        self.model = Model({}, None, partial)
        self.quantization: Quantization | None = None
        """None if the tensors could not be checked."""
        self.not_checked: list[str] = []
        self.split: SplitDeployment | None = None
        """That on disk, or one that is set here because it is about to be written."""
        self._deployment: Deployment | None = None

    def faults(self) -> Iterator[Fault]:
        return self.in_disk_names(self._faults())

    def verdicts(self, faults: Iterable[Fault], source: Location) -> dict[str, Verdict]:
        """With a command for each engine, if the model is known. `faults` hold those of `faults()`."""
        found = verdicts(faults)
        if not self._deployment:
            return found
        launch = Launch.of(self._deployment, source)
        if self.split:
            launch = replace(launch, model=shlex.quote(self.split.folder), nodes=self.split.nodes)
        return with_commands(found, launch)

    def in_disk_names(self, faults: Iterable[Fault]) -> Iterator[Fault]:
        """Rules use the common names, and users know the checkpoint's."""
        for fault in faults:
            if self.model.architecture and (naming := self.model.architecture.family.naming):
                subject, effect, detail = map(naming.in_text, (fault.subject, fault.effect, fault.detail))
                fault = replace(fault, subject=subject, effect=effect, detail=detail)
            yield fault

    def _faults(self) -> Iterator[Fault]:
        model, had_tensors = self.model, bool(self._contents.tensors)
        if not had_tensors and self._contents.faults:
            self.not_checked.append("The tensors: none could be read")
            yield from self._config_faults(required=False)
            return
        yield from self._config_faults(required=True)
        contents, architecture = self._contents, model.architecture
        if had_tensors and not contents.tensors:
            self.not_checked.append("The tensors: their names are not a model's")
            return
        self.quantization = quantization = read_quantization(self._read, model.config)
        yield from quantization.faults
        model.unread_experts |= contents.sampled
        yield from gather(model, contents, quantization)
        yield from type_faults(model)
        yield from side_file_faults(
            quantization, lambda x: sum(1 for _ in agreement_faults(model, architecture, x)) if architecture else 0
        )
        if architecture:
            yield from structure_faults(model, architecture)
            yield from agreement_faults(model, architecture, quantization)
            yield from self._limit_faults(architecture, quantization)
        else:
            self.not_checked.append("Experts, shapes, fused groups, ignore lists, MTP and the engines' limits")
        if quantization.unread:
            self.not_checked.append("Quantized matrices, their scales and the ignore lists: the format is unknown")

    def _limit_faults(self, architecture: Architecture, quantization: Quantization) -> Iterator[Fault]:
        found = deployment_of(self.model, architecture, quantization, self._target)
        if not self.split and self._contents.split:
            self.split = as_written(self._contents.split, architecture, self._target)
        if self.split:
            found = self.split.spread(found)
            yield from placement_faults(self.split)
        self._deployment = found
        yield from deployment_faults(found)
        if architecture.family.quirks.consolidated and found.quantized:
            yield from params_faults(self._read, self._contents, bool(self.split))

    def _config_faults(self, required: bool) -> Iterator[Fault]:
        model = self.model
        try:
            if (whole := self._read(CONFIG)) is None:
                if required:
                    raise InputError("it is missing, as when a job or a download did not finish")
                return
            whole, self._contents, faults = as_read(dict(whole), self._contents)
            yield from faults
            model.config, model.has_tower = text_config(whole), "vision_config" in whole
            if not isinstance(kind := model.config.get("model_type"), str):
                raise InputError("'model_type' is missing")
            try:  # an MTP layer on disk may be quantized like any other
                model.architecture = replace(Architecture.from_config(whole, CONFIG), open_mtp=True)
                if any(MTP_TREE.match(name) and name.endswith(_FOUR_BIT) for name in self._contents.tensors):
                    model.architecture = model.architecture.with_mtp_names()
            except Unsupported as error:
                effect = "its family is neither built in nor derived, so only files, formats and scales were checked"
                fix = f"rely on the engine's own checks for the rest ({error.__cause__ or 'it has no experts'})"
                yield Fault("family-unknown", "model_type", effect, fix, blocks=False, detail=repr(kind), unknown=True)
            yield from quirk_faults(model.config, model.architecture)
        except InputError as error:
            fix = "correct it, or finish the job or download that writes it"
            yield Fault("config-invalid", CONFIG, "no model can be built", fix, detail=str(error))
