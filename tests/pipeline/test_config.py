import re
import runpy
import sys
import traceback
from pathlib import Path

import pynvml
import pytest
import yaml
from harness import ROOT, Process, start_capsnet

from pipeline import InputError, PipelineError, plan, results
from pipeline.cluster.resources import (
    NodeGroup,
    compute_trial_resources,
    get_gpu_memory,
    may_share_gpus,
)
from pipeline.config.keys import get_defaults
from pipeline.config.load import amend_config, load_config
from pipeline.config.resolve import apply_params, iter_boundary_configs, resolve_config
from pipeline.config.yaml_files import list_shipped_configs
from pipeline.environment import redact_secrets


@pytest.mark.parametrize("name", list_shipped_configs())
def test_every_shipped_config_loads_as_a_run_and_as_a_sweep(name):
    overrides = ["data.path=images"] if name in ("folder", "photos") else []
    assert load_config(name, overrides).sweep.trial_count == 1
    sweep_config = load_config(name, overrides, sweep=True)
    assert len(list(iter_boundary_configs(sweep_config))) > 1
    assert amend_config(sweep_config, []) == sweep_config


def test_manual_lists_every_setting_and_shipped_config():
    manual = (ROOT / "docs" / "configuration.md").read_text()
    update_table = runpy.run_path(str(ROOT / "docs/settings_table.py"))["update_table"]
    assert update_table(manual) == manual, "Run: python docs/settings_table.py"
    assert not re.findall(r"^\| (`[\w.]+`) .*\| +\|$", manual, re.MULTILINE), "Give its meaning."
    assert set(re.findall(r"^\| `([\w.]+)` \|", manual, re.MULTILINE)) == get_defaults().keys()
    names = manual.partition("## Shipped names")[2].partition("## Settings")[0]
    rows = re.findall(r"^\| ([a-z][^|]*) \|", names, re.MULTILINE)
    assert sorted(", ".join(rows).split(", ")) == sorted(list_shipped_configs())


def test_size_defaults_depend_on_the_stem():
    sweep_config = load_config(
        "digits", ["model.primary_types=4", "model.conv_kernel=9"], sweep=True
    )
    deep = apply_params(sweep_config, {"model.stem": "deep"})
    names = "conv_channels", "primary_kernel", "primary_types", "conv_kernel"
    assert [deep.model[name] for name in names] == [128, 3, 4, 9]
    assert apply_params(deep, {"model.stem": "paper"}).model == sweep_config.model


@pytest.mark.parametrize(
    ("recipe", "pairs", "learning_rate", "muon_routing"),
    [
        ("mnist", "optim.name=adam", 1e-3, True),
        ("mnist", "optim.name=muon", 3e-3, True),
        ("digits", "optim.name=muon", 1e-2, True),
        ("digits", "optim.name=muon model.stem=deep", 1e-2, False),
        ("digits", "optim.lr=1e-3 optim.name=muon optim.muon_routing=false", 1e-3, False),
    ],
)
def test_learning_rate_default_depends_on_the_optimizer(recipe, pairs, learning_rate, muon_routing):
    *fixed, last = pairs.split()
    key, value = last.split("=")
    sweep_config = apply_params(load_config(recipe, fixed), {key: yaml.safe_load(value)})
    for config in load_config(recipe, pairs.split()), sweep_config:
        assert (config.optim.lr, config.optim.muon_routing) == (learning_rate, muon_routing)


def test_asha_grace_default_covers_the_warmup():
    def get_grace(*pairs):
        return load_config("digits", ["train.epochs=20", *pairs], sweep=True).sweep.asha_grace

    assert (get_grace("optim.warmup=0"), get_grace("optim.warmup=0.3")) == (1, 7)
    assert get_grace("sweep.space.optim.warmup={uniform: [0, 0.5]}") == 11
    assert get_grace("optim.warmup=0.3", "sweep.asha_grace=1") == 1


