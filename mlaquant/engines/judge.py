"""From faults to a verdict for each engine, or a refusal. `plan`, `quantize`, `split`, `push` and `check` share it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from mlaquant.engines.deployment import Deployment
from mlaquant.engines.evidence import evidence_faults
from mlaquant.engines.findings import LIMITS, Finding, fold
from mlaquant.engines.launch import Launch
from mlaquant.engines.named import BY_NAME
from mlaquant.engines.rules import general_faults
from mlaquant.formats.int4 import INT4
from mlaquant.formats.nvfp4 import NVFP4
from mlaquant.formats.registry import weight_only_schemes
from mlaquant.formats.scheme import Scheme
from mlaquant.models import Role
from mlaquant.utils.engine_names import ENGINES, SERVERS
from mlaquant.utils.errors import InputError
from mlaquant.utils.faults import Fault

_INSIST = "To write it all the same, for mlaquant's own runtime, add --allow-unloadable."


@dataclass
class Verdict:
    """Whether one engine loads the checkpoint, why not, and how to launch it."""

    loads: bool | None = True
    """None if that is not known. A note says why."""
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    """For the engine's command line, each with its value. A note gives the reason."""
    environment: list[str] = field(default_factory=list)
    """The same for variables, as NAME=value."""
    command: str | None = None
    """For a POSIX shell, with those flags and variables. None where the engine does not load it."""

    def other_notes(self) -> list[str]:
        """Those that the command leaves to be said."""
        given = [*self.flags, *self.environment] if self.command else []
        return [note for note in self.notes if not any(words in note for words in given)]


def deployment_faults(deployment: Deployment) -> Iterator[Fault]:
    """Every engine's. What several of them have in common is one fault."""
    yield from general_faults(deployment)
    engines = defaultdict(list)
    for name, engine in BY_NAME.items():
        for fault in (*evidence_faults(deployment, name), *engine.faults(deployment)):
            engines[replace(fault, engines=())].append(name)
    yield from (replace(fault, engines=tuple(names)) for fault, names in engines.items())


def verdicts(faults: Iterable[Fault]) -> dict[str, Verdict]:
    """Without commands. Of the faults that do not block, only the engine rules' advice is kept."""
    faults, result = list(faults), {}
    for engine in ENGINES:
        own = [fault for fault in faults if engine in fault.engines]
        advice = [fault for fault in own if not fault.blocks and (fault.rule in LIMITS or fault.unknown)]
        problems = list(map(describe, fold([fault for fault in own if fault.blocks], [engine])))
        unknown = any(fault.unknown for fault in advice)
        result[engine] = Verdict(
            loads=None if unknown and not problems else not problems,
            problems=problems,
            notes=list(map(describe, fold(advice, [engine]))),
            flags=list(dict.fromkeys(fault.flags for fault in advice if fault.flags)),
            environment=list(dict.fromkeys(fault.variable for fault in advice if fault.variable)),
        )
    return result


def with_commands(found: Mapping[str, Verdict], launch: Launch) -> dict[str, Verdict]:
    result = dict(found)
    for engine, verdict in found.items():
        if verdict.loads is not False and (line := BY_NAME[engine].command(replace(launch, flags=verdict.flags))):
            caution = ["the tokenizer is Python code in the checkpoint: read it first"] * launch.own_code
            command = " ".join([*verdict.environment, line])
            result[engine] = replace(verdict, notes=verdict.notes + caution, command=command)
    return result


def describe(finding: Finding) -> str:
    """One line. That of an engine rule names its own subject."""
    if finding.rule in LIMITS:
        return finding.effect
    subject = f"{finding.subject} is {finding.detail}" if finding.rule == "tensor-shape" else finding.subject
    return f"{subject}: {finding.effect} ({finding.fix})"


