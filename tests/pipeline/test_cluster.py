"""Two Ray nodes with separate IP addresses, in network namespaces.

The worker node has no access to the project's code, the head node's files or MLflow.
Each has one CPU and one logical GPU.
"""

import json
import os
import re
import secrets
import shlex
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack
from functools import partial

import forks
import pytest
import torch
from harness import (
    CLI_SCRIPT,
    EXAMPLE_PLUGIN,
    FAULT_INJECTION_ENV,
    ROOT,
    TINY_OVERRIDES,
    Process,
    count_completed_epochs,
    load_latest_journal,
    make_mlflow_server_arguments,
    start_capsnet,
    wait_until,
    write_shapes,
)
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID
from tiny_backbones import save_backbone

from benchmarks.predict import save_tiny_model
from pipeline.cluster.ranks import RankLocation, build_rank_contexts, set_visible_gpus
from pipeline.cluster.resources import NodeGroup
from pipeline.commands.plan import load_new_datasets, make_plan
from pipeline.commands.plan_formatting import format_plan
from pipeline.config.load import load_config
from pipeline.errors import MachineError
from pipeline.training.rank_context import RankContext

HEAD_IP, WORKER_IP = "10.213.0.1", "10.213.0.2"
ONE_GPU = "train.gpus_per_worker=1"
# Below the size threshold of the compiled routing, which each uploaded copy would recompile.
MINIMAL_SETTINGS = [*TINY_OVERRIDES, "model.primary_stride=12", "data.limit=50"]
STREAMING_CLI_SCRIPT = """
from pipeline.cli import main
from pipeline.cluster import shared_dataset, stored_arrays
shared_dataset.MAX_OBJECT_STORE_FRACTION, stored_arrays.SHARD_BYTES = 0, 10**6
main()
"""
MAP_BATCHES_SCRIPT = """
from pipeline.cluster.batch_inference import map_batches
results = map_batches("auto", lambda *_: lambda batch: -batch, lambda index: 10 * index, 5)
assert sorted(results) == [(index, -10 * index) for index in range(5)]
"""
FORKED_PYTHON = (sys.executable, "-S", str(forks.LAUNCHER), "-c")
FORKED_CAPSNET = (*FORKED_PYTHON, CLI_SCRIPT)
requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="creates network namespaces")
pytestmark = pytest.mark.xdist_group("cluster")


class Cluster:
    def __init__(self, directory, stack, node_environment):
        self.stack = stack
        self.env = {
            **node_environment,
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ADDRESS": f"{HEAD_IP}:6379",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_health_check_period_ms": "1000",
            "RAY_health_check_failure_threshold": "3",
            "AWS_ENDPOINT_URL": f"http://{HEAD_IP}:9000",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "MLFLOW_TRACKING_URI": "http://127.0.0.1:5000",
        }
        self.namespace_pids = {}
        for ip in HEAD_IP, WORKER_IP:
            host = self.stack.enter_context(
                Process("unshare", "--net", "--mount", "sh", "-c", "echo up; sleep 3600")
            )
            host.wait_until(lambda: host.out)  # noqa: B023
            self.namespace_pids[ip] = host.popen.pid
        self.run_script(
            HEAD_IP,
            f"ip link add eth0 type veth peer name eth0 netns {self.namespace_pids[WORKER_IP]}",
        )
        for ip in HEAD_IP, WORKER_IP:
            self.run_script(
                ip, f"ip addr add {ip}/24 dev eth0; ip link set eth0 up; ip link set lo up"
            )
            self.run_script(ip, "mkdir -p /tmp/ray; mount -t tmpfs none /tmp/ray")
        for hidden_directory in ROOT / "capsnet", ROOT / "pipeline", directory.parent:
            self.run_script(WORKER_IP, f"mount -t tmpfs none {shlex.quote(str(hidden_directory))}")

    def run_command(self, ip, *command, cwd="/"):
        nsenter = [
            "nsenter",
            "--net",
            "--mount",
            f"--target={self.namespace_pids[ip]}",
            f"--wd={cwd}",
        ]
        return self.stack.enter_context(Process(*nsenter, *command, env=self.env))

    def run_script(self, ip, script):
        return self.run_command(ip, "bash", "-ec", script).wait_for_exit()

    def start_node(self, ip, *role_options):
        options = [f"--node-ip-address={ip}", "--num-cpus=1", "--num-gpus=1"]
        for _ in range(3):  # Ray's fixed start timeout can expire on a busy machine
            node = self.run_command(
                ip, "ray", "start", *role_options, *options, "--object-store-memory=200000000"
            )
            if node.popen.wait() == 0:
                break
            node.kill_processes()
        return node.wait_for_exit()

    def start_worker_node(self):
        self.worker_node = self.start_node(WORKER_IP, f"--address={HEAD_IP}:6379")

    def run_python(self, code):
        """Run `code` on the head node, and parse its last line of output as JSON."""
        return json.loads(
            self.run_command(HEAD_IP, *FORKED_PYTHON, code).wait_for_exit().out.splitlines()[-1]
        )


