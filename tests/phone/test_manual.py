"""The commands that open the manual's pages, on the tiny model and the stand-in phone, and the manual's links."""

import re
import shlex
import shutil

import pytest

from execubench.environments import graders_environment
from tests.support import MEDIA, ROOT, copy_of_tiny
from tests.support.other_models import with_other_weights

# In the order in which a user could run them, each with words that the page shows too, and its exit code.
PAGES = {
    "measure": ("first token, ms", 0),
    "phone": ("These figures are no phone's", 0),
    "choose": ("missed: ", 0),
    "guard": ("Regressed: model on host", 3),
    "fit": ("Galaxy A56", 0),
    "slow": ("no delegate took", 0),
    "right": ("kl_nats", 0),
    "last": ("speed kept", 0),
    "see": ("encoder, ms", 0),
    "campaign": ("total, with shared scores", 0),
    "publish": ("`execubench verify results` checks them", 0),
}
# The tests' machine is too busy for a verdict on time.
SHORTENED = {"guard": ["--looks", "4"], "last": ["--minutes", "0.1"]}
DOCUMENTS = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(file for folder in ("deployments", "docs", "execubench") for file in (ROOT / folder).rglob("*.md")),
]


@pytest.fixture(scope="session")
def graders():
    """Built before the test enters a namespace with no network. The default plan needs them."""
    return graders_environment()


@pytest.mark.usefixtures("graders", "phone")
def test_each_tasks_first_command_does_what_its_page_shows(phone_cli):
    assert {page.stem for page in (ROOT / "docs/tasks").iterdir()} == PAGES.keys()
    for name in ("model", "fp32", "old/model"):
        copy_of_tiny((phone_cli.folder / name).parent, name.rpartition("/")[2])
    copy_of_tiny(phone_cli.folder, "8da8w", lambda data: data + bytes(16))
    copy_of_tiny(phone_cli.folder, "8da4w", with_other_weights)
    copy_of_tiny(phone_cli.folder / "new", "model", with_other_weights)
    shutil.copytree(MEDIA / "smolvlm", phone_cli.folder / "smolvlm")
    for name, (words, code) in PAGES.items():
        page = (ROOT / f"docs/tasks/{name}.md").read_text()
        for text, file in re.findall(r"(?s)```yaml\n(# (\S+)\n.*?)```", page):
            (phone_cli.folder / file).write_text(text)
        command, shown = re.match(r"(?s)# [^\n]+\n\n```console\n\$ execubench ([^\n]+)\n(.*?)```", page).groups()
        assert words in phone_cli(*shlex.split(command), *SHORTENED.get(name, ()), code=code).stdout, name
        assert words in " ".join(shown.split()), name


def anchors_in(file):
    headings = re.findall(r"(?m)^#+ (.+)", file.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for document in DOCUMENTS:
        for path, anchor in re.findall(r"]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", document.read_text()):
            target = document.parent / path if path else document
            if not target.exists() or (anchor and anchor not in anchors_in(target)):
                broken.append(f"{document.name}: {path}#{anchor}")
    assert broken == []