def test_defaults_depend_on_backbone_size_and_imbalance_unless_set():
    config = load_config("digits")
    unsized = load_config("photos", ["data.path=images", "sweep.metric=val/accuracy"])
    pretrained = load_config("folder", ["data.path=images", "model.stem=pretrained"])
    for backbone_side, expected_side in (160, 160), (448, 224), (518, 168):
        data = resolve_config(pretrained, backbone_size=(backbone_side,) * 2).data
        assert (data.image_size, data.resize) == ((expected_side,) * 2, "pad")
    balanced = resolve_config(config, is_imbalanced=True)
    assert balanced.train.class_weights == "balanced"
    assert balanced.sweep.metric == "val/balanced_accuracy"
    assert resolve_config(unsized, is_imbalanced=True).sweep.metric == "val/accuracy"
    assert resolve_config(config, is_imbalanced=False).train.class_weights == "none"


def test_seeds_repeat_a_recipe_or_each_point_of_its_own_space():
    plain, ablation = (
        load_config(name, sweep=True, seeds=2).sweep for name in ("mnist", "routing-ablation")
    )
    assert (plain.trial_count, plain.space, ablation.trial_count) == (2, {}, 8)
    for pair in "sweep.repeats=3", "sweep.trials=4":
        with pytest.raises(InputError, match="contradict"):
            load_config("mnist", [pair], sweep=True, seeds=2)


def test_default_space_depends_on_the_network_and_the_optimizer():
    space = load_config("quickstart", ["model.kind=cnn", "optim.name=muon"], sweep=True).sweep.space
    assert {key: space[key].bounds for key in space} == {"optim.lr": (3e-3, 3e-2)}


