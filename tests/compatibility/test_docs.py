"""The examples in the documentation run unchanged, and its relative links resolve."""

import re

import pytest
from support.oracle import REPOSITORY_ROOT, run_query

pytestmark = pytest.mark.usefixtures("working_directory")
PAGES = [
    *(REPOSITORY_ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")),
    *sorted(REPOSITORY_ROOT.glob("docs/*.md")),
]


def collect_code_blocks(language):
    """Return a pytest parameter for each fenced code block in `language` on any of `PAGES`."""
    parameters = []
    for page in PAGES:
        code_blocks = re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
        parameters += [
            pytest.param(code, id=f"{page.stem}-{index}") for index, code in enumerate(code_blocks)
        ]
    return parameters


def list_heading_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("code", collect_code_blocks("python"))
def test_python_example_runs(code):
    assert "assert" in code, "A Python example must assert its result."
    exec(code, {"__name__": "example"})


@pytest.mark.parametrize("sql", collect_code_blocks("sql"))
def test_sql_example_returns_rows(sql):
    assert run_query(sql).num_rows


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            assert anchor in list_heading_anchors(path)


def test_test_paths_in_the_contributing_guide_exist():
    """The guide names them in commands and inline code, which are not links. `NAME` is a placeholder."""
    paths = re.findall(r"\btests/[\w/.]*[\w/]", (REPOSITORY_ROOT / "CONTRIBUTING.md").read_text())
    assert paths
    assert [path for path in paths if "NAME" not in path and not (REPOSITORY_ROOT / path).exists()] == []