@pytest.fixture(scope="module")
def node_environment():
    """The variables with which a node injects faults, and forks its workers and `FORKED_PYTHON`."""
    # Not `tmp_path`, which the worker node cannot read.
    with (
        tempfile.TemporaryDirectory() as directory,
        forks.start_server(forks.WITHOUT_RAY_OPTION) as server_socket,
    ):
        forks.share_server(server_socket, f"{directory}/socket")
        yield FAULT_INJECTION_ENV | {forks.SERVER_VARIABLE: f"{directory}/socket"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, empty_store, node_environment):
    directory = tmp_path_factory.mktemp("cluster")
    shutil.copy(empty_store, directory)
    with ExitStack() as stack:
        cluster = Cluster(directory, stack, node_environment)
        s3 = cluster.run_command(HEAD_IP, "moto_server", "-H", HEAD_IP, "-p", "9000")
        mlflow = cluster.run_command(
            HEAD_IP, "mlflow", *make_mlflow_server_arguments(directory, 5000)
        )
        cluster.start_node(HEAD_IP, "--head", "--port=6379")
        cluster.start_worker_node()
        s3.wait_until(lambda: "Running on" in s3.err)
        mlflow.wait_until(lambda: "startup complete" in mlflow.out + mlflow.err)
        cluster.run_python(
            "import boto3; boto3.client('s3').create_bucket(Bucket='runs'); print(1)"
        )
        yield cluster


@pytest.mark.slow
@requires_root
def test_unshared_storage_and_infeasible_resources_are_rejected_before_training(cluster):
    storage_error = (
        cluster.run_command(HEAD_IP, *FORKED_CAPSNET, "sweep", *TINY_OVERRIDES).wait_for_exit(2).err
    )
    assert f"Node {WORKER_IP} does not see the checkpoint storage" in storage_error
    resource_error = (
        cluster.run_command(HEAD_IP, *FORKED_CAPSNET, "sweep", "train.workers=3", "--dry-run")
        .wait_for_exit(2)
        .err
    )
    assert (
        "2 nodes with 1 CPUs and 1 GPUs" in resource_error
        and "Traceback" not in storage_error + resource_error
    )
    assert load_latest_journal() is None


