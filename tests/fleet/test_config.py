"""The config file as people save it, and how it meets flags and variables."""

import os
import shlex
import sys
from unittest import mock

import pytest
import typer

from tokenloom_cli import main
from tokenloom_cli.config import schema
from tokenloom_cli.config.plan import Invocation
from tokenloom_service.process import ServiceError

CLEAN = """\
version: 1
api_keys: [one, two]
max_model_len: 512
models:
  - name: [chat, 0123]
    model: org/large
    workers: 2
    trust_remote_code: true
  - model: org/small
    idle_timeout: 10m
"""


@pytest.fixture
def invoke(tmp_path):
    """Gives what `tokenloom serve` would run, without running it."""

    def invoke(text=None, line="", **variables):
        arguments = ["tokenloom", "serve", *shlex.split(line)]
        if text is not None:
            (path := tmp_path / "f.yaml").write_bytes(
                text.encode() if isinstance(text, str) else text
            )
            arguments += ["--config", str(path)]
        with (
            mock.patch("tokenloom_cli.serve.serve") as serve,
            mock.patch.object(sys, "argv", arguments),
            mock.patch.dict(os.environ, variables),
            pytest.raises(SystemExit) as exit,
        ):
            main.run()
        if exit.value.code:
            raise ServiceError(exit.value.code)
        return serve.call_args.args[0]

    return invoke


