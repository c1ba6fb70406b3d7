"""Runs a model over batches on the cluster's workers, through Ray Data.

Ray Data has no source that streams from the driver, and workers cannot read the driver's files. So
the Ray dataset holds only batch indices, and a worker requests each batch when it is ready for it.
The number of batches in memory is then bounded by the number of workers, and a task can be retried.
"""

import asyncio
import pickle
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pipeline.cluster import nodes
from pipeline.cluster.resources import describe_bundles
from pipeline.cluster.session import connect_to_ray
from pipeline.config.devices import convert_device_errors
from pipeline.console import print_message, print_notice_once
from pipeline.environment import silence_libraries
from pipeline.errors import MachineError, PipelineError

B = TypeVar("B")
R = TypeVar("R")

# Takes the worker's device name and a function that prints a warning in the driver.
ModelLoader = Callable[[str, Callable[[str], object]], Callable[[B], R]]

MAX_TASK_RETRIES = 3  # after the loss of a worker or its node


def map_batches(
    device_name: str,
    load_model: ModelLoader[B, R],
    read_batch: Callable[[int], B],
    batch_count: int,
) -> Generator[tuple[int, R], None, None]:
    """Yield each batch's index and result exactly once, in the order of completion.

    Ray stays connected until the generator is exhausted or closed; see `connect_to_ray`.

    Args:
        device_name: `cuda`, `cpu`, or `auto` for GPUs if the cluster has or can launch any.
        load_model: Called once in each worker. Returns the function that is applied to a batch.
        read_batch: Called on a thread of the driver, and again if a task is retried. A batch should
            be a few megabytes, since each is one task.
        batch_count: The indices are `range(batch_count)`.

    Raises:
        InputError: The cluster cannot be joined, or has no node for `device_name`.
        PipelineError: The model raised an exception, or its workers were lost.
    """
    if not batch_count:
        return
    with connect_to_ray():
        bundle, slot_count = nodes.select_inference_bundle(device_name)
        loader_reference = ray.put(load_model)
        with _serve_batches(read_batch, bundle) as relay:
            arguments = [loader_reference], device_name if bundle["GPU"] else "cpu", relay
            for payload in _execute_tasks(arguments, bundle, slot_count, batch_count):
                index, result, warnings = pickle.loads(payload)
                for warning in warnings:
                    print_notice_once(warning)
                if isinstance(result, PipelineError):
                    raise result
                yield index, result


def call_on_worker(device_name: str, function: Callable[[str], R]) -> R:
    """Return `function(worker_device_name)`, from a worker such as `map_batches` would use."""
    with connect_to_ray():
        bundle, _ = nodes.select_inference_bundle(device_name)

        def call_function() -> R:
            with convert_device_errors():
                return function(device_name if bundle["GPU"] else "cpu")

        task = ray.remote(num_cpus=1, num_gpus=bundle["GPU"], max_calls=1)(call_function)
        try:
            result: R = ray.get(task.remote())
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        return result


def _execute_tasks(
    worker_arguments: tuple[Any, ...], bundle: dict[str, int], slot_count: int, batch_count: int
) -> Iterator[bytes]:
    """Yield the payloads of a pool of `_ModelWorker`s, which starts with up to `slot_count`."""
    from ray.data import ActorPoolStrategy, DataContext, from_items

    DataContext.get_current().enable_progress_bars = False
    initial_size = min(slot_count, batch_count)
    max_size = batch_count if nodes.get_autoscaler_status()[0] else initial_size
    indices = from_items(list(range(batch_count)), override_num_blocks=batch_count)
    results = indices.map(
        _ModelWorker,
        fn_constructor_args=worker_arguments,
        compute=ActorPoolStrategy(min_size=1, initial_size=initial_size, max_size=max_size),
        num_cpus=bundle["CPU"],
        num_gpus=bundle["GPU"],
        max_task_retries=MAX_TASK_RETRIES,
    )
    try:
        for row in results.iter_rows():
            yield row["payload"]
    except Exception as error:  # Ray Data's own errors share no base class with Ray's
        raise MachineError(f"The cluster's workers failed: {error}") from error


class _ModelWorker:
    """Ray Data's actor. It returns exceptions as values, so that they keep their type."""

    def __init__(self, loader_references: list[Any], device_name: str, relay: Any) -> None:
        silence_libraries()
        (self.loader_reference,) = loader_references
        self.device_name = device_name
        self.relay = relay
        self.model: Callable[[Any], Any] | None = None
        self.warnings: list[str] = []

    def __call__(self, row: dict[str, Any]) -> dict[str, bytes]:
        index = int(row["item"])
        try:
            (batch_reference,) = ray.get(self.relay.fetch_batch.remote(index))
            with convert_device_errors():
                if self.model is None:
                    load_model = ray.get(self.loader_reference)
                    self.model = load_model(self.device_name, self.warnings.append)
                result = self.model(ray.get(batch_reference))
        except PipelineError as error:
            result = error
        except Exception as error:
            node_ip = ray.util.get_node_ip_address()
            result = PipelineError(f"A worker on {node_ip} failed: {type(error).__name__}: {error}")
        return {"payload": pickle.dumps((index, result, self.warnings))}


class _BatchRelay:
    """The actor that passes requests to the driver, and object references back to the workers."""

    def __init__(self) -> None:
        self.requests: asyncio.Queue[int] = asyncio.Queue()
        self.responses: dict[int, asyncio.Future[list[Any]]] = {}

    async def fetch_batch(self, index: int) -> list[Any]:
        if index not in self.responses:
            self.responses[index] = asyncio.Future()
            self.requests.put_nowait(index)
        return await self.responses[index]

    async def get_request(self) -> int:
        return await self.requests.get()

    async def send_batch(self, index: int, references: list[Any]) -> None:
        self.responses.pop(index).set_result(references)


@contextmanager
def _serve_batches(read_batch: Callable[[int], object], bundle: dict[str, int]) -> Iterator[Any]:
    """Yield a `_BatchRelay`, whose requests a thread answers. Re-raise that thread's exception."""
    strategy = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    relay = ray.remote(_BatchRelay).options(num_cpus=0, scheduling_strategy=strategy).remote()
    errors: list[Exception] = []

    def answer_requests() -> None:
        try:
            with suppress(ray.exceptions.RayActorError):  # the relay is killed at the end
                request = relay.get_request.remote()
                if not ray.wait([request], timeout=nodes.PENDING_WARNING_SECONDS)[0]:
                    description = describe_bundles([bundle])
                    print_message(f"Waiting for resources: a model needs {description}.", "yellow")
                while True:
                    index = ray.get(request)
                    relay.send_batch.remote(index, [ray.put(read_batch(index))])
                    request = relay.get_request.remote()
        except Exception as error:
            errors.append(error)
            ray.kill(relay)  # fails the workers that wait for a batch

    thread = threading.Thread(target=answer_requests, daemon=True)
    thread.start()
    try:
        yield relay
    except PipelineError:
        if errors:
            raise errors[0] from None
        raise
    finally:
        ray.kill(relay)
        thread.join()