def test_extends_chain_merges_in_order_and_resolves_paths(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/base.yaml").write_text("extends: mnist\ntrain: {epochs: 7, workers: 2}")
    (tmp_path / "sub/top.yaml").write_text("extends: base.yaml\nstorage: out\ntrain: {epochs: 9}")
    config = load_config("sub/top.yaml", ["optim.lr=1e-4", "model.decoder_hidden=[8, 9]"])
    assert (config.data.name, config.train.epochs, config.train.workers) == ("mnist", 9, 2)
    assert (config.optim.lr, config.model["decoder_hidden"]) == (1e-4, (8, 9))
    assert config.storage == str(tmp_path / "out")


def test_file_replaces_the_space_and_a_later_value_removes_its_dimension(tmp_path):
    (tmp_path / "s.yaml").write_text(
        "extends: quickstart\nsweep:\n  space:\n    seed: {choice: [1, 2]}\n"
        "    optim: {lr: {loguniform: [1e-4, 1e-2]}}"
    )
    assert list(load_config("s.yaml", sweep=True).sweep.space) == ["seed", "optim.lr"]
    config = load_config(
        "s.yaml", ["optim.lr=0.5", "sweep.space.seed={integer: [3, 5]}"], sweep=True
    )
    assert {key: str(value) for key, value in config.sweep.space.items()} == {
        "seed": "integer [3, 5]"
    }
    assert config.optim.lr == 0.5


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfoptim:\r\n  lr: 2e-3\r\ndata:\r\n  augment: none\r\n",
        "optim: {lr: 0.002}\ndata: {augment: null}".encode("utf-16"),
        b"---\n# mine\noptim.lr: '0.002'  \ndata.augment: off\ntrain:\n  # epochs: 3\n",
    ],
)
def test_yaml_encodings_and_spellings_are_equivalent(tmp_path, content):
    (tmp_path / "c.yml").write_bytes(content)
    expected = load_config("defaults", {"optim.lr": 0.002, "data.augment": None})
    assert load_config("c.yml").to_nested_dict() == expected.to_nested_dict()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train: {epochs: 1", "not valid YAML"),
        ("train:\n\tepochs: 1", "line 2"),
        ("seed: 1\nseed: 2", "duplicate key"),
        ("# nothing yet", "must hold settings"),
        ("- 1", "must hold settings"),
        ("extends: c.yaml", "extends itself"),
        ("extends: mnsit", "Did you mean mnist"),
        ("seed: !!python/object/apply:os.mkdir [ran]", "not valid YAML"),
    ],
)
def test_invalid_file_error_names_the_cause(tmp_path, content, message):
    (tmp_path / "c.yaml").write_text(content)
    with pytest.raises(InputError, match=message):
        load_config("c.yaml")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ("train.epoch=3", "Did you mean train.epochs"),
        ("lr=3", "Did you mean optim.lr"),
        ("seeds=3", "--seeds N"),
        ("train=3", "is a section"),
        ("train.epochs", "key=value"),
        ("train.epochs=0", "train.epochs cannot be 0"),
        ("train.epochs=true", "takes a number"),
        ("optim.lr=-1", "lr must be"),
        ("optim.lr=.nan", "optim.*lr"),
        ("data.name=mnsit", "Did you mean mnist"),
        ("data.path=here", "recipe `folder`"),
        ("model.routing_iterations=0", "routing_iterations must be at least 1"),
        ("data.image_size=16", "at least 17×17"),
        ("data.image_size=227", "parameters.*GB"),
        ("train.workers=2 train.gpus_per_worker=0.4", "cannot share a GPU"),
        ("train.workers=999 train.batch_size=999", "at most 1 node with"),
        ("storage=s3://me:hunter22@bucket", "AWS_ACCESS_KEY_ID"),
        ("sweep.search=grid", "a grid needs"),
        ("sweep.space.data.split_seed={choice:[1,2]}", "different validation images.*--folds"),
        ("sweep.space.data.validation={choice:[0.1,0.2]}", "--folds"),
        ("sweep.space.data.name={choice:[digits,mnist]}", "--folds"),
        ("sweep.metric=val/margin_loss sweep.space.model.kind={choice:[cnn]}", "not be compared"),
        ("model.routing=dinamic", "Did you mean dynamic"),
        ("model.decoder_hidden=[a]", "model.decoder_hidden cannot be 'a'"),
        ("model.conv_capsules=[[4,8]]", r"conv_capsules must be a list of \[types, dim"),
        ("model.trained_stages=-1", "trained_stages must be an integer from 0, or all, not -1"),
        ("model.kind=cnn model.routing=dinamic", "Did you mean dynamic"),
        ("optim.schedule=liner", "Did you mean linear"),
        ("model.decoder_hidden=true", "takes a list, not true"),
        ("data.image_size=[28]", "too few items"),
        ("data.augment=flip", "data.augment cannot be 'flip'"),
        ("train.gpus_per_worker=half", r"^train.gpus_per_worker must be .* or auto, not half.$"),
        ("data.fold=6/5", "2/5"),
        ("sweep.trials=20000", "limit is 10,000"),
        ("sweep.time_budget=soon", "90s"),
        ("sweep.metric=test/accuracy", "sweep.metric cannot be"),
        ("sweep.metric=val/loss", "could not be compared"),
        ("sweep.space.optim.lrr={choice:[1]}", "Did you mean optim.lr"),
        ("sweep.space.optim.lr={logunifrom:[1,2]}", "Did you mean loguniform"),
        ("sweep.space.optim.lr=[1,2]", "write one distribution"),
        ("sweep.space.optim.lr={uniform:[0,1]}", "lr must be"),
        (
            "sweep.space.optim.lr={uniform:[2,1]}",
            r"optim.lr: low \(2.0\) must be less than high \(1.0\)",
        ),
        ("sweep.space.train.epochs={uniform:[1,9]}", "no fractions"),
        ("sweep.space.train.patience={uniform:[1,9]}", "no fractions"),
        ("sweep.space.model.conv_kernel={choice:[9,27]}", "too small"),
        ("sweep.scheduler=pbt sweep.space.model.class_dim={choice:[8]}", "PBT"),
        ("sweep.scheduler=pbt sweep.space={optim.muon_routing:{choice:[true]}}", "'s state"),
    ],
)
def test_invalid_setting_error_names_the_cause(pairs, message):
    with pytest.raises(InputError, match=message) as error_info:
        plan("quickstart", pairs.split())
    assert "hunter22" not in str(error_info.value)


