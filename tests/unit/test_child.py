"""A child's deadline, log and files, with a real fork server and no engine."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_kvguard.engine.child import Child, ChildLostError, ChildRaisedError, Deadline
from pytest_kvguard.engine.servers import Servers, ServerSpec
from pytest_kvguard.support import installation, logs, services


class Service:
    def __init__(self, beat):
        self._beat = beat

    def spin(self):
        while True:
            pass

    def sleep(self, seconds):
        time.sleep(seconds)
        return seconds

    def build(self, *flags):
        subprocess.run([sys.executable, "-c", "import time; time.sleep(2.5)", *flags], check=True)
        return "built"

    def burst(self):
        time.sleep(0.3)
        self._beat()  # this and the answer arrive together
        return "done"

    def babble(self):
        """A thread goes on printing while the stacks are dumped."""

        def print_for_ever():
            while True:
                os.write(1, b"\x1b]0;noise\x07" + b"." * 20_000 + b"\n")
                time.sleep(0.001)

        print("first words")
        threading.Thread(target=print_for_ever).start()
        time.sleep(600)

    def stop_beside_a_busy_thread(self):
        def build_frames_for_ever():
            members = weakref.WeakSet([Service])
            while True:
                members.copy()

        threading.Thread(target=build_frames_for_ever).start()
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(600)

    def wait_in_native_code(self):
        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex)
        libc.pthread_mutex_lock(mutex)

    def say(self, text):
        sys.stdout.write(text)

    def make_temporary_folder(self):
        return tempfile.mkdtemp()

    def variable(self, name):
        return os.environ.get(name)


def fail_to_import():
    raise NameError("a broken module")


@pytest.fixture
def make_child(tmp_path):
    servers, children = Servers(tmp_path, os.getpid()), []

    def make(preload=()):
        path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
        spec = ServerSpec(preload=preload, environment=(("PYTHONPATH", path),))
        children.append(Child(servers, spec, services.Service("test_child:Service"), {}, tmp_path / "log"))
        return children[-1]

    yield make
    for started in children:
        started.close()
    servers.stop()


@pytest.fixture
def child(make_child):
    started = make_child()
    assert started.service(Deadline(60)).burst() == "done"
    return started


def test_an_endless_loop_at_start_is_a_hang_in_the_end(child):
    with pytest.raises(ChildLostError, match="was busy for 3 s") as lost:
        child.service(Deadline(1, starting=True, longest=3)).spin()
    assert lost.value.hung
    assert "in spin" in child.log.read_text()


def test_after_the_start_a_loop_is_no_progress(child):
    with pytest.raises(ChildLostError, match="no progress for 1 s"):
        child.service(Deadline(1)).spin()


def test_a_child_is_not_waited_for_once_a_part_of_it_has_failed(child, monkeypatch):
    monkeypatch.setattr("pytest_kvguard.engine.child._AFTER_FAILURE_SECONDS", 0.1)
    assert child.service(Deadline(60, has_failed=lambda: False)).sleep(1.5) == 1.5
    with pytest.raises(ChildLostError, match="had failed") as lost:
        child.service(Deadline(60, has_failed=lambda: True)).sleep(30)
    assert not lost.value.hung


def test_a_stopped_childs_stacks_are_taken_whole_and_once_though_a_thread_runs_on(child):
    with pytest.raises(ChildLostError) as lost:
        child.service(Deadline(1)).stop_beside_a_busy_thread()
    assert lost.value.stacks.count("in stop_beside_a_busy_thread") == 1
    assert "in build_frames_for_ever" in lost.value.stacks
    assert "in dump" in lost.value.stacks  # Python's handler took them, under the GIL


def test_a_child_that_is_stuck_in_native_code_gives_its_stacks_too(child):
    with pytest.raises(ChildLostError) as lost:
        child.service(Deadline(1)).wait_in_native_code()
    assert lost.value.stacks.count("in wait_in_native_code") == 1


def test_waiting_for_another_engines_build_is_progress_while_it_lasts(child, tmp_path):
    compiler = shutil.copy(shutil.which("sleep"), tmp_path / "nvcc")
    with subprocess.Popen([compiler, "2.5"]):
        assert child.service(Deadline(1)).sleep(2.5) == 2.5
    with pytest.raises(ChildLostError, match="no progress for 1 s"):
        child.service(Deadline(1, starting=True)).sleep(2.5)


def test_building_a_kernel_for_the_virtual_gpu_is_progress_whatever_the_compiler(child):
    assert child.service(Deadline(1)).build(installation.KERNEL_BUILD_FLAG) == "built"
    with pytest.raises(ChildLostError, match="no progress for 1 s"):
        child.service(Deadline(1)).build()


def test_endless_output_neither_fills_the_disk_nor_buries_the_stacks(child):
    sizes, is_over = [], threading.Event()

    def measure():
        while not is_over.wait(0.01):
            sizes.append(child.log.stat().st_size)

    threading.Thread(target=measure, daemon=True).start()
    with pytest.raises(ChildLostError) as lost:
        child.service(Deadline(2)).babble()
    is_over.set()
    assert "in babble" in lost.value.stacks
    assert max(sizes) < 4 * logs.LIMIT_BYTES
    text = child.log.read_text()
    assert text.startswith("first words")
    assert "cut the middle" in text
    assert "\x1b" not in logs.tail(child.log, 60)


@pytest.mark.parametrize("middle", [100, 2 * logs.LIMIT_BYTES])
def test_a_log_keeps_its_head_and_its_end_and_is_cut_only_if_long(child, middle):
    said = f"head{'.' * middle}end"
    child.service(Deadline(60)).say(text=said)
    child.close()
    text = child.log.read_text()
    assert (text[:4], text[-3:]) == ("head", "end")
    assert len(text) <= logs.LIMIT_BYTES
    assert (text == said) == (middle == 100)


@given(st.text(st.characters(max_codepoint=0xA0) | st.sampled_from("\ud800é")))
def test_printable_text_has_no_controls_and_plain_text_is_left_alone(text):
    shown = logs.printable(text)
    assert all(letter.isprintable() or letter in "\n\t\xa0" for letter in shown)
    assert shown == text or not text.isprintable()


def test_a_temporary_folder_that_a_child_leaves_goes_with_the_runs_folder(child, tmp_path):
    assert Path(child.service(Deadline(60)).make_temporary_folder()).parent == tmp_path


@pytest.mark.parametrize("has_home", [True, False])
def test_builds_go_to_kvguards_cache_only_if_home_cannot_be_written(
    make_child, tmp_path, monkeypatch, has_home
):
    home = tmp_path / "home"
    if has_home:
        home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("KVGUARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("FLASHINFER_WORKSPACE_BASE", raising=False)
    folder = make_child().service(Deadline(60)).variable("FLASHINFER_WORKSPACE_BASE")
    assert folder == (None if has_home else str(tmp_path / "cache/flashinfer_workspace_base"))


def test_a_server_whose_imports_fail_gives_each_child_the_exception(make_child):
    for _ in range(2):
        with pytest.raises(ChildRaisedError) as failed:
            make_child(preload=("test_child:fail_to_import",)).service(Deadline(60)).burst()
        assert failed.value.raised.summary == "NameError: a broken module"
