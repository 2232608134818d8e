"""The job's split, into a folder beside the output."""

from dataclasses import dataclass
from pathlib import Path

from mlaquant.checkpoint.output.folder import check_destination
from mlaquant.config.recipe import Recipe
from mlaquant.config.target import TargetConfig
from mlaquant.engines.placement import SplitLayout
from mlaquant.engines.split_rules import SplitDeployment
from mlaquant.models import Architecture
from mlaquant.transforms.split.loads import read_loads
from mlaquant.transforms.split.split import SplitResult, split
from mlaquant.utils.errors import InputError
from mlaquant.utils.progress import Progress


@dataclass(frozen=True)
class SplitStep:
    output: Path
    layout: SplitLayout

    @property
    def needs_measured_load(self) -> bool:
        return self.layout.placement == "balanced" and self.layout.load is None

    @property
    def _folder(self) -> Path:
        return self.output.resolve().with_name(f"{self.output.resolve().name}-split")

    def fitted(self, source: Path, architecture: Architecture, recipe: Recipe) -> Recipe:
        """The recipe with the split's sizes. Refuse a split that the model, the engines or the folder rule out."""
        deployment = SplitDeployment.of(self.layout, architecture, recipe)
        check_destination(self._folder, source)
        if self.layout.load is not None:
            read_loads(Path(self.layout.load).expanduser(), architecture.layers, architecture.experts)
        if self.needs_measured_load and not (recipe.calibration or recipe.allows_data):
            raise InputError("--placement balanced needs measured load. Give --calibration self or a file, or --load.")
        recipe = recipe.override({"tp": deployment.tp, "ep": deployment.ep})
        return recipe.preferring_modelopt() if self.layout.redundant else recipe  # vLLM has replicas only under EPLB

    def run(self, recipe: Recipe, overwrite: bool, progress: Progress) -> SplitResult:
        options = vars(self.layout) | vars(recipe.part(TargetConfig))
        return split(self.output, self._folder, **options, overwrite=overwrite, progress=progress)