def test_environment_variables_stay_out_of_the_config(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "hunter22")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://me:p%40ssword@db/runs")
    assert load_config("digits", {"experiment": "${oc.env:DB_PASSWORD}"}).experiment.startswith(
        "${"
    )
    redacted = redact_secrets(
        "postgresql://me:p%40ssword@db/runs p@ssword hunter22 http://h/?token=abc"
    )
    assert redacted == "postgresql://db/runs *** *** http://h/?token=***"


@pytest.mark.parametrize(
    "uri",
    [
        "http://me:hun/ter22@127.0.0.1:9",
        "http://127.0.0.1:9/?api_key=hunter22",
        "mssql+pymssql://me:hun/ter22@127.0.0.1:9/db",
        "htp://me:hun/ter22@127.0.0.1:9/?api_key=hunter22",
    ],
)
def test_no_error_shows_a_password_or_a_key(monkeypatch, uri):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with pytest.raises(PipelineError) as error_info:
        results()
    assert "ter22" not in "".join(traceback.format_exception(error_info.value)) + redact_secrets(
        uri
    )


@pytest.mark.parametrize(("arguments", "code"), [("--help", 0), ("sweep train.epoch=1", 2)])
def test_help_and_config_errors_do_not_import_torch_ray_or_mlflow(arguments, code):
    process = Process(sys.executable, "-X", "importtime", "-m", "pipeline", *arguments.split())
    imported = set(re.findall(r"\| +(\w+)", process.wait_for_exit(code).err))
    assert "typer" in imported and not imported & {"torch", "ray", "mlflow"}
    assert "Traceback" not in process.err


def test_dry_run_shows_the_plan_and_records_nothing(home):
    output = start_capsnet("sweep", "--dry-run", "sweep.trials=5").wait_for_exit().out
    assert "5 trials, optuna, ASHA" in output and "8,215,568 parameters" in output
    assert {path.name for path in home.iterdir()} == {"cache"}


@pytest.mark.parametrize(
    ("cluster", "pairs", "expected"),
    [
        ([NodeGroup(2, 0)], "", (1, 0, 2)),
        ([NodeGroup(2, 0)], "train.workers=2", (1, 0, 1)),
        ([NodeGroup(64, 0)], "", (8, 0, 8)),
        ([NodeGroup(16, 0)], "sweep.concurrency=2 train.workers=2", (4, 0, 2)),
        ([NodeGroup(3, 0, 2)], "sweep.trials=1 train.workers=3", (1, 0, 1)),
        ([NodeGroup(8, 0), NodeGroup(32, 4, 2)], "train.workers=2", (4, 1, 4)),
        ([NodeGroup(8, 1)], "train.gpus_per_worker=0.4", (4, 0.4, 2)),
        ([NodeGroup(64, 0, memory_bytes=4e9)], "", (32, 0, 2)),
        ([NodeGroup(16, 2, gpu_memory_bytes=80e9)], "", (2, 0.25, 8)),
        ([NodeGroup(16, 2, gpu_memory_bytes=80e9)], "train.gpus_per_worker=1", (4, 1, 2)),
        ([NodeGroup(16, 2, gpu_memory_bytes=80e9)], "train.gpus_per_worker=auto", (2, 0.25, 8)),
        ([NodeGroup(16, 2, gpu_memory_bytes=14e9)], "", (4, 0.5, 4)),
        (
            [NodeGroup(16, 2, gpu_memory_bytes=80e9)],
            "train.gpus_per_worker=auto sweep.trials=2",
            (4, 1, 2),
        ),
        ([NodeGroup(16, 2)], "train.gpus_per_worker=auto", (4, 1, 2)),
    ],
)
def test_concurrency_follows_from_the_cluster(cluster, pairs, expected):
    trial_demand = compute_trial_resources(
        load_config("quickstart", pairs.split(), sweep=True), cluster, worker_memory_bytes=1e9
    )
    assert (
        trial_demand.cpus_per_worker,
        trial_demand.gpus_per_worker,
        trial_demand.concurrency,
    ) == expected


