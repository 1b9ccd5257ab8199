"""Ctrl-C while several threads decode a batch."""

import signal
import subprocess
import sys
import threading

import pytest

from mmreplay._fields import threads
from tests.helpers import ROOT, eventually


def test_many_interrupts_leave_no_hang_and_no_wrong_batch():
    command = [sys.executable, ROOT / "scripts/interrupts.py", "--count", "100"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("no hang") == 2, done.stdout + done.stderr


def test_no_number_of_interrupts_lets_a_helper_outlive_the_call(monkeypatch):
    monkeypatch.setenv("MMREPLAY_NUM_THREADS", "2")
    main, begun, ended, is_armed = threading.current_thread(), [], [], [True]

    def interrupt(*_):
        if is_armed[0]:
            raise KeyboardInterrupt

    def work(first, last):
        if threading.current_thread() is main:
            eventually(lambda: begun)
            return
        begun.append(first)
        for _ in range(5):
            signal.pthread_kill(main.ident, signal.SIGUSR1)
            threading.Event().wait(0.01)
        is_armed[0] = False
        ended.append(first)

    before = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            threads.share(work, 2, 2 << 20)
        assert ended == begun
    finally:
        is_armed[0] = False
        eventually(lambda: ended)
        signal.signal(signal.SIGUSR1, before)
