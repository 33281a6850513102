"""Runs the examples of the manual. `page` gives the text of one of its pages, as it is now or as it was released."""

import re
import shlex
from pathlib import Path

from support import picture, put

from embedstore.cli import run


def code_blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def run_tutorial(page, capsys):
    for k, name in enumerate(["cardboard", "glass", "metal", "paper", "plastic", "trash"]):
        for n in range(1, 11):
            put(Path(f"waste/{name}/{name}{n}.jpg"), 10 * k + n)
    for line in "".join(code_blocks(page("docs/tutorial.md"), "sh")).replace("\\\n", "").splitlines():
        command, _, file = line.partition(" > ")
        program, *arguments = shlex.split(command, comments=True)
        if program == "embedstore" and arguments[0] != "review":  # which has its own tests, in a browser
            assert run(arguments) == 0, line
            Path(file or "output").write_text(capsys.readouterr().out)
    assert Path("answers.csv").read_text().count(",user,") == 24
    assert len(list(Path("sorted").glob("*/*.jpg"))) == 60


def run_python_examples(page, capsys):
    for n, name in enumerate(["cat", "dog"]):
        picture(n).save(put(Path(f"photos/{name}/1.jpg"), b""))
    exec("".join(code_blocks(page("docs/python.md"), "python")), names := {})
    assert names["cosines"].shape == (1, 2)
    assert "not an image" in capsys.readouterr().out
