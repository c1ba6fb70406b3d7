"""conf/cluster/sweep.sbatch on a two-node Slurm in a network namespace with only loopback.

Each node has two CPUs and two logical GPUs, of which a job gets one each.
"""

import json
import os
import re
import secrets
import shutil
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from harness import (
    BIN,
    FAULT_INJECTION_ENV,
    ROOT,
    TINY_OVERRIDES,
    Process,
    count_completed_epochs,
    get_metric_steps,
    load_latest_journal,
    wait_until,
)

from pipeline.journal.store import Journal

SLURM_CONFIG = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={directory}/munge.socket
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MessageTimeout=60
GresTypes=gpu
StateSaveLocation={directory}
SlurmdSpoolDir={directory}/%n
SlurmctldPidFile={directory}/controller.pid
SlurmdPidFile={directory}/%n.pid
NodeName=DEFAULT CPUs=2 RealMemory=8000 Gres=gpu:2
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002
PartitionName=all Nodes=ALL Default=YES State=UP
"""
# The delay keeps the job's first run from finishing before the time limit's signal,
# which Slurm checks for every 30 s.
PLUGIN = """
import os, time, torch
from capsnet import part, squash

@part("routing", "mine")
def route_uniformly(votes, *, temperature: float = 1.0):
    is_training = torch.distributed.is_initialized() and torch.is_grad_enabled()
    if is_training and "SLURM_RESTART_COUNT" not in os.environ:
        time.sleep(5)
    return squash(votes.weighted_sum(votes.zeros().softmax(dim=1)) / temperature)
"""
STUB_CAPSNET = """#!/bin/bash
trap 'sleep 1; exit 42' TERM
printf '%s\\n' "$RAY_ADDRESS" "$RAY_AUTH_TOKEN" "$@" >"$SLURM_JOB_ID.tmp"
mv "$SLURM_JOB_ID.tmp" "$SLURM_JOB_ID.started"
while true; do sleep 0.2; done
"""
EPOCH_COUNT = 12


def can_run_slurm():
    """slurmd calls setgroups, which fails for a root that `unshare --map-root-user` has mapped."""
    if os.geteuid() != 0 or not all(map(shutil.which, ["munged", "slurmctld", "slurmd", "sbatch"])):
        return False
    return Path("/proc/self/uid_map").read_text().split()[2] != "1"


pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not can_run_slurm(), reason="needs Slurm, MUNGE and root"),
    pytest.mark.xdist_group("slurm"),
]


class Slurm:
    def __init__(self, directory, stack):
        self.env = {"SLURM_CONF": str(directory / "slurm.conf")}
        (directory / "slurm.conf").write_text(SLURM_CONFIG.format(directory=directory))
        (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (directory / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (directory / "munge.key").touch(0o600)
        (directory / "munge.key").write_bytes(secrets.token_bytes(128))
        # Slurm resolves names with AI_ADDRCONFIG, which ignores 127.0.0.1.
        script = "ip link set lo up; ip address add 127.0.0.2/8 dev lo; echo up; sleep 3600"
        host = stack.enter_context(Process("unshare", "--net", "sh", "-ec", script))
        host.wait_until(lambda: host.out)
        self.nsenter = ["nsenter", "--net", f"--target={host.popen.pid}"]
        munge_options = [
            f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed")
        ]
        socket_path = directory / "munge.socket"
        munge = self.start_command("munged", "-F", "-f", f"--socket={socket_path}", *munge_options)
        stack.enter_context(munge).wait_until(socket_path.exists)
        stack.enter_context(self.start_command("slurmctld", "-D"))
        for node_name in "n1", "n2":
            (directory / node_name).mkdir()
            stack.enter_context(self.start_command("slurmd", "-D", "-N", node_name))
        stack.callback(self.cancel_jobs)

    def start_command(self, *command, env=None):
        return Process(*self.nsenter, *command, env=self.env | (env or {}))

    def run_command(self, *command, env=None):
        return self.start_command(*command, env=env).wait_for_exit().out.strip()

    def submit_job(self, options, arguments, env):
        resources = ["--gpus-per-node=1", "--mem=3000", "--time=60"]
        script = ROOT / "conf/cluster/sweep.sbatch"
        return self.run_command(
            "sbatch", "--parsable", *resources, *options, script, *arguments, env=env
        )

    def get_job(self, job_id):
        return dict(re.findall(r"(\w+)=(\S*)", self.run_command("scontrol", "show", "job", job_id)))

    def wait_while_active(self, job_id, condition=lambda: False):
        """Wait until `condition` is true or the job has ended, and return the job's fields."""

        def poll_job():
            time.sleep(0.5)
            job = self.get_job(job_id)
            is_active = job["JobState"] in ("PENDING", "RUNNING", "COMPLETING")
            return job if condition() or not is_active else None

        return wait_until(poll_job)

    def wait_until(self, job_id, condition):
        """Wait until `condition` is true. Fail with the job's output if the job ends first."""
        self.wait_while_active(job_id, condition)
        assert condition(), read_job_output(job_id)

    def list_job_processes(self):
        """Return the live processes of this Slurm's jobs, with their `cmdline` in `info`."""
        return [
            process
            for process in psutil.process_iter(["environ", "cmdline"])
            if (variables := process.info["environ"] or {}).get("SLURM_JOB_ID")
            and variables.get("SLURM_CONF") == self.env["SLURM_CONF"]
        ]

    def list_raylets(self):
        """Return the options of each raylet process."""
        commands = [process.info["cmdline"] for process in self.list_job_processes()]
        return [
            dict(argument.removeprefix("--").partition("=")[::2] for argument in command)
            for command in commands
            if command and command[0].endswith("/raylet")
        ]

    def cancel_jobs(self):
        self.run_command("scancel", "--me")
        for process in self.list_job_processes():
            with suppress(psutil.Error):
                process.kill()
        wait_until(lambda: not self.run_command("squeue", "--noheader"))


