"""Fault injection for every process that has this directory on its PYTHONPATH.

The last rank of a trial fails if the trial has one of the seeds below. Ranks with a logical GPU
train on the CPU, and the timeout for an unresponsive rank is shorter. With TEST_FORK_SERVER
(`forks.SERVER_VARIABLE`) in the environment, Ray's workers are forks.
"""

import dataclasses
import os
import sys
from pathlib import Path

from wrapt import when_imported

EXCEPTION_SEED = 101
OUT_OF_MEMORY_SEED = 102
CRASH_SEED = 103

if os.getenv("TEST_FORK_SERVER") and "".join(sys.orig_argv[1:2]).endswith("/default_worker.py"):
    launcher = Path(__file__).parents[1] / "fork_launcher.py"
    os.execv(sys.executable, [sys.executable, "-S", launcher, *sys.orig_argv[1:]])


@when_imported("ray.autoscaler._private.providers")
def _register_fake_provider_config(module):
    """Ray's wheel lacks the default config file of the fake provider."""
    module._DEFAULT_CONFIGS["fake_multinode"] = lambda: os.environ["FAKE_CLUSTER_CONFIG"]


@when_imported("pipeline.cluster.ranks")
def _shorten_rank_timeout(module):
    module.UNRESPONSIVE_TIMEOUT_SECONDS = 12


@when_imported("pipeline.training.rank_context")
def _force_cpu_device(module):
    activate = module.RankContext.activate_device
    module.RankContext.activate_device = lambda context: activate(
        dataclasses.replace(context, gpu_index=None)
    )


@when_imported("pipeline.training.fit")
def _inject_faults(module):
    import torch

    fit = module.fit

    def fit_with_faults(attempt, dataset, context, report):
        with open(os.environ.get("WORKERS_FILE", os.devnull), "a") as file:  # noqa: PTH123
            print(os.getpid(), file=file)

        def trigger_fault(*_):
            if attempt.config.seed == EXCEPTION_SEED:
                raise ValueError(f"injected fault with {os.environ['MY_API_KEY']}")
            if attempt.config.seed == OUT_OF_MEMORY_SEED:
                torch.empty(2**50)
            if attempt.config.seed == CRASH_SEED:
                os._exit(9)

        if context.rank < context.rank_count - 1:
            return fit(attempt, dataset, context, report)
        with torch.nn.modules.module.register_module_forward_pre_hook(trigger_fault):
            return fit(attempt, dataset, context, report)

    module.fit = fit_with_faults
