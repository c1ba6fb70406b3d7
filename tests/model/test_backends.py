"""The selection of a routing backend, and the checks of the Triton backend that need no GPU."""

import os
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

import oracle
import pytest
import torch
from test_gpu_backends import compute_sums, create_operands, run_with_gradients

import capsnet
from benchmarks.formulas import use_backend
from capsnet.kernels.backends.selection import create_backend

SMALL_OPERANDS = torch.ones(2, 6, 4), torch.ones(3, 6, 4, 4)
LARGE_OPERANDS = torch.ones(64, 128, 8), torch.ones(4, 128, 8, 8)


def get_backend_type(inputs, weight):
    return type(create_backend(inputs, weight)).__name__


def test_set_routing_backend_overrides_the_environment_variable(monkeypatch):
    monkeypatch.delenv("CAPSNET_ROUTING_BACKEND", raising=False)
    assert capsnet.get_routing_backend() == "auto"
    assert get_backend_type(*SMALL_OPERANDS) == "ReferenceBackend"
    assert get_backend_type(*LARGE_OPERANDS) == "NumbaBackend"
    monkeypatch.setenv("CAPSNET_ROUTING_BACKEND", "numba")
    assert get_backend_type(*SMALL_OPERANDS) == "NumbaBackend"
    with use_backend("reference"):
        assert get_backend_type(*LARGE_OPERANDS) == "ReferenceBackend"
    assert capsnet.get_routing_backend() == "numba"


def test_unknown_backend_name_raises_value_error(monkeypatch):
    with pytest.raises(ValueError, match="auto, reference, numba, triton, not 'cuda'"):
        capsnet.set_routing_backend("cuda")
    monkeypatch.setenv("CAPSNET_ROUTING_BACKEND", "trition")
    with pytest.raises(ValueError, match="CAPSNET_ROUTING_BACKEND must be one of"):
        capsnet.Votes(*SMALL_OPERANDS)


def test_unsupported_tensors_use_the_reference_backend(monkeypatch):
    inputs, weight = SMALL_OPERANDS
    with use_backend("numba"):
        assert get_backend_type(inputs.double(), weight.double()) == "ReferenceBackend"
    with use_backend("triton"):
        assert get_backend_type(inputs, weight) == "ReferenceBackend"
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        oversized = torch.ones(2, 6, 65), torch.ones(3, 6, 4, 65)
        for operands in (inputs.double(), weight.double()), (inputs[:0], weight), oversized:
            assert get_backend_type(*operands) == "ReferenceBackend"


@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_shared_matrix_weights_match_the_oracle(backend):
    operands = [t.cpu() for t in create_operands((3, 10, 9), (2, 5, 3, 3))]
    expected = run_with_gradients(oracle.compute_vote_sums, [t.double() for t in operands])
    with use_backend(backend):
        actual = run_with_gradients(compute_sums, operands)
    assert max(map(oracle.compute_relative_error, actual, expected)) < 1e-5


@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_votes_built_under_no_grad_do_not_block_later_gradients(backend):
    def compute_sums_after_no_grad(inputs, weight, couplings, outputs, center):
        votes = capsnet.Votes(inputs, weight)
        with torch.no_grad():
            votes.distance(center, outputs)
            votes.dense()
        return votes.weighted_sum(couplings), votes.distance(center, outputs), votes.dense()

    def compute_expected_sums(inputs, weight, *factors):
        total, _, _, distance = oracle.compute_vote_sums(inputs, weight, *factors)
        return total, distance, torch.einsum("jiod,bid->bjio", weight, inputs)

    operands = [t.cpu() for t in create_operands((2, 5, 4), (3, 5, 6, 4))]
    expected = run_with_gradients(compute_expected_sums, [t.double() for t in operands])
    with use_backend(backend):
        actual = run_with_gradients(compute_sums_after_no_grad, operands)
    assert max(map(oracle.compute_relative_error, actual, expected)) < 1e-5


def test_renamed_package_copy_imports_neither_numba_nor_triton(tmp_path, monkeypatch):
    shutil.copytree(Path(capsnet.__file__).parent, tmp_path / "capsnet_copy")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with mock.patch.dict(sys.modules, numba=None, triton=None):
        for name in "auto", "numba", "triton":
            monkeypatch.setenv("CAPSNET_ROUTING_BACKEND", name)
            assert import_module("capsnet_copy").dynamic_routing(*LARGE_OPERANDS).shape == (
                64,
                4,
                8,
            )


@pytest.mark.slow
def test_triton_matches_the_oracle_in_its_interpreter():
    pytest.importorskip("triton")
    test_path = Path(__file__).with_name("test_gpu_backends.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(test_path)]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout + result.stderr


def test_triton_grid_stays_within_the_cuda_limit():
    pytest.importorskip("triton")
    from capsnet.kernels.backends import triton_launch

    u = torch.empty(1024, 1, 1024, 1, 4, device="meta")
    w = torch.empty(1, 1, 4, 1, 1, 4, device="meta")  # one matrix, shared by all inputs
    with mock.patch.object(triton_launch, "_launch_on_terms") as launch:
        triton_launch.compute_weight_derivative(u, w, [])
    _, split_count = launch.call_args.args[1]
    assert split_count <= 65_535


@pytest.mark.parametrize("capability", [80, 90])
def test_triton_kernels_compile_ahead_of_time(capability):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from capsnet.kernels.backends import triton_kernels, triton_launch

    binaries = {}
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)

    def compile_kernel(kernel, grid):
        def compile_launch(*arguments, **options):
            binaries[kernel] = kernel.warmup(*arguments, grid=grid, **options)

        return compile_launch

    u, w = torch.empty(64, 1, 288, 4, 4), torch.empty(32, 1, 4, 32, 1, 4)  # shared 4×4 weights
    c, x = torch.empty(64, 32, 288), torch.empty(64, 32, 16)
    with (
        mock.patch.object(type(triton.runtime.driver), "active", driver),
        mock.patch.object(triton.JITFunction, "__getitem__", compile_kernel),
    ):
        triton_launch.compute_factor_derivatives(u, w, (c, x, x), [True] * 3)
        triton_launch.compute_input_derivative(u, w, [(c, x), (c, x, x)])
        triton_launch.compute_weight_derivative(u, w, [(c, x), (c, x, x)])
    kernels = {value for name, value in vars(triton_kernels).items() if name.endswith("_kernel")}
    assert set(binaries) == kernels
    for binary in binaries.values():
        assert binary.asm["cubin"] and f".target sm_{capability}" in binary.asm["ptx"]
        assert "atom." not in binary.asm["ptx"]  # atomics would add in a varying order
        assert binary.metadata.shared == 0  # the tiles stay in registers
