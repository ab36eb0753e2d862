"""Options from a TOML file and from the environment, and the headings of the help."""

import os
import re
import shutil

import click
import pytest

from support import pipelines
from support.commands import run
from support.network import Server
from voxloom.stream import loading
from voxloom.tools.main import COMMANDS, voxloom
from voxloom.tools.options import configuration, headings

SERVICES = "serve", "worker", "gateway"


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my etc").mkdir()
    return tmp_path / "my etc" / "voxloom.toml"


def parsed(*arguments, command="serve"):
    return voxloom.get_command(None, command).make_context(command, [*map(str, arguments)]).params


def refusal(*arguments):
    with pytest.raises(click.UsageError) as caught:
        parsed(*arguments)
    return caught.value.format_message()


def test_the_command_line_beats_the_environment_which_beats_the_file(config, monkeypatch):
    config.write_text("workers = 1\nslots = 2\nmax-upload = 3\nhttp = 8080\ninsecure = true")
    for name, value in {"WORKERS": "4", "SLOTS": "5", "HTTP": "", "INSECURE": "false"}.items():
        monkeypatch.setenv(f"VOXLOOM_{name}", value)
    monkeypatch.setenv("VOXLOOM_CONFIG", str(config))
    values = parsed("--workers", 6)
    assert (values["workers"], values["slots"], values["max_upload"]) == (6, 5, 3 << 20)
    assert (values["http"].port, values["insecure"]) == (8080, False)


@pytest.mark.parametrize("command", SERVICES)
def test_each_service_takes_a_file_from_a_windows_editor(config, command):
    config.write_bytes('\ufefflog-level = "debug"\r\ninsecure = false\r\n'.encode())
    values = parsed("--config", config, command=command)
    assert (values["log_level"], values["insecure"]) == ("debug", False)


def test_a_list_in_the_environment_is_parted_only_at_semicolons(monkeypatch):
    models = r"vosk:C:\my models\en", "openwakeword:alexa,timer", "whisper:base"
    monkeypatch.setenv("VOXLOOM_MODEL", "; ".join(models) + ";")
    monkeypatch.setenv("VOXLOOM_SET", "hotwords=New York,Leeds;threshold=0.6")
    values = parsed()
    assert values["models"] == models
    assert values["settings"] == {"hotwords": ["New York", "Leeds"], "threshold": 0.6}


def test_paths_start_from_the_file(config):
    (etc := config.parent).joinpath("words.txt").write_text("Leeds\n")
    (etc / "chain.pem").touch()
    config.write_text(
        'keys = "keys"\ntls-cert = "chain.pem"\nmodel = "my.toml"\nset = ["hotwords=@words.txt"]'
    )
    values = parsed("--config", "my etc/voxloom.toml")
    assert (values["keys"], values["tls_cert"]) == (str(etc / "keys"), str(etc / "chain.pem"))
    assert values["models"] == (str(etc / "my.toml"),)
    assert values["settings"] == {"hotwords": ["Leeds"]}
    assert parsed("--config", config, "--keys", "mine")["keys"] == "mine"


@pytest.mark.parametrize(
    "model",
    [
        "silero-vad",
        "silero-vd",
        "whisper:base",
        "whisper:owner/name",
        "sherpa:owner/name",
        "python:json:dumps",
        "{}missing.toml",
        "gtcrn+vosk:{}c++",
        "vosk:{}zipped",
        "vosk:{}models/missing",
        "openwakeword:alexa,{}mine.onnx",
        "silero-vad+python:{}notes.py:take",
    ],
)
def test_only_the_paths_in_a_models_name_are_moved(config, model):
    for name in "base", "c++", "zipped.zip", "mine.onnx", "notes.py", "silero-vad":
        (config.parent / name).touch()
    moved = model.format(f"{config.parent}{os.sep}").replace("models/", f"models{os.sep}")
    assert loading.anchored(model.format(""), config.parent) == moved


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('tokn = "hunter2"', "unknown key 'tokn': did you mean 'token'"),
        ('tls_key = "key.pem"', "did you mean 'tls-key'"),
        ('[gateway]\ntoken = "hunter2"', "tables are not used"),
        ('[set]\ntoken = "hunter2"', "'set' must be a list of texts"),
        ("token = hunter2", r"\(at line 1, column 9\)"),
        ('token = ["hunter2"]', "'token' must be text in quotes"),
        ('token = ""', "'token' in .*: it is empty"),
        ('insecure = "false"', "'insecure' must be true or false"),
        ("workers = true", "'workers' must be a whole number"),
        ("workers = 1.5", "'workers' must be a whole number"),
        ("workers = -1", "'workers' in .* not in the range"),
        ('log-level = "loud"', "'log-level' in "),
        ('tls-cert = "missing.pem"', "'tls-cert' in .* does not exist"),
        (r'keys = "C:\temp\new"', "put backslashes in single quotes"),
        ('config = "other.toml"', "unknown key 'config'"),
        pytest.param("model = " + "[" * 5000, "recursion", id="deep"),
        pytest.param("#" * (configuration.MAX_CONFIG_BYTES + 1), "larger than 1 MiB", id="large"),
    ],
)
def test_a_fault_names_the_file_and_no_secret(config, text, message):
    config.write_text(text)
    said = refusal("--config", config)
    assert re.search(message, said)
    assert str(config) in said
    assert "hunter2" not in said