@pytest.fixture
def plan(tmp_path):
    """The same for a file alone, without the cost of building the command line each time."""

    def plan(text):
        (path := tmp_path / "f.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        defaults = {name: option.default for name, option in schema.OPTIONS.items()}
        return Invocation([], defaults, config=path).plan()

    return plan


def test_the_file_takes_every_option_of_the_command():
    parameters = typer.main.get_command(main.app).commands["serve"].params

    assert {p.name for p in parameters} - {"models", "config", "lora_adapters"} == {*schema.OPTIONS}


def test_a_clean_file(plan):
    made = plan(CLEAN)
    large, small = made.deployments

    assert made.values["api_keys"] == "one,two"
    assert (large.models, large.workers, large.idle_seconds) == ([["chat", "0123"]], 2, None)
    assert (small.models, small.workers, small.idle_seconds) == ([["org/small", "small"]], 1, 600)
    assert (large.settings.trust_remote_code, small.settings.trust_remote_code) == (True, False)
    assert large.settings.max_model_len == small.settings.max_model_len == 512


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        "---\n\n# mine\n" + CLEAN.replace("\n", "  \r\n\r\n").rstrip(),
        CLEAN.replace("_", "-").replace("true", "yes").replace("10m", "600"),
        CLEAN.replace("[one, two]", "one,two").replace("512", '"512"') + "idle_timeout: off",
        CLEAN.replace("    workers: 2", "    <<: *big\n    adapters:").replace(
            "version: 1", "x-big: &big {workers: 2, trust_remote_code: no}"
        ),
    ],
    ids=["bom", "utf-16", "blank lines", "dashes", "as flags", "anchors"],
)
def test_files_as_people_save_them_load_alike(plan, saved):
    assert plan(saved).deployments == plan(CLEAN).deployments


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_model_len", "max-modle-len", "line 3: unknown option: did you mean max_model_len?"),
        ("    model: org/large", "    modle: x", "line 6: unknown option: did you mean model?"),
        ("workers: 2", "port: 2", "line 7: port is not a model's own option"),
        ("workers: 2", "workers: 0", "line 7: workers must be a whole number, at least 1"),
        ("workers: 2", "dtype: bf16", "line 7: dtype must be one of auto, bfloat16"),
        ("workers: 2", "quantize: int 8", "did you mean int8?"),
        ("workers: 2", "kv-cache-gb: nan", "line 7: kv_cache_gb must be a number"),
        ("workers: 2", "adapters: {a: [b]}", "line 7: adapters must be lines of"),
        ("workers: 2", "adapters: {'a,b': c}", "line 7: the adapter 'a,b' cannot be listed"),
        ("workers: 2", "trust-remote-code: no", "line 8: this option is given twice"),
        ("workers: 2", "model: b", "line 7: this field repeats the one on line 6"),
        ("    workers", "\tworkers", "line 7: YAML does not allow a tab"),
        ("true", "maybe", "line 8: trust_remote_code must be true or false"),
        ("true", "true\n    upstream: http://u:SECRET@a", "line 7: --workers cannot be used"),
        ("10m", "soon", "line 10: --idle-timeout must be"),
        ("idle_timeout: 10m", "name: 0123", "line 10: two models would be named 0123"),
        ("- model: org/small", "- name: x", "line 9: this entry has no model"),
        ("[one, two]", "", "line 2: api_keys is blank"),
        ("[one, two]", "${SECRET}", "line 2: api_keys must be the value itself"),
        ("[one, two]", "{SECRET: 1}", "line 2: api_keys must be one piece of text"),
        ("[one, two]", '"SECRET', "line 2: a quote is not closed"),
        ("api_keys", "sk-SECRET", "line 2: unknown option"),
        ("version: 1", "version: 2", "line 1: this release reads only version 1"),
        ("version: 1", "\nretention: 7", "line 2: --retention must be"),
        (CLEAN, "# nothing\n", "the file is empty"),
        (CLEAN, "port: 1", "has no `models:`"),
        (CLEAN, "models:\n  a: b", "line 1: models must be a list"),
        (CLEAN, "- a", "line 1: the file must be lines of"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_refused_with_its_line_and_no_secret(plan, old, new, message):
    with pytest.raises(ServiceError) as refusal:
        plan(CLEAN.replace(old, new))

    assert message in str(refusal.value) and "SECRET" not in str(refusal.value)


def test_paths_are_relative_to_the_file(plan, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    (tmp_path / "runs" / "mine").mkdir(parents=True)
    top = "keys_file: k.yaml\ntls_cert: ~/c.pem\ndatabase: db.sqlite\nchat_template: chatml\n"

    made = plan(f"{top}models: [runs/mine, org/hub, {{model: ~/m, chat_template: ./t.jinja}}]")

    local, hub, home = (each.settings for each in made.deployments)
    paths = [str(made.values[name]) for name in ("keys_file", "database", "tls_cert")]
    assert paths == [f"{tmp_path}/k.yaml", f"{tmp_path}/db.sqlite", "/home/me/c.pem"]
    assert (local.model, local.names()) == (f"{tmp_path}/runs/mine", ["runs/mine", "mine"])
    assert (hub.model, hub.chat_template) == ("org/hub", "chatml")
    assert (home.model, home.chat_template) == ("/home/me/m", f"{tmp_path}/t.jinja")


def test_a_comma_in_a_path_does_not_split_its_name(plan):
    made = plan("models:\n- ./lr=1,bs=2\n- ./lr=1,bs=4")

    assert [each.models[0][-1] for each in made.deployments] == ["lr=1,bs=2", "lr=1,bs=4"]


def test_an_entry_beats_a_flag_which_beats_a_variable_which_beats_the_top(invoke):
    text = "speculate: 1\nthreads: 1\nmax_waiting: 1\nmax_running: 1\n"
    text += "models: [{model: a/b, threads: 4}]"
    variables = {"TOKENLOOM_SPECULATE": "2", "TOKENLOOM_MAX_WAITING": "2"}

    own = invoke(text, "--threads 3 --speculate 8", **variables).plan().deployments[0].settings

    assert (own.threads, own.speculate, own.max_waiting, own.max_running) == (4, 8, 2, 1)


def test_overwritten_weights_count_as_a_change_and_a_trainers_log_does_not(plan, tmp_path):
    (weights := tmp_path / "model.safetensors").write_bytes(b"old")
    before, facts = plan("model: .").deployments, weights.stat()
    (tmp_path / "train.log").touch()
    assert plan("model: .").deployments == before

    (draft := tmp_path / "draft").write_bytes(b"new")
    os.utime(draft, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    draft.replace(weights)

    assert plan("model: .").deployments != before


def test_an_adapter_that_cannot_be_batched_gets_workers_of_its_own(plan, tmp_path):
    for folder, file, text in (
        ("base", "config.json", "{}"),
        ("dora", "adapter_config.json", '{"peft_type": "LORA", "use_dora": true}'),
    ):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / file).write_text(text)

    made = plan("models: [{model: base, workers: 2, adapters: {mine: dora}}]")

    base, merged = made.deployments
    assert (base.models, merged.models, merged.workers) == ([["base"]], [["mine"]], 2)
    assert merged.settings.base_model == base.settings.model and "DoRA" in merged.note
    assert made.default_model == "base"


def test_a_missing_adapter_fails_alone(plan, tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "config.json").write_text("{}")

    base, lost = plan("models: [{model: base, adapters: {lost: ./lost}}]").deployments

    assert (base.models, base.fault, lost.models) == ([["base"]], "", [["lost"]])
    assert lost.fault.startswith("the adapter lost: ")


def test_a_vllm_command_line(invoke, capsys):
    json_form = """'{"name": "b", "path": "org/b", "base_model_name": "org/m"}'"""
    line = (
        f"org/m --served-model-name x y -tp 2 --max_model_len 32K --dtype half --enable-lora -p 80 "
        f"--lora-modules a=org/a {json_form} --api-key k1 k2 --gpu-memory-utilization 0.9 -dp=3"
    )

    made = invoke(line=line)

    expected = {"name": "x,y", "tensor_parallel": 2, "max_model_len": 32768, "dtype": "float16"}
    expected |= {"adapters": "a=org/a,b=org/b", "api_keys": "k1,k2", "workers": 3, "port": 80}
    assert list(made.models) == ["org/m"] and made.values.items() >= expected.items()
    assert "--gpu-memory-utilization has no effect" in capsys.readouterr().err
    assert list(invoke(line="--api-key k org/m").models) == ["org/m"]  # as TGI's


@pytest.mark.parametrize(
    "limit", ['{"image": 2, "video": 0}', '{"image": {"count": 2}}', "image=2"]
)
def test_vllms_limit_on_images(invoke, limit):
    assert invoke(line=f"org/m --limit-mm-per-prompt '{limit}'").values["max_images"] == 2


@pytest.mark.parametrize("flags", ["--pipeline-parallel-size 2", "--lora-modules a", "--seed 3"])
def test_what_cannot_be_honoured_of_vllm_is_refused_by_name(invoke, flags):
    with pytest.raises(ServiceError, match=flags.split()[0]):
        invoke(line=f"org/m {flags}")
