import os
import subprocess
import zipfile
from pathlib import Path

import pytest

import jobsdk
from jobsdk import InputError, RunFailed
from jobsdk.planning.code import find_script
from shell import output_of

FILES = {
    "main.py": "",
    "lib/kept.py": "",
    "lib/.gitignore": "local.cfg\n",
    "lib/local.cfg": "",
    "local.cfg": "",
    ".gitignore": "*.ckpt\nruns/\n",
    "a.ckpt": "",
    "runs/log": "",
    ".env": "",
    "lib/.env.production": "",
    "__pycache__/main.pyc": "",
}


@pytest.mark.parametrize("in_repository", [True, False])
def test_source_dir_leaves_out_secrets_and_what_git_ignores(tmp_path, in_repository):
    folder = tmp_path / "project" / "my code"
    for name, content in (FILES | {"lib/above.tmp": ""} if in_repository else FILES).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    (folder / "settings").symlink_to(".env")
    if in_repository:
        (folder.parent / ".gitignore").write_text("*.tmp")
        subprocess.run(["git", "init", "-q", folder.parent], check=True)
        subprocess.run(["git", "-C", folder, "add", ".env", "main.py"], check=True)
    source, name = find_script("./main.py", folder)
    assert name == "main.py"
    assert set(source.files) == {
        "main.py",
        "lib/kept.py",
        "local.cfg",
        ".gitignore",
        "lib/.gitignore",
    }
    with pytest.raises(InputError, match="is not in source_dir"):
        find_script("../elsewhere.py", folder)


def test_code_with_a_token_in_it_or_past_the_limit_is_refused(tmp_path):
    Path("main.py").write_text(f"login('hf_{'a' * 34}')")
    with pytest.raises(InputError, match=r"main\.py looks like a secret"):
        find_script("main.py", tmp_path)
    os.truncate("main.py", 10**9)
    with pytest.raises(InputError, match=r"the limit is 500\.0 MB\. List files such as main\.py"):
        find_script("main.py", tmp_path)


def test_a_script_fails_with_its_own_error(job):
    Path("alone.py").write_text("import os\nprint(os.listdir())\nraise KeyError('no column')")
    run = jobsdk.launch(model=job["model"], data=job["data"], script="alone.py")
    with pytest.raises(RunFailed, match=r"alone\.py exited with code 1\. KeyError: 'no column'"):
        run.wait()
    assert "['alone.py']" in run.logs()


def test_a_scripts_requirements_go_into_the_job_and_not_the_users_environment():
    os.mkdir("code")
    with zipfile.ZipFile("code/extra-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("extra.py", "WORD = 'installed'")
        wheel.writestr(
            "extra-1.dist-info/METADATA", "Name: extra\nVersion: 1\nRequires-Dist: torch"
        )
        wheel.writestr("extra-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("extra-1.dist-info/RECORD", "")
    Path("code/requirements.txt").write_text("./extra-1-py3-none-any.whl")
    Path("code/main.py").write_text("import extra; print(extra.WORD)")
    run = jobsdk.launch(script="main.py", source_dir="code")
    run.wait()
    assert run.logs().endswith("installed\n")
    (packages,) = output_of(run).rglob(".site-packages")
    assert {path.name for path in packages.glob("*.dist-info")} == {"extra-1.dist-info"}
