"""What each engine needs in order to load a checkpoint. Every rule yields `Fault`s, and `judge` weighs them."""

from mlaquant.engines.deployment import Deployment
from mlaquant.engines.judge import Verdict, deployment_verdicts, group_verdicts, needs_one_format, require_target

__all__ = ["Deployment", "Verdict", "deployment_verdicts", "group_verdicts", "needs_one_format", "require_target"]
