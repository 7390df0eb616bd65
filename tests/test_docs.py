"""The docs and notebooks say what the product does."""

import ast
import html
import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import transformers
from typer.testing import CliRunner

import jobsdk
import notebooks
from jobsdk.cli import app
from jobsdk.jobfile import as_job
from shell import ROOT, require_mounts, small_disk

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


MISTRAL = "mistralai/Mistral-7B-Instruct-v0.2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_page_of_settings_is_what_make_docs_writes():
    generator = runpy.run_path(ROOT / "docs" / "job_table.py")
    assert "| `batch_size` | `8` |" in generator["renewed"]()
    assert generator["PAGE"].read_text() == generator["renewed"](), "Run: make docs"


def test_the_page_of_errors_quotes_real_messages():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "jobsdk").rglob("*.py"))
    texts = "\n".join(
        str(node.value) for tree in trees for node in ast.walk(tree) if type(node) is ast.Constant
    )
    cells = re.findall(r"(?m)^\| (`.*?`) \|", (ROOT / "docs" / "errors.md").read_text())
    quoted = re.findall("`(.*?)`", "".join(cells))
    assert quoted
    assert [words for words in quoted if words not in texts] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_job_files_load(page):
    text = page.read_text()
    links = re.findall(r"\]\((?!https:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    for example in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL):
        Path("job.yaml").write_text(example)
        job = as_job("job.yaml", {})
        assert job.model or job.script


def test_the_callers_policy_has_every_call_that_the_client_makes():
    page = (ROOT / "docs" / "aws.md").read_text()
    policies = [json.loads(text) for text in re.findall(r"```json\n(.*?)```", page, re.DOTALL)]
    allowed = {action for statement in policies[0]["Statement"] for action in statement["Action"]}
    source = "".join(path.read_text() for path in (ROOT / "jobsdk").rglob("*.py"))
    calls = re.findall(r'\.(?:call|pages)\(\s*"([\w-]+)",\s*"(\w+)"', source)
    actions = {f"{s.replace('-', '')}:{name.title().replace('_', '')}" for s, name in calls}
    # The first needs no permission, and the others need s3:ListBucket.
    assert actions - allowed == {"sts:GetCallerIdentity", "s3:HeadBucket", "s3:ListObjectsV2"}


def test_the_examples_run(aws, model, cloud_job, monkeypatch, subtests):
    """A model's name is a folder with a tiny one. Only the README's Python trains: `submit` is a
    dry run, and RUN is a job that has ended."""
    require_mounts()
    monkeypatch.setenv("JOBSDK_ROLE", aws.role)
    chats = cloud_job["data"].read_bytes()
    for bucket in ("bucket", "my-bucket"):
        aws.put(dict.fromkeys(("chat.jsonl", "train/a.jsonl", "test/a.jsonl"), chats), bucket)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(model("llama"))
    arguments = transformers.TrainingArguments("trained", use_cpu=True)
    given = {"jobsdk": jobsdk, "transformers": transformers, "Trainer": transformers.Trainer}
    given |= {"model": tuned, "arguments": arguments, "args": arguments}
    given |= {"rows": [{"input_ids": [1, 2]}], "role": aws.role}
    for page in PAGES:
        text, folder = page.read_text(), cloud_job["data"].parent / page.stem
        shutil.copytree(ROOT / "examples", folder / "examples")
        monkeypatch.chdir(folder)
        for name in (MISTRAL, SMOL, "acme/base", "OWNER/NAME", *re.findall("out/model", text)):
            shutil.copytree(model("llama"), name, dirs_exist_ok=True)
        shutil.copytree("examples/own_script/code", "code")
        Path("chat.jsonl").write_bytes(chats)
        Path("job.yaml").write_text("model: acme/base\ndata: chat.jsonl")
        Path("params.json").write_text('{"epochs": "1", "peft": "true", "chat_template": "none"}')
        with subtests.test(page.name):
            run_examples(text, dict(given), aws, cloud_job, trains=page.name == "README.md")


def run_examples(page, given, aws, settings, *, trains):
    for language, text in re.findall(r"(?s)```(\w+)\n(.*?)```", page):
        aws.runs_jobs = trains
        if language == "yaml":
            Path("job.yaml").write_text(text)
        elif language == "python" and "sagemaker.huggingface" not in text:
            exec(text if trains else text.replace(".wait()", ".status()"), given)
        aws.runs_jobs = False
        for line in re.findall(r"(?m)^jobsdk (.*)", text.replace("\\\n", "")):
            command, _, file = line.partition(" > ")
            words = shlex.split(command, comments=True)
            if "RUN" in words:
                words[words.index("RUN")] = ended_run(aws, settings, words[0])
            words += {"submit": ["--dry-run"], "resume": ["--detach"]}.get(words[0], [])
            done = CliRunner().invoke(app, words, input="a token\n", catch_exceptions=False)
            assert done.exit_code == 0, f"{line}\n{done.output}"
            if file:
                Path(file).write_text(done.stdout)


def ended_run(aws, settings, command):
    run = jobsdk.launch(**settings)
    aws.jobs[run.id].end("Completed" if command == "download" else "Stopped")
    aws.put({f"jobsdk/runs/{run.id}/output/model/config.json": b"{}"}, aws.BUCKET)
    return run.id


def test_the_quick_start_notebook(model):
    assert "step 30/30" in notebooks.execute("quickstart", {SMOL: str(model("llama"))})


def test_the_xlmr_notebook_on_a_small_disk(model):
    Path("notebooks").mkdir()
    changes = {"FacebookAI/xlm-roberta-base": str(model("xlm-roberta")), "epochs=20": "epochs=2"}
    shown = notebooks.execute("xlmr_small_disk", changes, small_disk(Path("notebooks/xlmr"), "4m"))
    assert ">4.2 MB</td>" in shown
    assert 'aria-label="F1"' in shown
    assert 'pipeline("token-classification", model=folder' in html.unescape(shown)
