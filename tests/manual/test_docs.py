"""The manual is checked against the code, and the commands that it shows are run."""

import os
import re
import runpy
import subprocess

import pytest

from rankwatch.settings.setting import declared
from rig import BIN, REPO, clean_env

PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]
references = runpy.run_path(str(REPO / "scripts" / "write_references.py"))


def blocks(page, *languages):
    pattern = rf"^```(?:{'|'.join(languages)})\n(.*?)^```"
    found = re.findall(pattern, page.read_text(), re.MULTILINE | re.DOTALL)
    return [re.sub(r"\\\n\s*", " ", block) for block in found]


def shown_commands(page):
    return [
        line[2:] for block in blocks(page, "console") for line in block.splitlines() if line.startswith("$ ")
    ]


@pytest.mark.parametrize("page", [page for page in PAGES if shown_commands(page)], ids=lambda page: page.name)
def test_the_commands_on_a_page_run(tmp_path, page):
    (tmp_path / "examples").symlink_to(REPO / "examples")
    env = clean_env(
        PATH=f"{BIN}:{os.environ['PATH']}", HOME=tmp_path, XDG_STATE_HOME=None, RANKWATCH_STRICT=1
    )
    for command in shown_commands(page):
        done = subprocess.run(["bash", "-c", command], env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == int(command.endswith("# exits 1")), f"{command}\n{done.stdout}{done.stderr}"
        assert "Traceback" not in done.stderr, done.stderr


@pytest.mark.parametrize("page", references["PARTS"])
def test_a_reference_page_matches_the_code(page):
    assert (REPO / "docs" / page).read_text() == references["rewritten"](page), "run `make references`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_only_commands_flags_and_settings_that_exist(page):
    """This also covers the commands that need a cluster or a backend, and so are not run."""
    flags = {
        " ".join(path): {"--help"}
        | {flag for each in command.params for flag in each.opts + each.secondary_opts}
        for path, command in references["leaf_commands"]()
    }
    for block in blocks(page, "console", "sh"):
        for words in re.findall(r"^(?:\$ )?(?:\w+=\S+ )*rankwatch (\w[^#|>&\n]*)", block, re.MULTILINE):
            (name,) = [name for name in flags if f"{words} ".startswith(f"{name} ")]
            assert set(re.findall(r"(?<= )--?[a-z][\w-]*", words.partition(" -- ")[0])) <= flags[name], words
    variables = {"RANKWATCH_CONFIG"} | {setting.variable for setting in declared().values()}
    assert set(re.findall(r"\bRANKWATCH_[A-Z_]*[A-Z]\b", page.read_text())) <= variables


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text()))

    assert listed == {page.name for page in PAGES[1:]}


def test_the_manual_stays_under_30000_words():
    """Words as `wc -w` counts them."""
    words = {page.name: len(page.read_text().split()) for page in PAGES}

    assert sum(words.values()) < 30_000, words