@pytest.mark.slow
@requires_root
def test_nodes_that_cannot_run_a_worker_are_reported(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['timm'] = None")
    missing_package_error, start_error = cluster.run_python(f"""
import json, os
from pipeline.cluster import node_check, session, storage_check
from pipeline.errors import PipelineError

def get_error(**variables):
    os.environ["CAPSNET_RAY_ENV"] = json.dumps(dict(env_vars=variables))
    with session.connect_to_ray(), storage_check.create_storage_marker("s3://runs/d") as marker:
        try:
            node_check.check_nodes(marker)
        except PipelineError as error:
            return str(error)

# A fork would read sitecustomize.py before it enters the worker node, which cannot see the file.
errors = [get_error(PYTHONPATH="{tmp_path}", {forks.SERVER_VARIABLE}="")]
node_check.WORKER_START_TIMEOUT_SECONDS = 2
print(json.dumps([*errors, get_error(PYTHONHOME="{tmp_path}")]))""")
    assert f"Node {HEAD_IP} lacks timm" in missing_package_error
    assert "started no Ray worker within 2 s" in start_error


@pytest.mark.slow
@requires_root
def test_multi_node_trial_with_plugin_recovers_from_node_loss(cluster, tmp_path):
    options = [
        ONE_GPU,
        "train.workers=2",
        "train.epochs=8",
        "model.primary_stride=12",  # see MINIMAL_SETTINGS
        "sweep.trials=1",
        "storage=s3://runs/a",
        f"plugins=[{shutil.copy(EXAMPLE_PLUGIN, tmp_path)}]",  # not readable on the worker node
        "sweep.space={model.temperature: {uniform: [0.5, 2]}}",
        "model.routing=mine",
    ]
    command = [*FORKED_PYTHON, STREAMING_CLI_SCRIPT, "sweep", *TINY_OVERRIDES, *options]
    sweep = cluster.run_command(HEAD_IP, *command, "--register", "m", "--json")
    sweep.wait_until(lambda: count_completed_epochs() >= 2)
    cluster.worker_node.kill_processes()
    assert count_completed_epochs() < 8
    cluster.start_worker_node()
    run_id = sweep.wait_for_exit().json["best_run_id"]
    state = cluster.run_python(f"""
import json, boto3, mlflow, ray.util.state
client = mlflow.MlflowClient()
ray.init()
print(json.dumps({{
    "ranks": client.get_run("{run_id}").data.tags["capsnet.ranks"],
    "steps": [m.step for m in client.get_metric_history("{run_id}", "val/accuracy")],
    "champion": client.get_model_version_by_alias("m", "champion").run_id,
    "keys": [o["Key"] for o in boto3.client("s3").list_objects(Bucket="runs")["Contents"]],
    "actors": [actor.class_name for actor in ray.util.state.list_actors()],
    "groups": [g["state"] for g in ray.util.placement_group_table().values()],
}}))""")
    assert set(state["ranks"].split(", ")) == {f"{HEAD_IP} GPU 0", f"{WORKER_IP} GPU 0"}
    assert state["steps"] == list(range(8)) and state["champion"] == run_id
    keys = sorted(key for key in state["keys"] if not key.endswith("/") and "/journal/" not in key)
    first_shard, second_shard, manifest, *files = keys
    assert "/arrays/" in first_shard and "/arrays/" in second_shard
    assert "/manifest-" in manifest
    assert 1 <= len(files) <= 2 and all(key.endswith(".ckpt") for key in files)
    assert any("_ModelWorker" in name for name in state["actors"])
    assert set(state["groups"]) == {"REMOVED"}


@pytest.mark.slow
@requires_root
def test_features_from_the_workers_equal_the_local_ones(cluster, home, tmp_path):
    settings = [f"data.path={write_shapes('shapes')}", f"model.backbone={save_backbone(tmp_path)}"]
    relative_error = cluster.run_python(f"""
import functools, os, numpy
from unittest import mock
from pipeline.cluster.session import connect_to_ray
from pipeline.commands import pretrained
from pipeline.commands.plan import load_new_datasets, make_plan
from pipeline.config.load import load_config
from pipeline.training import features

def compute_features():
    datasets = pretrained.prepare_features(plan.datasets, plan.boundary_configs, plan.weights)
    return [entry.features for data in datasets.values() for entry in data.pretrained.values()]

features.MAX_BATCH_PIXELS["cpu"] = 4 * 32**2
plan = make_plan(load_config("photos", {settings}), functools.partial(load_new_datasets, ()))
plan = plan.with_weights(functools.partial(pretrained.fetch_weights, parent_checkpoint=None))
with connect_to_ray(), mock.patch.object(features.FeatureExtractor, "_run_backbone", None):
    actual = compute_features()
os.environ.update(RAY_ADDRESS="local", CAPSNET_HOME="{tmp_path}/local")
expected = compute_features()
error = numpy.linalg.norm(numpy.subtract(actual, expected)) / numpy.linalg.norm(expected)
print(float(error))""")
    assert relative_error < 0.01  # the precision is bf16 where the CPU supports it
    cached_paths = [
        {path.relative_to(root) for path in root.glob("cache/features/*/*/*")}
        for root in (home, tmp_path / "local")
    ]
    assert cached_paths[0] and cached_paths[0] == cached_paths[1]


@pytest.mark.slow
@requires_root
def test_predictions_from_the_workers_reach_s3_in_input_order(cluster, tmp_path):
    """The driver can neither decode nor predict while the job runs."""
    model, images = save_tiny_model(tmp_path / "tiny.ckpt"), write_shapes("shapes", 30)
    (images / "broken.png").write_text("?")
    error, actual, expected, keys = cluster.run_python(f"""
import boto3, glob, json, pandas, pipeline
from unittest import mock
from pipeline.commands.isolation import disable_isolation
from pipeline.inference import batch_job, prediction

disable_isolation()
boto3.client("s3").create_bucket(Bucket="outputs")
batch_job.MAX_BATCH_ROWS = 4
try:
    with mock.patch.object(prediction, "decode_images", None):
        pipeline.predict("{model}", "{images}", output="s3://outputs/p.parquet", capsules=True)
except pipeline.InputError as caught:
    error = str(caught)
table = pandas.read_parquet("s3://outputs/p.parquet")[1:]
predictions = pipeline.predict("{model}", *sorted(glob.glob("{images}/*/*")))
print(json.dumps([
    error,
    dict(zip(table["path"], table["score/a"])),
    {{item.path: item.scores["a"] for item in predictions}},
    [item["Key"] for item in boto3.client("s3").list_objects(Bucket="outputs")["Contents"]],
]))""")
    assert "broken.png is not an image" in error and keys == ["p.parquet"]
    assert list(actual) == list(expected) and actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@requires_root
def test_sweep_runs_as_a_ray_job(cluster, home, tmp_path):
    for name in "capsnet", "pipeline", "conf":
        shutil.copytree(ROOT / name, tmp_path / "job" / name)
    options = [
        "train.epochs=1",
        "sweep.trials=2",
        "storage=s3://runs/b",
        "train.gpus_per_worker=0.5",
    ]
    settings = json.dumps({"env_vars": {"CAPSNET_HOME": str(home)}})
    submit = ["ray", "job", "submit", "--address=http://127.0.0.1:8265", "--working-dir=."]
    submit = ["env", "-u", "RAY_ADDRESS", *submit, f"--runtime-env-json={settings}", "--"]
    command = ["python", "-m", "pipeline", "sweep", *MINIMAL_SETTINGS, *options]
    assert (
        "0.5 GPU"
        in cluster.run_command(HEAD_IP, *submit, *command, cwd=tmp_path / "job").wait_for_exit().out
    )
    wait_until(lambda: load_latest_journal().header.sent_status == "FINISHED")
    assert [trial.status for trial in load_latest_journal().trials] == ["FINISHED"] * 2


@pytest.mark.slow
def test_ray_job_requires_an_absolute_home_directory(monkeypatch):
    import pipeline

    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    monkeypatch.delenv("CAPSNET_HOME")
    with pytest.raises(pipeline.InputError, match="CAPSNET_HOME"):
        pipeline.sweep()


def test_each_rank_has_a_distinct_gpu_and_sees_all_gpus_on_its_node():
    assignments = [("a", "3"), ("b", "0"), ("a", "1")]
    locations = [RankLocation(node, node, gpu_id) for node, gpu_id in assignments]
    contexts = build_rank_contexts(locations, thread_count=1)
    assert [gpu_ids for _, gpu_ids in contexts] == [["1", "3"], ["0"], ["1", "3"]]
    assert [gpu_ids[context.gpu_index] for context, gpu_ids in contexts] == ["3", "0", "1"]


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"])
def test_set_visible_gpus_updates_the_variable_that_ray_set(monkeypatch, variable):
    monkeypatch.setattr(os, "environ", {variable: "3"})
    set_visible_gpus(["1", "3"])
    assert os.environ == {"CUDA_VISIBLE_DEVICES": "1,3", variable: "1,3"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu_count", "workers", "batch_size", "expects_note"),
    [(2, 2, 100, True), (0, 2, 100, True), (2, 1, 100, False), (2, 2, 1000, False)],
)
def test_plan_notes_a_batch_size_too_small_for_the_worker_count(
    gpu_count, workers, batch_size, expects_note
):
    config = load_config("digits", [f"train.workers={workers}", f"train.batch_size={batch_size}"])
    lines = format_plan(
        make_plan(config, partial(load_new_datasets, ())), [NodeGroup(8, gpu_count)]
    )
    assert (
        any("too small to gain much from train.workers=2" in line for line in lines) == expects_note
    )


@pytest.mark.slow
def test_ranks_get_separate_gpus_and_trials_overlap_on_a_shared_gpu(
    store, tmp_path, node_environment
):
    """With logical GPUs, in a Ray session that the calling program has opened.

    Neither trial can finish, so both store epochs only if they train concurrently.
    """
    train_settings = [*MINIMAL_SETTINGS, ONE_GPU, "train.workers=2", "train.epochs=1"]
    sweep_settings = [*MINIMAL_SETTINGS, "train.gpus_per_worker=0.5", "train.epochs=100000"]
    sweep_settings += ["sweep.trials=2", "sweep.scheduler=none"]
    script = f"""
import contextlib, pipeline, ray, signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
for _ in range(3):  # Ray's fixed start timeout can expire on a busy machine
    with contextlib.suppress(Exception):
        ray.init("local", num_cpus=2, num_gpus=2, include_dashboard=False)
        break
print(pipeline.train("digits", {train_settings}).run_id)
with contextlib.suppress(KeyboardInterrupt):
    pipeline.sweep("digits", {sweep_settings})
assert ray.is_initialized()
"""

    def have_trials_overlapped():
        trials = sweep.trials if (sweep := load_latest_journal()) else []
        if len(trials) < 2 or not all(trial.epochs for trial in trials):
            return False
        latest_start = max(trial.epochs[0].time for trial in trials)
        return all(trial.epochs[-1].time > latest_start for trial in trials)

    pid_file = tmp_path / "workers"
    environment = node_environment | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "WORKERS_FILE": str(pid_file),
    }
    with Process(sys.executable, "-c", script, env=environment) as driver:
        driver.wait_until(have_trials_overlapped)
        driver.popen.send_signal(signal.SIGINT)
        run_id = re.search(r"^[0-9a-f]{32}$", driver.wait_for_exit().out, re.MULTILINE)[0]
    rank_locations = store.get_run(run_id).data.tags["capsnet.ranks"].split(", ")
    assert sorted(rank_locations) == ["127.0.0.1 GPU 0", "127.0.0.1 GPU 1"]
    first_location, second_location = (
        trial.hardware["ranks"] for trial in load_latest_journal().trials
    )
    assert first_location == second_location and "GPU" in first_location
    *_, first_pid, second_pid = pid_file.read_text().split()
    assert first_pid == second_pid


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a PyTorch without a GPU")
def test_unusable_gpu_raises_machine_error():
    with pytest.raises(MachineError, match=r"Rank 1 .* cannot use.*gpus_per_worker=0"):
        RankContext(1, gpu_index=0, rank=1, rank_count=2).activate_device()


