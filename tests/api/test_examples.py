"""The fine-tuning and generation scripts. tests/ring has the ring's."""

import re
import runpy
from pathlib import Path
from unittest import mock

import pytest
from support.plans import forget_plans

from flashtrio.api import dispatch

pytest.importorskip("transformers")
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def printed(script, *arguments):
        monkeypatch.setattr("sys.argv", [script, *map(str, arguments)])
        forget_plans()  # With those of an earlier run, a call would need no launcher.
        with mock.patch.object(dispatch, "launcher", wraps=dispatch.launcher) as launcher:
            runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        assert launcher.called
        return capsys.readouterr().out

    return printed


def test_a_tuned_model_recites_its_documents(run, tmp_path):
    (tmp_path / "text").write_text("one two\n\nred, green\n")
    log = run("finetune.py", "--text", tmp_path / "text", "--batch", 2, "--steps", 30, "--save", tmp_path / "tuned")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", log)]
    assert losses[-1] < losses[0] / 10
    assert run("generate.py", "--model", tmp_path / "tuned", "on", "red,").splitlines() == ["one two", "red, green"]
    resumed = run("finetune.py", "--model", tmp_path / "tuned", "--text", tmp_path / "text", "--batch", 2, "--steps", 1)
    assert float(resumed.split()[-1]) < losses[0] / 10


def test_the_defaults_need_no_files(run):
    assert run("finetune.py", "--steps", 1).startswith("step 0: loss ")
    first, second = run("generate.py", "--tokens", 3).splitlines()
    assert "Tiles" in first and "The scores" in second


@pytest.mark.parametrize(
    ("command", "message"),
    [(["finetune.py", "--batch", 5], "number of documents, 4"), (["generate.py", ""], "a prompt cannot be empty")],
)
def test_bad_arguments(run, capsys, command, message):
    with pytest.raises(SystemExit):
        run(*command)
    assert message in capsys.readouterr().err