def test_a_file_that_cannot_be_read_is_a_wrong_call(config):
    assert str(config) in run("serve", "--config", config, status=2).stderr
    config.write_text("workers = 1", "utf-16")
    assert "save it as UTF-8" in refusal("--config", config)


def test_a_fault_names_the_variable_or_the_flag_that_gave_the_value(monkeypatch):
    monkeypatch.setenv("VOXLOOM_WORKERS", "many")
    assert "for VOXLOOM_WORKERS: 'many'" in refusal()
    assert "for '--workers': 'few'" in refusal("--workers", "few")


@pytest.mark.parametrize("name", ["VOXLOOM_TOKN", "VOXLOOM_TOKEN_FILE"])
def test_a_mistyped_guard_is_refused_unless_the_guard_is_set(monkeypatch, name):
    monkeypatch.setenv(name, "hunter2")
    assert refusal() == f"{name} is not read: did you mean VOXLOOM_TOKEN?"
    assert parsed("--token", "hunter2")["token"] == "hunter2"


@pytest.mark.parametrize("name", ["VOXLOOM_TOKEN", "VOXLOOM_TWILIO_SECRET"])
def test_an_empty_secret_does_not_leave_the_gateway_open(monkeypatch, name):
    monkeypatch.setenv(name, "")
    assert "it is empty" in refusal()


def test_a_users_own_variables_are_left_alone(monkeypatch):
    for name in "VOXLOOM_TWILIO_NUMBER", "VOXLOOM_HF_TOKEN":
        monkeypatch.setenv(name, "1")
    assert parsed()["token"] is None


def test_other_mistyped_variables_warn_but_those_of_other_commands_do_not(monkeypatch, capsys):
    services = [voxloom.get_command(None, name) for name in SERVICES]
    keys = {"home", "layers", *(key for service in services for key in service.options)}
    for service in services:
        with monkeypatch.context() as patch:
            for key in keys - service.options.keys():
                patch.setenv(f"VOXLOOM_{key.upper().replace('-', '_')}", "1")
            service.make_context("service", [])
    assert not capsys.readouterr().err
    monkeypatch.setenv("VOXLOOM_WORKER", "4")
    assert parsed()["workers"] is None
    assert "did you mean VOXLOOM_WORKERS?" in capsys.readouterr().err


def test_a_server_runs_from_its_file_and_keeps_its_token_to_itself(config, monkeypatch):
    shutil.copytree(pipelines.TINY.parent, config.parent / "models")
    config.write_text('model = ["models/tiny.toml"]\ntoken = "hunter2"\nlog-level = "debug"')
    monkeypatch.setenv("VOXLOOM_WORKERS", "1")
    monkeypatch.setenv("VOXLOOM_SLOTS", "7")
    with Server("--config", config, models=()) as server:
        (worker,) = server.workers().values()
        assert (worker.models[0].name, worker.slots) == ("tiny", 7)
        assert "hunter2" not in server.errors() + run("serve", "-c", config, "--help").output


@pytest.mark.parametrize("name", COMMANDS)
def test_a_help_has_each_option_once_and_few_under_any_heading(name):
    command, text = voxloom.get_command(None, name), run(name, "--help").stdout
    options = [x for x in command.params if isinstance(x, click.Option)]
    flags = [next(flag for flag in x.opts if flag[1] == "-") for x in options]
    shown = re.findall(r"^  (?:-\w, )?(--[\w-]+)", text.partition("\nOptions:")[2], re.M)
    assert sorted(shown) == sorted([*flags, "--help"])
    assert max(len(re.findall("^  -", part, re.M)) for part in text.split("\n\n")) <= 14


def test_the_help_of_score_begins_with_the_model_and_ends_with_model_files():
    titles = re.findall(r"^(\w.*):\n  (\S+)", run("score", "--help").stdout, re.M)
    assert (titles[0], titles[-1]) == (("Options", "-m,"), ("Loading a model file", "--shape"))


def test_the_headings_name_no_option_that_has_gone():
    used = {x for name in COMMANDS for y in voxloom.get_command(None, name).params for x in y.opts}
    listed = [x for x in vars(headings).values() if isinstance(x, headings.Heading)]
    assert {flag for heading in listed for flag in heading.flags.split()} <= used
