import gc
import os

# Tests run in parallel, and OpenMP threads that spin-wait would starve each other of CPU time.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_configure():
    """Tune malloc and the garbage collector, as the commands do in their own processes."""
    from pipeline.process import disable_malloc_trimming

    disable_malloc_trimming()
    gc.set_threshold(50_000)


def pytest_collection_finish():
    """Exempt the imported modules from garbage collection."""
    gc.freeze()
