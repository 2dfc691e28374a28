"""The pytest plugin that puts the stand-in under a whole session."""

import ctypes
import os
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

GPU = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--stand-in", type=int, default=89, choices=(89, 90), help="as in sm_89")
    parser.addoption("--stand-in-seed", default="0", help="of the streams' paces")


def pytest_load_initial_conftests(early_config):
    """Before tests/conftest.py, which has Triton interpret unless there is a GPU."""
    os.environ.pop("TRITON_INTERPRET", None)
    folder = tempfile.TemporaryDirectory()
    early_config.add_cleanup(folder.cleanup)
    library = Path(folder.name, "libcuda.so.1")
    headers = Path(find_spec("triton").origin).parent / "backends" / "nvidia" / "include"
    flags = "-shared", "-fPIC", f"-Wl,-soname,{library.name}", f"-I{headers}", "-o", library
    source = Path(__file__).with_name("libcuda.cpp")
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source], check=True)

    from triton import knobs
    from triton.backends.nvidia.compiler import CUDABackend

    from support.stand_in import torch_cuda
    from support.stand_in.driver import Gpu

    gpu = early_config.stash[GPU] = Gpu(early_config.known_args_namespace.stand_in)
    torch_cuda.install(gpu)
    entry = ctypes.c_void_p.in_dll(ctypes.CDLL(library), "stand_in")
    entry.value = ctypes.cast(gpu.entry, ctypes.c_void_p).value
    knobs.nvidia.libcuda_path = folder.name
    # The driver is given PTX in place of a cubin, so no real GPU may find these kernels cached.
    CUDABackend.make_cubin = lambda backend, ptx, *_: ptx.encode()
    knobs.cache.dir = str(Path(knobs.cache.dir, "stand-in"))


@pytest.fixture(autouse=True)
def gpu(request):
    """A fault fails its test, even one in work that the test never waited for."""
    gpu = request.config.stash[GPU]
    gpu.restart(request.config.option.stand_in_seed + request.node.name)
    yield gpu
    with gpu.calling():
        gpu.synchronize()
    assert 0 not in gpu.ordinals_used, "a thread has made a context on GPU 0"
