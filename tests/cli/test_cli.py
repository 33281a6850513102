import csv
import inspect
import io
import json
import os
import pkgutil
import re
import subprocess
from contextlib import suppress

import psutil
import pytest
from support import COMMAND, ROOT, put, run, wait_for

import embedstore
from embedstore.cli import cli, run as run_here
from embedstore.tables.reading import read_rows

MANUAL = (ROOT / "docs" / "commands.md").read_text


def run_and_list_imports(*arguments):
    result = run(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout, set(re.findall(r"^import time:.*\| +(\w+)", result.stderr, re.MULTILINE))


def test_the_main_job_imports_only_what_each_step_needs(photos, store, tiny_model, tmp_path):
    index, predictions = tmp_path / "index", tmp_path / "p.parquet"
    encode = ["encode-images", photos, "--out", store, "--labels", "folders", "--model", tiny_model]
    put(photos / "empty.jpg", b"")
    output, imports = run_and_list_imports(*encode)
    assert output == "3 encoded, 0 unchanged, 0 reused, 1 failed\n"
    assert imports & {"torch", "faiss", "duckdb", "transformers", "open_clip"} == {"torch"}
    embedstore.build_prototypes(store=store, out=index, templates="single")

    for arguments, expected in [
        (encode, "0 encoded, 3 unchanged"),
        (["--help"], "encode-images"),
        (["build-prototypes", "--store", store, "--out", index, "--templates", "single"], "0 encoded, 2 cached"),
        (["classify", store, "--index", index, "--out", predictions], "3 images classified among 2 classes"),
        (["evaluate", predictions], "95% interval"),
        (["sql", "SELECT error FROM failures", "--store", store], "empty file"),
        (["info", index], "birds, foxes"),
    ]:
        output, imports = run_and_list_imports(*arguments)
        assert expected in output
        assert not imports & {"torch", "transformers"}


def test_an_idle_rerun_does_not_even_look_at_the_model(photos, encode, monkeypatch):
    encode(photos)
    monkeypatch.delattr("embedstore.models.checkpoint.open_checkpoint")
    assert encode(photos) == {"unchanged": 3}


@pytest.mark.parametrize(
    "arguments",
    [
        ["classify", "nowhere", "--index", "nowhere", "--out", "p.parquet"],
        ["classify", "nowhere"],
        ["encode-images", "no\nwhere", "--out", "store"],
        ["encode-images", "ftp://bucket", "--out", "store"],
        ["build-prototypes", "--classes", "nowhere.csv", "--out", "index"],
        ["evaluate", __file__],
        ["evaluate", "."],
        ["sql", "SELECT nothing FROM range(1)"],
        ["info", "."],
        ["frobnicate"],
    ],
    ids=" ".join,
)
def test_a_mistake_is_one_line_and_leaves_nothing(arguments, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_here(arguments) != 0
    output, errors = capsys.readouterr()
    assert (output, errors.count("\n"), errors[:7], os.listdir()) == ("", 1, "Error: ", [])


def test_text_stays_text_in_every_format(capsys):
    query = """SELECT unnest(['=1+1', 'a,"b"', '-1', e'x\\ny']) AS name, 1::HUGEINT AS n, 'nan'::DOUBLE AS x"""
    outputs = {}
    for style in ("csv", "json", "table"):
        assert run_here(["sql", query, "--format", style]) == 0
        outputs[style] = capsys.readouterr().out
    assert [row["name"] for row in csv.DictReader(io.StringIO(outputs["csv"]))] == ["'=1+1", 'a,"b"', "-1", "x\ny"]
    assert json.loads(outputs["json"])[0] == {"name": "=1+1", "n": 1, "x": None}
    assert len(outputs["table"].splitlines()) == 6


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ("0.10405733::FLOAT AS score", "0.104"),
        ("2 / 3 AS probability", "0.667"),
        ("[0.91234565, 0.5]::FLOAT[] AS tag_probabilities", "0.912, 0.500"),
        ("19.99::FLOAT AS price", "19.99"),
        ("19.99::DOUBLE AS score", "19.99"),
        ("1234567.5::DOUBLE AS score", "1234567.5"),
        ("0.00002::DOUBLE AS probability", "0.00002"),
        ("-33.8567844::DOUBLE AS latitude", "-33.8567844"),
        ("100::DOUBLE AS weight", "100"),
        ("['a.jpg', 'b.jpg'] AS paths", "a.jpg, b.jpg"),
        ("[{'id': 'owl', 'probability': 0.98765::FLOAT}] AS top_k", "(id: owl, probability: 0.988)"),
    ],
)
def test_a_table_rounds_only_scores_and_prints_lists_plainly(column, expected, capsys):
    assert run_here(["sql", f"SELECT {column}"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].strip() == expected


def test_csv_and_json_keep_every_digit_and_their_lists(capsys):
    query = "SELECT 2 / 3 AS probability, ['a'] AS paths"
    run_here(["sql", query, "--format", "csv"])
    assert list(csv.reader(io.StringIO(capsys.readouterr().out)))[1] == [str(2 / 3), '["a"]']
    run_here(["sql", query, "--format", "json"])
    assert json.loads(capsys.readouterr().out) == [{"probability": 2 / 3, "paths": ["a"]}]


@pytest.mark.parametrize("name", cli.commands)
def test_every_command_is_documented_and_is_a_public_function(name):
    command, function = cli.commands[name], getattr(embedstore, name.replace("-", "_"))
    assert f"embedstore {name}" in command.help
    section = MANUAL().split("\n## ")[0] + MANUAL().split(f"## {name}\n")[1].split("\n## ")[0]
    for parameter in command.params:
        assert parameter.name in ("style", "class_names", *inspect.signature(function).parameters)
        assert parameter.param_type_name == "argument" or parameter.opts[0] in section


def test_every_public_name_is_there():
    assert all(getattr(embedstore, name).__name__ == name for name in embedstore.__all__)
    # Importing a submodule would put it in the place of a function with the same name.
    assert not {module.name for module in pkgutil.iter_modules(embedstore.__path__)} & set(embedstore.__all__)


def test_our_csv_reads_back_as_what_was_written(capsys, tmp_path):
    names = ["+ve", "-Xk3.jpg", "@user/1.jpg", "'=x", "'twas", "a\r=1+1", "-1"]
    query = " UNION ALL ".join(f"SELECT $${name}$$ AS id, 1 AS n, 2 AS n" for name in names)
    run_here(["sql", query, "--format", "csv"])
    file = put(tmp_path / "out.csv", capsys.readouterr().out)
    assert [row[0] for row in read_rows(str(file), [("id",)])] == names
    run_here(["sql", query, "--format", "json"])
    assert json.loads(capsys.readouterr().out)[0] == {"id": "+ve", "n": 1, "n_1": 2}


def test_an_interrupt_during_a_query_is_no_traceback():
    query = "SELECT sum(hash(range)) FROM range(1e13::BIGINT)"
    process = psutil.Popen([*COMMAND, "sql", query], stderr=subprocess.PIPE, text=True)
    try:
        wait_for(lambda: process.cpu_times().user > 2)
        process.terminate()
        assert "Traceback" not in process.communicate(timeout=20)[1]
        assert process.wait() == 130
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_a_log_file_gets_lines_and_no_bar(monkeypatch, capsys):
    from embedstore.cli import output

    monkeypatch.setattr(output, "LOG_INTERVAL_SECONDS", -1)
    output.with_progress("images", lambda progress: progress(1500, 3000), {})
    assert capsys.readouterr().err == "1,500 of 3,000 images done\n"
