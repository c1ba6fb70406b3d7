"""Choose where a plan trains: in this process, on a private Ray instance, or on a Ray cluster."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from pipeline.cluster import session, storage_check
from pipeline.cluster.capacity import Capacity
from pipeline.cluster.local import run_in_driver
from pipeline.cluster.resources import NodeGroup, compute_trial_resources, may_share_gpus
from pipeline.cluster.scoring_device import check_cluster_device
from pipeline.commands import placement
from pipeline.commands.plan import Plan
from pipeline.commands.plan_formatting import format_plan
from pipeline.config.schema import Config
from pipeline.console import print_message, show_spinner
from pipeline.journal.records import RunKind
from pipeline.signals import Interruption
from pipeline.sweeps.coordinator import Coordinator

PRELOADED_MODULES = ("capsnet.sizes", "pipeline.tracking.sync")  # imported while Ray starts

Runner = Callable[[Coordinator, Interruption], None]


def find_available_nodes(config: Config) -> list[NodeGroup] | None:
    """Return the nodes that `config` would train on, or None if an autoscaler must start them."""
    if not session.get_cluster_address():
        machine, _ = placement.select_local_gpus(config.train, in_driver=False)
        return [machine]
    check_cluster_device(config.train.device)
    with session.connect_to_ray():
        from pipeline.cluster import nodes

        has_autoscaler = nodes.get_autoscaler_status()[0]
        node_groups = nodes.list_node_groups(may_share_gpus(config.train, has_autoscaler))
        if has_autoscaler and not nodes.can_schedule_trial(config, node_groups):
            return None
        return node_groups


def open_runner(kind: RunKind, plan: Plan, storage: str, stack: ExitStack) -> Runner:
    """Check the resources and `storage`, connect to Ray if needed, and print the plan.

    Returns:
        The function that runs the trials. It is valid until `stack` is closed.

    Raises:
        InputError: A trial can never be scheduled, or a node cannot run a worker or read `storage`.
    """
    train = plan.config.train
    storage_marker = stack.enter_context(storage_check.create_storage_marker(storage))
    has_autoscaler = False
    list_nodes: Callable[[], list[NodeGroup]]
    if session.get_cluster_address():
        check_cluster_device(train.device)
        with show_spinner("Joining the Ray cluster"):
            stack.enter_context(session.connect_to_ray())
            from pipeline.cluster import node_check, nodes

            has_autoscaler = nodes.get_autoscaler_status()[0]
            if has_autoscaler:
                rejected_requests: list[object] = []
                for config in plan.boundary_configs:
                    nodes.scale_up_for_trial(config, rejected_requests)
            node_check.check_nodes(storage_marker)
        list_nodes = partial(nodes.list_node_groups, may_share_gpus(train, has_autoscaler))
    else:
        in_driver = kind == "train" and train.workers == 1
        machine, gpu_indices = placement.select_local_gpus(train, in_driver)
        if in_driver and gpu_indices in (None, [0]):  # the driver can only use the first GPU
            _print_plan(plan, [machine])
            return partial(run_in_driver, plan.compute_resources([machine]))
        for config in plan.boundary_configs:  # fails before Ray starts if a trial does not fit
            compute_trial_resources(config, [machine])
        with show_spinner("Starting Ray"), placement.restrict_visible_gpus(gpu_indices):
            stack.enter_context(session.connect_to_ray(PRELOADED_MODULES))
        list_nodes = partial(list, [machine])
    _print_plan(plan, list_nodes())
    from pipeline.cluster.runner import run_on_tune

    capacity = Capacity(plan.boundary_configs, plan.peak_memory_bytes, list_nodes, has_autoscaler)
    return partial(run_on_tune, capacity, storage_marker)


def _print_plan(plan: Plan, node_groups: list[NodeGroup]) -> None:
    with show_spinner("Loading PyTorch"):
        lines = format_plan(plan, node_groups)
    for line in lines:
        print_message(line)
