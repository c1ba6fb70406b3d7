"""The steps. Each runs public commands, and returns its measurements or raises CheckError."""

import re
import secrets
from collections.abc import Mapping, Sequence

from .trials import LoggedTrial, compute_loss_error, count_concurrent_trials, read_trial
from .workspace import PROJECT_ROOT, CheckError, Command, Workspace

SMALL_MODEL = ("model.conv_channels=16", "model.primary_types=2", "model.decoder_hidden=[16]")
GRID_SETTINGS = ("sweep.search=grid", "sweep.scheduler=none")
CPU_SWEEP_SETTINGS = (
    *SMALL_MODEL,
    "model.stem=deep",  # at this size, the paper's stem learns too slowly
    "data.limit=300",
    "train.batch_size=20",
    "train.epochs=3",
    "pictures=false",
)
MIN_ACCURACY = 0.5  # chance is 0.1

# An epoch has four full batches, enough to replay a CUDA graph, and a last one of odd size.
COMPARISON_SETTINGS = (*SMALL_MODEL, "data.limit=231", "train.precision=fp32", "pictures=false")
COMPARED_EPOCHS = 3
LOSS_TOLERANCE = 1e-3  # relative
DISABLE_TF32 = {"NVIDIA_TF32_OVERRIDE": "0"}  # its rounding error is as large as LOSS_TOLERANCE

SHARED_GPU_LEARNING_RATES = [1e-3, 2e-3, 3e-3, 4e-3]
SHARED_GPU_EPOCHS = 60  # so that trials that start seconds apart still overlap
TEST_PROCESSES = 4


def run_model_tests(workspace: Workspace) -> str:
    """Run the GPU tests that can share their GPU with other processes."""
    return _run_gpu_tests(workspace, "not fills_gpu", TEST_PROCESSES if workspace.gpu_ids else 0)


def run_full_gpu_tests(workspace: Workspace) -> str:
    """Run the GPU tests that allocate all GPU memory."""
    return _run_gpu_tests(workspace, "fills_gpu", process_count=0)


def _run_gpu_tests(workspace: Workspace, markers: str, process_count: int) -> str:
    """Run the tests that `markers` selects. With a GPU, at least one must pass rather than skip."""
    files = sorted(PROJECT_ROOT.glob("tests/**/test_gpu*.py"))
    options = "--quiet", "-rfEs", "--durations=10", f"--numprocesses={process_count}"
    command = workspace.start_module("pytest", *files, "-m", markers, *options)
    workspace.wait_until(lambda: command.process.poll() is not None, command)
    summary = command.stdout_path.read_text().strip().rpartition("\n")[2].partition(" in ")[0]
    if command.process.poll() != 0 or (workspace.gpu_ids and "passed" not in summary):
        raise CheckError(f"pytest exited with code {command.process.poll()}: {summary}")
    return summary


def check_asha_sweep(workspace: Workspace) -> str:
    """ASHA must prune a trial, and the registered model must work on a CPU."""
    # Two of the learning rates are too low to learn, so ASHA has trials to prune.
    space = "sweep.space={optim.lr: {choice: [1.5e-3, 1e-7, 1e-3, 1e-8]}}"
    settings = "sweep.scheduler=asha", "sweep.asha_grace=1", "sweep.search=grid", space
    trials, accuracy = _sweep_and_register(workspace, [*settings, "sweep.concurrency=1"])
    pruned_count = sum(trial.tags["capsnet.outcome"] == "pruned" for trial in trials)
    if not pruned_count:
        raise CheckError("ASHA pruned no trial")
    return f"{pruned_count} of {len(trials)} trials pruned; accuracy {accuracy:.1%} on a CPU"


def check_pbt_sweep(workspace: Workspace) -> str:
    """PBT must copy a trial's weights, and the registered model must work on a CPU."""
    space = "sweep.space={optim.lr: {loguniform: [1e-3, 1e-2]}}"
    settings = "sweep.scheduler=pbt", "sweep.search=random", "sweep.trials=3", space
    model = "model.stem=deep", "optim.name=muon"
    trials, accuracy = _sweep_and_register(workspace, [*settings, *model])
    exploit_count = sum(tag.startswith("capsnet.pbt.") for trial in trials for tag in trial.tags)
    if not exploit_count:
        raise CheckError("PBT copied no trial's weights")
    return f"{exploit_count} exploits in {len(trials)} trials; accuracy {accuracy:.1%} on a CPU"


def check_shared_gpu(workspace: Workspace) -> str:
    """Trials that share the first GPU must overlap, and one must equal the same run alone."""
    learning_rates = SHARED_GPU_LEARNING_RATES
    has_gpu = bool(workspace.gpu_ids)
    variables = DISABLE_TF32 | {"CUDA_VISIBLE_DEVICES": ",".join(workspace.gpu_ids[:1])}
    epoch_count = SHARED_GPU_EPOCHS if has_gpu else COMPARED_EPOCHS
    settings = *COMPARISON_SETTINGS, f"train.epochs={epoch_count}"
    gpu_fraction = 1 / len(learning_rates) if has_gpu else 0
    space = f"sweep.space={{optim.lr: {{choice: {learning_rates}}}}}"
    sweep_settings = [*settings, *GRID_SETTINGS, f"train.gpus_per_worker={gpu_fraction}", space]
    sweep = _start_training(workspace, "sweep", sweep_settings, variables)
    trials = _read_trials(workspace, sweep)
    single_run = _start_training(
        workspace, "train", [*settings, f"optim.lr={learning_rates[0]}"], variables
    )
    reference = read_trial(workspace.tracking_uri, workspace.read_json(single_run), has_gpu)
    (trial,) = (trial for trial in trials if trial.params["optim.lr"] == learning_rates[0])
    error = compute_loss_error(trial, reference, COMPARED_EPOCHS)
    concurrent_count = count_concurrent_trials(trials)
    summary = f"{concurrent_count} of {len(trials)} trials ran concurrently; loss error {error:.0e}"
    if has_gpu and concurrent_count < 2:
        raise CheckError(f"the trials did not overlap: {summary}")
    _check_loss_errors([error], summary)
    return summary