@pytest.fixture
def slurm():
    # Not `tmp_path`, which is too long for a socket's path.
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        yield Slurm(Path(directory), stack)


def read_job_output(job_id):
    return Path(f"slurm-{job_id}.out").read_text()


def assert_one_cpu_and_gpu(raylet):
    fields = raylet["static_resource_list"].split(",")
    resources = dict(zip(fields[::2], map(float, fields[1::2]), strict=True))
    assert resources["CPU"] == resources["GPU"] == 1
    assert resources["memory"] + resources["object_store_memory"] == 3000 * 2**20


def test_two_node_job_requeues_at_the_time_limit_and_resumes_its_own_sweep(slurm, store, home):
    Path("my routing.py").write_text(PLUGIN)
    pid_file = Path("workers").absolute()
    arguments = [
        *TINY_OVERRIDES,
        *("model.primary_stride=12", "data.limit=50", "model.routing=mine"),
        *("train.workers=2", "train.gpus_per_worker=1", f"train.epochs={EPOCH_COUNT}"),
        *("sweep.trials=1", "sweep.space={model.temperature: {uniform: [0.5, 2]}}"),
        *("plugins=[my routing.py]", "--register", "m"),
    ]
    env = FAULT_INJECTION_ENV | {"WORKERS_FILE": str(pid_file)}
    job_id = slurm.submit_job(["--nodes=2"], arguments, env)
    slurm.wait_until(job_id, count_completed_epochs)
    ranks = [psutil.Process(int(pid)) for pid in pid_file.read_text().split()]
    assert sorted(rank.environ()["SLURMD_NODENAME"] for rank in ranks) == ["n1", "n2"]
    first_raylet, second_raylet = slurm.list_raylets()
    assert_one_cpu_and_gpu(first_raylet)
    assert_one_cpu_and_gpu(second_raylet)

    elapsed_minutes = int(slurm.get_job(job_id)["RunTime"].split(":")[1])
    slurm.run_command("scontrol", "update", f"JobId={job_id}", f"TimeLimit={elapsed_minutes + 3}")
    slurm.wait_until(job_id, lambda: slurm.get_job(job_id)["JobState"] == "PENDING")
    interrupted = load_latest_journal()
    (trial,) = interrupted.trials
    assert trial.outcome == "interrupted" and len(trial.epochs) < EPOCH_COUNT
    assert store.get_run(interrupted.header.id).info.status == "KILLED"
    assert not slurm.list_job_processes()

    newer_header = interrupted.header.model_copy(update={"id": "f" * 32, "started": time.time()})
    Journal.create(newer_header)  # another job's sweep, with the same name
    time.sleep(5)  # StartTime skips Slurm's delay, in which the nodes finish with the first run
    slurm.run_command("scontrol", "update", f"JobId={job_id}", "TimeLimit=60", "StartTime=now")
    job = slurm.wait_while_active(job_id)
    assert (job["JobState"], job["Restarts"]) == ("COMPLETED", "1"), read_job_output(job_id)
    (resumed_trial,) = Journal.open(interrupted.directory).trials
    run_id = resumed_trial.sent.run_id
    assert resumed_trial.epochs[: len(trial.epochs)] == trial.epochs
    assert get_metric_steps(store, run_id) == list(range(EPOCH_COUNT))
    assert store.get_model_version_by_alias("m", "champion").run_id == run_id
    assert load_latest_journal().header == newer_header
    assert not slurm.list_job_processes()
    assert not any(Path(raylet["temp_dir"]).exists() for raylet in (first_raylet, second_raylet))


