"""The docs and notebooks say what the product does."""

import json
import re
import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from jobsdk import Job
from jobsdk.jobfile import as_job
from shell import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_page_of_settings_has_each_one_as_job_describes_it():
    page = (ROOT / "docs" / "job.md").read_text()
    listed = dict(re.findall(r"^\| `(\w+)` \| [^|]* \| (.+) \|$", page, re.MULTILINE))
    assert listed == {name: field.description for name, field in Job.model_fields.items()}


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


def test_the_quick_start_runs_and_shows_one_live_line(model):
    shutil.copytree(ROOT / "examples", "examples")
    Path("notebooks").mkdir()
    notebook = nbformat.read(ROOT / "notebooks" / "quickstart.ipynb", as_version=4)
    for cell in notebook.cells:
        cell.source = cell.source.replace(
            "HuggingFaceTB/SmolLM2-135M-Instruct", str(model("llama"))
        )
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": "notebooks"}}).execute()
    shown = "".join(output.get("text", "") for output in notebook.cells[3].outputs)
    assert "\rcompleted  step 30/30" in shown
    assert shown.count("\n") < 10
    assert notebook.cells[-1].outputs[-1].output_type == "execute_result"