def test_demand_above_the_cluster_gpu_count_is_rejected():
    with pytest.raises(InputError, match="2 nodes with 8 CPUs and 1 GPUs"):
        compute_trial_resources(load_config("digits", ["train.workers=3"]), [NodeGroup(8, 1, 2)])


@pytest.mark.parametrize(
    "space", ["routing={choice: [dynamic, em]}", "class_scores={choice: [length, softmax]}"]
)
def test_trials_with_scores_of_different_kinds_are_not_ranked_by_a_loss(space):
    config = load_config("mnist-best", [f"sweep.space.model.{space}"], sweep=True)
    assert (config.sweep.metric, config.sweep.ranking_metric) == ("val/margin_loss", "val/accuracy")


def test_device_removes_the_gpus_per_worker_dimension():
    overrides = ["sweep.space.train.gpus_per_worker={choice: [0.5, 1]}", "train.device=cpu"]
    config = load_config("digits", overrides, sweep=True)
    assert (config.sweep.space, config.train.gpus_per_worker) == ({}, 0)


def test_gpu_memory_is_that_of_the_smallest_gpu(monkeypatch):
    memory_infos = [pynvml.c_nvmlMemory_t(total=size, free=1) for size in (80 * 10**9, 16 * 10**9)]
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", memory_infos.__len__)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", int)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", memory_infos.__getitem__)
    assert get_gpu_memory() == 16e9


def test_name_and_tags_stay_text_and_merge_across_layers():
    Path("c.yml").write_text("extends: digits\nname: 2.50\ntags: {lot: 010, ok: no, old: x}")
    assert load_config("c.yml").name == "2.50"
    overrides = ["name=1.10", "tags.batch=007", "tags.a=1", "tags.a.b=[x", "tags.old=null"]
    config = apply_params(load_config("c.yml", overrides), {"seed": 1})
    assert config.name == "1.10"
    assert config.tags == {"lot": "010", "ok": "no", "batch": "007", "a": "1", "a.b": "[x"}
    assert load_config("digits", {"tags": {"batch": 7}}).tags == {"batch": "7"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tags.a(1)=x", "letters, digits"),
        ("tags.a//b=x", "relative path"),
        ("tags.mlflow.user=x", "reserved"),
        ("tags=x", "tags.KEY=VALUE"),
        ("tags.source=https://me:secret@example.com", "credentials"),
        ("sweep.space.name={choice: [a, b]}", "cannot vary"),
        ("sweep.space.tags.team={choice: [a, b]}", "cannot vary"),
    ],
)
def test_invalid_name_or_tags_are_rejected(override, message):
    with pytest.raises(InputError, match=message):
        load_config("digits", [override], sweep=True)


@pytest.mark.parametrize(
    ("value", "has_autoscaler", "expected"),
    [("null", False, True), ("null", True, False), ("auto", True, True), ("1", False, False)],
)
def test_autoscaled_gpus_are_shared_only_on_request(value, has_autoscaler, expected):
    train = load_config("digits", [f"train.gpus_per_worker={value}"]).train
    assert may_share_gpus(train, has_autoscaler) is expected


def test_optional_float_setting_accepts_a_continuous_range():
    config = load_config("digits", ["sweep.space.optim.clip_norm={loguniform:[1,10]}"], sweep=True)
    assert config.sweep.space["optim.clip_norm"].bounds == (1, 10)
