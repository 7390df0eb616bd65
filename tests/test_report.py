"""The report and the trackers. Restarts and rollbacks of real runs are in those runs' own tests."""

import html
import json
import re
import sqlite3
import time
from contextlib import closing
from html.parser import HTMLParser
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jobsdk
import tiny
from jobsdk import InputError, Job, trackers
from jobsdk.backends.records import Record
from jobsdk.runtime.history import History, Sample
from shell import cli, cli_json

HOSTILE = "</pre></style><script>alert(1)</script><img src=x onerror=alert(1)>'\""


def left_behind(metrics=(), log="", failure=None, **settings):
    """A run as the first releases left it: a record, a log and metrics, but no history."""
    job = Job(**{"model": "acme/base", "data": "d.jsonl", "output": "out"} | settings)
    record = Record.of("old", job)
    record.publish()
    for folder in (record.folder / "root/output", Path("out")):
        folder.mkdir(parents=True)
    files = {"alive": "", "log.txt": log, "root/output/exit-code": "1" if failure else "0"}
    for name, text in (files | {"root/output/failure": failure or ""}).items():
        (record.folder / name).write_text(text)
    Path("out/.jobsdk-run").write_text("old")
    Path("out/metrics.jsonl").write_text("".join(metrics))
    return jobsdk.attach("old")


def lines(*rows):
    return [json.dumps(row) + "\n" for row in rows]


def charts(page):
    return dict(re.findall(r'(?s)<svg [^>]*aria-label="(.*?)">(.*?)</svg>', page))


def assert_inert(page):
    class Checker(HTMLParser):
        def handle_starttag(self, tag, attributes):
            assert tag not in ("script", "img", "link", "iframe", "a")
            assert not [name for name, _ in attributes if re.match("on|src|href", name)]

    Checker().feed(page)


def test_a_real_run_has_a_whole_report_and_reaches_three_trackers(job, capsys):
    tiny.write_jsonl(job["data"], [tiny.chat("<script>", "<img src=x>")] * 8)
    run = jobsdk.launch(
        **job,
        eval_data=job["data"],
        max_steps=4,
        output="my 100% ?out",
        environment={"WANDB_MODE": "offline", "CUSTOMER": "not for the page"},
        trainer_args={"report_to": ["tensorboard", "wandb", "mlflow"]},
    )
    run.wait()
    losses, output = [line["loss"] for line in run.metrics()], Path("my 100% ?out")

    events = EventAccumulator(str(output / "tensorboard")).Reload()
    assert [e.value for e in events.Scalars("train/loss")] == pytest.approx(losses, rel=1e-3)
    with closing(sqlite3.connect(output / "mlflow.db")) as store:
        stored = store.execute("select value from metrics where key = 'loss' order by step")
        assert [value for (value,) in stored] == pytest.approx(losses, rel=1e-3)
    (offline,) = output.glob(f"wandb/offline-run-*/run-{run.id}.wandb")
    assert offline.read_bytes().count(b"train/loss") >= len(losses)
    assert {path.name for path in Path().iterdir()} == {"chat.jsonl", "records", output.name}

    assert cli_json("report", run.id)["path"] == str(Path(f"{run.id}.html").absolute())
    page = Path(f"{run.id}.html").read_text()
    assert_inert(page)
    assert {"Loss", "Learning rate", "Throughput", "Disk", "RAM"} <= charts(page).keys()
    assert all('class="plan dashed"' in charts(page)[name] for name in ("Disk", "RAM"))
    assert f"step 4 · training {losses[-1]:.4g} · evaluation " in page
    assert "train: 8 examples" in page
    assert "<mark>&lt;img src=x&gt;" in page
    assert "not for the page" not in page
    exec(html.unescape(re.search(r"(?s)<pre>(from transformers.*?)</pre>", page)[1]), {})
    assert capsys.readouterr().out.strip()