@pytest.mark.slow
@requires_root
@pytest.mark.parametrize("version", [1, 2])
def test_autoscaler_scales_up_from_zero_workers(store, tmp_path, node_environment, version):
    """Ray's fake autoscaler, with a head of no CPUs and workers that have one CPU and one GPU.

    Under version 2, batch inference first scales up a node without a GPU.
    """
    worker = {"CPU": 1, "GPU": 1, "object_store_memory": 10**8}
    node_types = {"ray.head.default": {"resources": {}, "node_config": {}, "max_workers": 0}}
    node_types["gpu"] = {"resources": worker, "node_config": {}, "min_workers": 0, "max_workers": 2}
    cpu_worker = {"CPU": 1, "object_store_memory": 10**8}
    node_types["cpu"] = node_types["gpu"] | {"resources": cpu_worker, "max_workers": version - 1}
    provider = {"type": "fake_multinode", "use_node_id_as_ip": True, "disable_node_updaters": True}
    provider |= {"disable_launch_config_check": True, "head_node_id": FAKE_HEAD_NODE_ID}
    config = {
        "cluster_name": "fake",
        "max_workers": 3,
        "provider": provider,
        "head_node_type": "ray.head.default",
    }
    config |= {
        "available_node_types": node_types,
        "idle_timeout_minutes": 5,
        "upscaling_speed": 1.0,
    }
    config |= {"auth": {}, "docker": {}, "file_mounts": {}, "cluster_synced_files": []}
    config |= {
        f"{name}_commands": []
        for name in (
            "initialization",
            "setup",
            "head_setup",
            "worker_setup",
            "head_start_ray",
            "worker_start_ray",
        )
    }
    (tmp_path / "c.json").write_text(json.dumps(config))
    env = node_environment | {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_FAKE_CLUSTER": "1"}
    env |= {"AUTOSCALER_UPDATE_INTERVAL_S": "1", "RAY_enable_autoscaler_v2": str(version - 1)}
    env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
    env["FAKE_CLUSTER_CONFIG"] = str(tmp_path / "c.json")
    if version == 2:
        env |= dict.fromkeys(
            ["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"], FAKE_HEAD_NODE_ID
        )
    options = [
        *MINIMAL_SETTINGS,
        "train.gpus_per_worker=null",
        "sweep.trials=2",
        "sweep.scheduler=none",
    ]
    script = f"""
        ip link set lo up; mkdir -p /tmp/ray; mount -t tmpfs none /tmp/ray
        ray start --head --num-cpus=0 --include-dashboard=false --autoscaling-config=c.json
        export RAY_ADDRESS=auto
        {shlex.join([*FORKED_PYTHON, MAP_BATCHES_SCRIPT]) if version == 2 else ""}
        {shlex.join([*FORKED_CAPSNET, "sweep", *options])} train.epochs=100000"""
    with Process("unshare", "--net", "--mount", "bash", "-ec", script, env=env) as run:
        run.wait_until(
            lambda: (
                load_latest_journal()
                and sum(bool(trial.epochs) for trial in load_latest_journal().trials) == 2
            )
        )
    assert "Waiting for the autoscaler: 1 × (1 CPU, 1 GPU)" in run.err
    assert all("GPU" in trial.hardware["ranks"] for trial in load_latest_journal().trials)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpu_nccl_loss_matches_single_gpu_loss(store):
    settings = [*TINY_OVERRIDES, ONE_GPU, "train.epochs=2", "--json"]
    expected = start_capsnet("train", *settings, "train.workers=1").wait_for_exit().json
    actual = start_capsnet("train", *settings, "train.workers=2").wait_for_exit().json
    assert store.get_run(actual["run_id"]).data.tags["capsnet.device"] != "cpu"
    assert actual["metrics"]["val/loss"] == pytest.approx(expected["metrics"]["val/loss"], abs=1e-3)