def test_jobs_share_a_node_and_end_without_requeue_or_orphans(slurm, tmp_path):
    """With real Ray and a stub in place of capsnet, which never stores an epoch."""
    stub = tmp_path / "bin/capsnet"
    stub.parent.mkdir()
    stub.write_text(STUB_CAPSNET)
    stub.chmod(0o755)
    env = {"PATH": f"{stub.parent}:{BIN}:{os.environ['PATH']}"}
    arguments = ["name=a  'b' $HOME *", json.dumps({"x": [1, 2]}), "{a,b}"]
    job_ids = [slurm.submit_job(["--nodes=1", "--nodelist=n1"], arguments, env) for _ in range(2)]
    addresses, tokens = set(), set()
    for job_id in job_ids:
        record = Path(f"{job_id}.started")
        slurm.wait_until(job_id, record.exists)
        address, token, *received_arguments = record.read_text().splitlines()
        assert received_arguments == ["sweep", *arguments]
        addresses.add(address)
        tokens.add(token)
    assert len(addresses) == len(tokens) == 2
    command_lines = str([process.info["cmdline"] for process in slurm.list_job_processes()])
    assert not any(token in command_lines for token in tokens)
    raylets = slurm.list_raylets()
    for raylet in raylets:
        assert_one_cpu_and_gpu(raylet)
    temp_directories = {Path(raylet["temp_dir"]) for raylet in raylets}
    assert len(temp_directories) == 2

    signaled_id, cancelled_id = job_ids
    slurm.run_command("scancel", "--batch", "--signal=USR1", signaled_id)
    job = slurm.wait_while_active(signaled_id)
    assert (job["ExitCode"], job["Restarts"]) == ("42:0", "0")
    assert "not requeued" in read_job_output(signaled_id)
    assert len(slurm.list_raylets()) == 1

    slurm.run_command("scancel", cancelled_id)
    job = slurm.wait_while_active(cancelled_id)
    assert (job["JobState"], job["Restarts"]) == ("CANCELLED", "0")
    wait_until(lambda: not slurm.list_job_processes())
    assert not any(directory.exists() for directory in temp_directories)