def check_two_ranks(workspace: Workspace) -> str:
    """Two ranks must have the losses of one, with and without BatchNorm, with Adam and Muon."""
    space = "sweep.space={model.stem: {choice: [paper, deep]}, optim.name: {choice: [adam, muon]}}"
    settings = [*COMPARISON_SETTINGS, *GRID_SETTINGS, space, f"train.epochs={COMPARED_EPOCHS}"]
    settings += ["optim.lr=1e-3", "optim.muon_routing=true", "sweep.concurrency=1"]
    if not workspace.gpu_ids:  # too small for the CPU kernels, which a new cluster would compile
        settings += ["model.primary_stride=6", "model.class_dim=8"]
    variables = DISABLE_TF32 | {
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_FILE": str(workspace.directory / "nccl-%p.log"),
    }
    one_rank_sweep = _start_training(workspace, "sweep", settings, DISABLE_TF32)
    if len(workspace.gpu_ids) < 2:
        variables |= _start_ray_nodes(workspace, variables)
    references = {str(trial.params): trial for trial in _read_trials(workspace, one_rank_sweep)}
    two_rank_sweep = _start_training(workspace, "sweep", [*settings, "train.workers=2"], variables)
    try:
        trials = _read_trials(workspace, two_rank_sweep)
    finally:
        nccl_log = "".join(path.read_text() for path in workspace.directory.glob("nccl-*.log"))
        workspace.append_log(nccl_log)
    if any(len(trial.tags["capsnet.ranks"].split(", ")) != 2 for trial in trials):
        raise CheckError("a trial with train.workers=2 did not have two ranks")
    if workspace.gpu_ids and set(re.findall(r"rank (\d) nranks 2", nccl_log)) != {"0", "1"}:
        raise CheckError("NCCL did not log a communicator of two ranks")
    errors = {}
    for trial in trials:
        case = f"{trial.params['model.stem']}+{trial.params['optim.name']}"
        errors[case] = compute_loss_error(trial, references[str(trial.params)], COMPARED_EPOCHS)
    backend = ["Gloo", "NCCL on one GPU", "NCCL on two GPUs"][min(len(workspace.gpu_ids), 2)]
    cases = ", ".join(f"{name} {error:.0e}" for name, error in sorted(errors.items()))
    summary = f"{backend}; loss error: {cases}"
    _check_loss_errors(list(errors.values()), summary)
    return summary


def run_step_benchmark(workspace: Workspace) -> str:
    """The bf16 training step benchmark must finish. Its speed is reported, not checked."""
    command = workspace.start_module("benchmarks.step", "train", "--precision=bf16")
    last_line = workspace.read_output(command).splitlines()[-1]
    return f"baseline / ours: {' '.join(last_line.split())}"


def _start_training(
    workspace: Workspace, command: str, settings: Sequence[str], variables: Mapping[str, str]
) -> Command:
    device = [] if workspace.gpu_ids else ["train.gpus_per_worker=0", "train.cpus_per_worker=1"]
    arguments = ["digits", "train.retries=0", *device, *settings]  # a retry would hide a crash
    return workspace.start_module("pipeline", command, *arguments, "--json", variables=variables)


def _read_trials(workspace: Workspace, sweep: Command) -> list[LoggedTrial]:
    results = workspace.read_json(sweep)["trials"]
    return [read_trial(workspace.tracking_uri, row, bool(workspace.gpu_ids)) for row in results]


def _sweep_and_register(
    workspace: Workspace, settings: Sequence[str]
) -> tuple[list[LoggedTrial], float]:
    """Return the trials, and the registered winner's accuracy in a process that sees no GPU."""
    size_settings = ["train.epochs=6"] if workspace.gpu_ids else CPU_SWEEP_SETTINGS
    arguments = [*size_settings, *settings, "--register=winner"]
    trials = _read_trials(workspace, _start_training(workspace, "sweep", arguments, {}))
    scoring = workspace.start_module(
        f"{__package__}.score_model",
        "models:/winner@champion",
        variables={"CUDA_VISIBLE_DEVICES": ""},
    )
    accuracy = workspace.read_json(scoring)
    if accuracy < MIN_ACCURACY:
        raise CheckError(f"the model's accuracy on a CPU is {accuracy}, below {MIN_ACCURACY}")
    return trials, accuracy


def _start_ray_nodes(workspace: Workspace, variables: Mapping[str, str]) -> dict[str, str]:
    """Start two Ray nodes, and return the variables with which a command joins them."""
    cluster_variables = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_TMPDIR": str(workspace.directory),
    }
    address_file = workspace.directory / "ray-address"
    nodes = workspace.start_module(
        f"{__package__}.ray_nodes",
        address_file,
        f"--gpus-per-node={len(workspace.gpu_ids)}",
        variables={**variables, **cluster_variables},
    )
    workspace.wait_until(address_file.exists, nodes)
    return cluster_variables | {"RAY_ADDRESS": address_file.read_text()}


def _check_loss_errors(errors: Sequence[float], summary: str) -> None:
    if not all(error <= LOSS_TOLERANCE for error in errors):  # NaN fails too
        raise CheckError(f"{summary}; the tolerance is {LOSS_TOLERANCE:.0e}")
