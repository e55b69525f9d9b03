"""The fused kernel among threads, forks and unwritable folders."""

import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import get_context

import pytest
import torch
from builders import assert_same
from kernel_cases import case, job_of, with_gradients

from bidroute.kernels import feed_forward
from bidroute.kernels.choice import choose
from bidroute.kernels.cpu import missing, threads

pytest.importorskip("numba")
pytestmark = pytest.mark.own_device


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def train(experts, x, won, weights):
    return with_gradients(
        feed_forward(job_of(experts, x, won, weights), "numba"), experts, x, weights
    )


def run_script(script, **environment):
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_number_of_threads_gives_the_same_bits(dtype, monkeypatch):
    inputs, used, run = case(300, 96, 80, 9, dtype=dtype), set(), threads.run
    monkeypatch.setattr(threads, "run", lambda *args: (used.add(args[-1]), run(*args)))
    results = []
    for count in 1, 2, 5:
        torch.set_num_threads(count)
        results.append(train(*inputs))
        assert max(used) == count
    assert_same(results[1:], results[:2])


@pytest.mark.parametrize("openmp", [True, False])
def test_many_callers_at_once_get_their_own_results(openmp, monkeypatch):
    cases = [case(40 + 9 * n, 64, 32, 6, dtype=torch.float32) for n in range(4)]
    expected = [train(*each) for each in cases]
    if not openmp:
        monkeypatch.setattr(threads, "_openmp", lambda: None)
        monkeypatch.setattr(threads, "_POOL_FLOPS", 1)
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda each: train(*each), cases * 3)), expected * 3)


def test_without_openmp_threads_last_and_small_jobs_get_none(monkeypatch):
    monkeypatch.setattr(threads, "_openmp", lambda: None)
    used, run, started, start = set(), threads.run, [], threading.Thread.start
    monkeypatch.setattr(threads, "run", lambda *args: (used.add(args[-1]), run(*args)))
    monkeypatch.setattr(threading.Thread, "start", lambda t: (started.append(t), start(t)))
    train(*case(40, 64, 32, 6, dtype=torch.float32))
    assert used == {1}
    large = case(400, 128, 128, 6, dtype=torch.float32)
    for _ in range(os.process_cpu_count()):  # Each has several steps.
        train(*large)
    assert used == {1, 2}
    assert len(started) <= os.process_cpu_count()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@torch.no_grad()
def test_a_forked_child_does_not_wait_for_its_parents_threads(monkeypatch):
    monkeypatch.setattr(threads, "_POOL_FLOPS", 1)
    job = job_of(*case(40, 64, 32, 6, dtype=torch.float32))
    expected = feed_forward(job, "numba")
    child = get_context("fork").Process(
        target=lambda: os._exit(not feed_forward(job, "numba").equal(expected)), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_matrix_unit_gets_the_jobs_that_fill_it(monkeypatch):
    from bidroute.kernels.cpu import host

    few, many = (job_of(*case(items, 8, 8, 2, 100, torch.float32)) for items in (4, 400))
    for present, chosen in (False, "numba"), (True, "torch"):
        monkeypatch.setitem(host.MATRIX_UNITS, torch.float32, present)
        assert [choose(few), choose(many), choose(many, "numba")] == ["numba", chosen, "numba"]


LAYER = """
import torch, bidroute
from bidroute.kernels import Job, Parameters, feed_forward
one = torch.ones(1, 1)
job = Job(one, one > 0, one, Parameters(2 * one[None], 3 * one[None]), "relu")
"""


READ_ONLY = """
import tempfile
def refuse(*args, **kwargs): raise PermissionError
tempfile.TemporaryFile = refuse
"""


@pytest.mark.parametrize("folders", ["", READ_ONLY], ids=["writable", "read-only"])
def test_a_later_process_compiles_nothing(folders):
    train(*case(4, 4, 4, 2, 100, torch.float32))
    printed = run_script(f"{LAYER}{folders}print(feed_forward(job).item())", NUMBA_DEBUG_CACHE="1")
    assert "data loaded" in printed
    assert "data saved" not in printed
    assert printed.endswith("6.0\n")


def test_a_step_is_known_to_the_cache_by_its_name_alone():
    from bidroute.kernels.cpu import steps

    assert pickle.loads(pickle.dumps(steps.up.function)) is steps.up.function


def test_a_numba_that_cannot_be_imported_is_not_passed_over_in_silence(monkeypatch, tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('it needs an older NumPy')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "numba")
    with pytest.warns(UserWarning, match="kernel is off.*older NumPy"):
        assert "older NumPy" in missing.__wrapped__()


def test_without_numba_torch_runs_the_job_and_the_error_names_the_extra():
    script = f"""import sys; sys.modules["numba"] = None{LAYER}
print(feed_forward(job).item())
try: feed_forward(job, "numba")
except ValueError as error: print(error)
"""
    value, error = run_script(script).splitlines()
    assert value == "6.0"
    assert "bidroute[cpu]" in error
