"""What tells one family from another stays in models/."""

import ast
from pathlib import Path

import mlaquant
from mlaquant.models import FAMILIES

SOURCE = Path(mlaquant.__file__).parent


def model_types_in(path):
    constants = (node.value for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Constant))
    return FAMILIES.keys() & constants


def test_only_models_spells_a_model_type():
    spelling = {path.relative_to(SOURCE).parts[0] for path in SOURCE.rglob("*.py") if model_types_in(path)}
    assert spelling == {"models"}


def test_every_file_of_families_has_a_model_type():
    files = [path for path in (SOURCE / "models" / "families").glob("*.py") if path.stem != "__init__"]
    assert files and all(map(model_types_in, files))
