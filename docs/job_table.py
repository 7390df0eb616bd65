"""Write the table in job.md from `Job`'s own fields: `make docs`."""

import json
import re
from pathlib import Path

from pydantic.fields import FieldInfo

from jobsdk import Job

PAGE = Path(__file__).with_name("job.md")


def default_of(name: str, field: FieldInfo) -> str:
    if name in ("model", "data"):
        return "required, but not by a script"
    if field.default in (None, "", {}, ()):
        return ""
    return f"""`{json.dumps(field.default).strip('"')}`"""


def renewed() -> str:
    rows = "".join(
        f"| `{name}` | {default_of(name, field)} | {' '.join(str(field.description).split())} |\n"
        for name, field in Job.model_fields.items()
    )
    head = "| Setting | Default | Meaning |\n|---|---|---|\n"
    return re.sub(rf"{re.escape(head)}(\|.*\n)*", lambda _: head + rows, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(renewed())