def obstacles(found: Mapping[str, Verdict], engines: Sequence[str]) -> list[str]:
    """Why the named engines cannot be said to load it or, with none named, why neither server loads it."""
    if not engines and any(found[engine].loads is not False for engine in SERVERS):
        return []
    stopped = {engine: found[engine] for engine in engines or SERVERS if not found[engine].loads}
    return [f"{engine}: {why}" for engine, verdict in stopped.items() for why in verdict.problems or verdict.notes]


def deployment_verdicts(deployment: Deployment) -> dict[str, Verdict]:
    return verdicts(deployment_faults(deployment))


def group_verdicts(deployment: Deployment, shapes: Mapping[str, tuple[int, ...]], scheme: Scheme) -> dict[str, Verdict]:
    """Whether each engine would take some matrices in a scheme, at the deployment's --tp and --ep. It reads no plan.

    `shapes` has (outputs, inputs) by module: those of one scheme group, where expert 0 stands for its layer, or of a
    layer's whole shared expert. The deployment's other matrices do not count. Choices that vLLM or SGLang take one by
    one they take together, unless `needs_one_format`, or the family is derived, so that any mix is unknown.
    `quantization.assignment.misfit` says whether the matrices can be stored so at all.
    """
    architecture = deployment.architecture
    experts = (architecture.scheme_group(x) for x in shapes if architecture.role(x) is Role.EXPERT)
    plain = () if scheme.is_quantized else tuple(dict.fromkeys(experts))
    return deployment_verdicts(replace(deployment.with_only(shapes, scheme), plain_experts=plain, mixed_experts=False))


def needs_one_format(deployment: Deployment, engines: Sequence[str]) -> bool:
    """Whether all layers' experts must have one scheme: under EPLB, and in every engine but vLLM and SGLang."""
    return deployment.eplb or bool(deployment.redundant) or not set(engines) <= set(SERVERS)


def _is_open(found: Mapping[str, Verdict], engines: Sequence[str]) -> bool:
    """Whether no rule stands against these engines."""
    return all(found[engine].loads is not False for engine in engines)


def _alternatives(d: Deployment) -> Iterator[Deployment]:
    """The same matrices in NVFP4, in INT4, or in their format with other groups. A mix has none."""
    own = d.scheme
    for x in weight_only_schemes() if d.quantized and not d.is_mix else ():
        divides = x.group_size and all(inputs % x.group_size == 0 for _, inputs in d.quantized.values())
        if divides and x.format in (NVFP4, INT4, own.format):
            scheme = replace(x, static_inputs=own.static_inputs and x.format is own.format)
            yield replace(d, scheme=scheme, schemes=dict.fromkeys(d.quantized, scheme))


def require_target(deployment: Deployment, engines: tuple[str, ...]) -> None:
    """Refuse a deployment that its target cannot load, and name the schemes that it could."""
    found = deployment_verdicts(deployment)
    if not (problems := obstacles(found, engines)):
        return
    others = {x.scheme.flags: deployment_verdicts(x) for x in _alternatives(deployment)}
    fitting = [flags for flags, other in others.items() if not obstacles(other, engines)]
    if not engines:
        fitting += [f"--engine {engine}" for engine, verdict in found.items() if verdict.loads]
    way_out = f"These settings fit: {'; '.join(fitting)}."
    if not fitting:
        start = "Change --layer-format," if deployment.is_mix else "No other format fits: change --scope,"
        way_out = f"{start} --exclude, --tp, --ep or --engine."
    untried = [flags for flags, other in others.items() if engines and _is_open(other, engines)]
    if untried and not fitting:
        way_out = f"These settings may load, but were not run, so leave --engine out: {'; '.join(untried)}."
    if _is_open(found, engines or SERVERS):
        way_out = f"{way_out}\n" * bool(fitting) + "To write it and try it, leave that --engine out."
        raise InputError("\n  ".join(["The result is not known to load.", *problems]) + f"\n{way_out}")
    raise InputError("\n  ".join(["The result would not load.", *problems]) + f"\n{way_out}\n{_INSIST}")
