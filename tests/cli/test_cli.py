import os
import pty
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

import mlaquant
from mlaquant.cli.main import cli


def test_help_imports_no_torch():
    for command in ([], ["quantize"]):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "mlaquant", *command, "--help"], capture_output=True, text=True
        )
        imported = set(re.findall(r"\| +(\w+)", done.stderr))
        assert done.returncode == 0 and "Usage: mlaquant" in done.stdout
        assert "click" in imported and not imported & {"torch", "transformers", "numba", "numpy", "pydantic"}


def test_every_exported_name_exists():
    assert all(getattr(mlaquant, name) for name in mlaquant.__all__)
    assert set(mlaquant.__all__) <= set(dir(mlaquant))


@pytest.mark.parametrize("name", cli.commands)
def test_help_has_every_flag_and_cuts_no_sentence(name):
    command = cli.commands[name]
    page = CliRunner().invoke(cli, [name, "--help"]).output
    assert all(flag in page for x in command.params for flag in x.opts if flag.startswith("--")) and "x>=" not in page
    assert not command.get_short_help_str(64).endswith("...")


def test_the_help_of_quantize_leads_with_a_dozen_flags():
    sections = re.split(r"(?m)^\w[\w ]+:$", CliRunner().invoke(cli, ["quantize", "--help"]).output)
    first, *others = (re.findall(r"(?m)^  (--[\w-]+)", section) for section in sections[1:])
    assert len(first) == 12 and {"--format", "--calibration", "--push"} <= set(first)
    assert len(others) > 5 and not set(first) & {flag for section in others for flag in section}


def test_away_from_a_terminal_there_are_plain_lines_and_a_summary(toy, out, run):
    done = run("quantize", toy(), out)
    assert re.findall(r"^layer (\d) done \(\d+%, about [\d:]+ left\)$", done.err, re.MULTILINE) == ["0", "1"]
    for words in ("4.50 in the 12 quantized", "outside --scope experts", "Fallbacks: none", "transformers   no"):
        assert words in done.err
    assert "\x1b" not in done.err and done.json["passed"] is True
    assert done.json["output_bytes"] == sum(path.stat().st_size for path in out.glob("*.safetensors"))


@pytest.mark.usefixtures("preloaded")
def test_at_a_terminal_there_is_a_bar_and_names_stay_text(toy, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "mlaquant", "quantize", toy(), tmp_path / "[bold]out"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment, text=True) as process:
        os.close(theirs)
        screen = b""
        with pytest.raises(OSError):  # how Linux ends a terminal's output
            while True:
                screen += os.read(ours, 4096)
        assert process.stdout.read().startswith("Wrote")
    assert "━" in screen.decode() and b"100%" in screen and b"[bold]out" in screen


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--format", "int9"], "--format"),
        (["--device", "tpu"], "--device 'tpu'"),
        (["--device", "cuda:99"], "cuda:99"),
        (["--eval-samples", "3"], "need --validate"),
        (["--tp", "0"], "--tp"),
        (["--validate", "--seq-len", "64"], "use --eval-seq-len"),
        (["--calibration", "a.txt", "b.txt"], "b.txt. Repeat --calibration"),
        (["stray"], "takes: stray."),
    ],
)
def test_bad_usage(toy, refused, flags, words):
    assert words in refused(toy(), *flags)


def test_a_second_text_is_not_taken_for_a_checkpoint(toy, text, run):
    assert "Repeat --text" in run("validate", toy(), "--reference", toy(), "--text", text, text, code=2).json["error"]