def test_an_earlier_releases_run_is_told_from_its_log_and_its_text_stays_text():
    notes = [
        f"train: 5 examples from {HOSTILE}.",
        "9 steps of 2 packed rows",
        "Training diverged at step 4, where the loss was nan.",
        "Going on from checkpoint-2.",
        "9 steps of 2 packed rows",
        "Going on from checkpoint-6.",
    ]
    run = left_behind(
        [*lines({"step": 8, "loss": 2.5, f"eval_{HOSTILE}": 1}), '{"step": 9, "lo'],
        "".join(f"[jobsdk] note: {note}\n" for note in notes),
        failure=HOSTILE,
        model=f"./{HOSTILE}",
        trainer_args={"run_name": HOSTILE},
    )
    for page in (run.report("a/b.html").html, run.report()._repr_html_(), run._repr_html_()):
        assert_inert(page)
        assert HOSTILE in html.unescape(page)
    page = Path("a/b.html").read_text()
    assert re.findall(r"went on from step (\d+)", page) == ["6"]
    assert "<li>train: 5 examples" in page
    assert "jobsdk resume old" in page


@pytest.mark.parametrize(
    ("task", "score", "title", "loader"),
    [
        ("token_classification", "eval_f1", "F1", "token-classification"),
        ("text_classification", "eval_macro_f1", "Macro F1", "text-classification"),
        ("dpo", "eval_rewards/accuracies", "Rewards accuracies", "text-generation"),
    ],
)
def test_any_score_is_charted_and_each_task_has_its_own_loader(task, score, title, loader):
    run = left_behind(lines({"step": 1, score: 0.75}, {"step": 2, "loss": 0, score: 0.5}))
    History(task=task).save(Path("out/jobsdk-history.json"))
    page = html.unescape(run.report().html)
    assert "step 2 · evaluation 0.5" in charts(page)[title]
    assert "best 0.75 at step 1" in page
    assert f'pipeline("{loader}", model=folder' in page


@pytest.mark.parametrize("metrics", ["", "not JSON\n", '{"step": "a"}\n', '{"step": 0}\n'])
def test_a_run_with_no_usable_metrics_has_a_report(metrics):
    assert "No step has been logged" in left_behind([metrics]).report().html


def test_a_million_steps_make_a_small_page_quickly_and_one_spike_shows():
    line = '{"step": %d, "loss": %s, "learning_rate": 1e-4, "tokens": %d, "seconds": %d}\n'
    steps = range(1, 10**6 + 1)
    run = left_behind(line % (n, 50.5 if n == 777_777 else 1, 300 * n, n) for n in steps)
    began = time.process_time()
    page = run.report().html
    assert time.process_time() - began < 5
    assert len(page) < 150_000
    band = re.search(r'<polygon points="(.*?)"', charts(page)["Loss"])[1]
    x, y = min((tuple(map(float, point.split(","))) for point in band.split()), key=lambda p: p[1])
    assert (x, y < 40) == (pytest.approx(62 + 374 * 0.7778, abs=2), True)
    assert "step 1,000,000 · training 300" in charts(page)["Throughput"]


def test_a_long_history_stays_small_and_even_and_keeps_its_peak():
    history = History()
    for second in range(3000):
        history.add(Sample(second, 0, 9 if second == 17 else 1, 0))
    times = [sample.seconds for sample in history.samples]
    assert (len(times), times[0], times[-1]) == (200, 0, 2999)
    assert max(map(int.__sub__, times[1:], times)) < 2 * 3000 / 200
    assert max(sample.ram for sample in history.samples) == 9


def test_a_report_is_written_over_no_other_kind_of_file(data):
    left_behind()
    before, done = data.read_bytes(), cli("report", "old", data)
    assert (done.returncode, data.read_bytes()) == (2, before)
    assert "must end in .html" in done.stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"report_to": "swanlab"}, "needs swanlab. Run: pip install swanlab"),
        ({"report_to": ["mlflow", "TensorBoard"]}, "Did you mean tensorboard?"),
        ({"report_to": "wandb,mlflow"}, "or a list such as"),
        ({"report_to": "wandb"}, "needs your W&B key"),
    ],
)
def test_a_tracker_that_cannot_work_is_refused_before_launch(job, settings, message, monkeypatch):
    monkeypatch.setenv("NETRC", "absent")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    with pytest.raises(InputError, match=re.escape(message)):
        jobsdk.launch(**job, trainer_args=settings)
    assert not Path("outputs").exists()


def test_a_container_is_left_to_install_its_tracker(job):
    boxed = Job(**job, backend="docker", trainer_args={"report_to": ["swanlab", "tensorboard"]})
    assert jobsdk.plan(boxed).fits
    assert trackers.missing_packages(boxed, {}) == ["swanlab"]
