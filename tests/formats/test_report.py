import json
import os
import re
import shutil
import signal
import subprocess

import numpy as np
import pytest

import mmreplay as mr
from mmreplay.formats import write_report
from tests.cli.test_commands import COMMAND, run
from tests.helpers import allow_ctrl_c, extra, finish, numbered, start, unsanitized

HOSTILE = '<img src=x onerror="document.title=1"></h2><script>document.title=1</script>'


def walk(count, seed=0):
    obs = np.random.default_rng(seed).normal(size=(count + 1, 3)).cumsum(axis=0)
    ends = np.arange(count) % 50 == 49
    return {
        "obs": obs[:-1].copy(),
        "rewards": obs[1:, 0].copy(),
        "next_obs": obs[1:].copy(),
        "terminals": ends,
    }


def test_warnings(buffer, path, tmp_path):
    clean, bad = walk(400), walk(400)
    buffer.task("clean").writer(2).extend({k: np.stack([v, walk(400, 1)[k]], 1) for k, v in clean.items()})
    bad["rewards"][[7, 300]] = np.nan, np.inf
    bad["obs"][[20, 50]] += 9  # The second begins an episode.
    buffer.task("bad").extend(bad, bonus=np.full(400, 2), goal=np.stack([bad["obs"][:, 0], np.zeros(400)], 1))
    clean["obs"][120:] += 1000
    buffer.task("no next").extend(obs=clean["obs"])
    buffer.task("empty")
    buffer.task("extreme").extend(rewards=np.array([-1e308, 1e308]), z=np.array([1j, 2]), terminals=[1, 1])
    assert write_report(path, tmp_path / "report.html") == [
        "task 'bad': rewards is NaN or infinite in 2 steps, from step 7.",
        "task 'bad': bonus is constant: always 2.",
        "task 'bad': goal is constant in its elements 1.",
        "task 'bad': obs jumps away from the next_obs before it, with no flag, in step 20.",
        "task 'no next': obs jumps inside an episode, by over 20 times its usual move, in step 120.",
    ]
    assert not re.search(r'="[^"]*nan', (tmp_path / "report.html").read_text())
    output = run("report", path, "-o", tmp_path / "b.html", "--task", "bad", "--newest", 50).stdout
    assert "bonus is constant" in output and "NaN" not in output


@pytest.fixture
def running(path):
    def write():
        task = mr.open(path, sync_every=0.01)["live"]
        while True:
            task.extend(numbered(task.stop, task.stop + 10), terminals=np.arange(10) == 9)

    with mr.open(path) as buffer:
        task = buffer.task("live", capacity=20_000)
        writer = start(write)
        task.wait(20_000, 60)
    yield
    writer.kill()
    finish(writer, -signal.SIGKILL)


def test_a_live_buffer(running, path, tmp_path):
    for _ in range(5):
        assert not any("NaN" in text for text in write_report(path, tmp_path / "report.html"))
        assert "20,000 steps stored" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_watching(running, path):
    command = [*COMMAND, "info", path, "--watch", "--interval", "0.2"]
    lines = []
    for flags in ([], ["--json"]):
        with subprocess.Popen(
            [*command, *flags], stdout=subprocess.PIPE, text=True, preexec_fn=allow_ctrl_c
        ) as process:
            lines.append([process.stdout.readline() for _ in range(3)][-1])
            process.send_signal(signal.SIGINT)
            process.communicate()
        assert process.returncode == 130
    assert re.match(r"live: 20,000 of 20,000 \(100%\), [\d,]+ ever added, [1-9][\d,]* steps/s", lines[0])
    assert json.loads(lines[1])["tasks"][0]["steps_per_second"] > 0


@pytest.fixture
def browser(monkeypatch):
    webdriver = extra("selenium.webdriver")
    programs = [shutil.which(name) for name in ("chromium", "chromedriver")]
    if not all(programs):
        (pytest.fail if os.environ.get("MMREPLAY_TEST_MOUNTS") else pytest.skip)(
            "it needs Chromium and its driver"
        )
    for name in ("SE_AVOID_STATS", "SE_OFFLINE"):
        monkeypatch.setenv(name, "true")
    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking"]
    flags += ["disable-component-update", "disable-sync", "host-resolver-rules=MAP * ~NOTFOUND"]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(programs[1], env=unsanitized())) as driver:
        yield driver


def test_in_a_browser(buffer, path, tmp_path, browser):
    colour = np.zeros((200, 3, 16, 20), np.uint8)
    colour[:, 0] = 200
    images = {"colour": colour, HOSTILE: np.random.default_rng(0).random((200, 16, 16, 1))}
    buffer.task(HOSTILE, attrs={HOSTILE: HOSTILE}).extend(steps := walk(200), camera=images)
    write_report(path, tmp_path / "report.html")
    browser.get((tmp_path / "report.html").as_uri())

    def each(selector, expression):
        return browser.execute_script(
            f"return [...document.querySelectorAll('{selector}')].map(e => {expression})"
        )

    assert (browser.title, each("h2", "e.textContent"), each("script", "1")) == ("replay.zarr", [HOSTILE], [])
    assert json.loads(each("pre", "e.textContent")[0]) == {HOSTILE: HOSTILE}
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert each("polyline", "e.points.length") == [5, 5]
    assert each("img", "[e.naturalWidth, e.naturalHeight]") == [[218, 16]] * 3 + [[178, 16]] * 3
    pixel = "(c => (c.drawImage(e, 0, 0), [...c.getImageData(3, 3, 1, 1).data]))(document.createElement('canvas').getContext('2d'))"  # noqa: E501
    assert each("img", pixel)[0] == [200, 0, 0, 255]
    row = each("tbody tr", "[...e.cells].map(cell => cell.textContent)")[0]
    assert row[2:6] == [f"{figure(steps['obs']):.4g}" for figure in (np.min, np.mean, np.std, np.max)]
    browser.set_window_size(400, 800)
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
