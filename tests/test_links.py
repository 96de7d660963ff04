"""The docs link only to files and headings that exist, and the code names only pages that exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """GitHub makes an anchor from a heading by dropping its punctuation and joining its words with hyphens."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    assert [link for link in relative_links(page) if not resolves(link, page)] == []


def test_the_readme_links_to_every_page():
    readme, *pages = PAGES
    assert pages
    assert set(pages) - {ROOT / link for link in relative_links(readme)} == set()


def test_every_page_that_the_code_names_exists():
    named = {
        link
        for folder in ("src", "benchmarks", "scripts")
        for file in (ROOT / folder).rglob("*.py")
        for link in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text(encoding="utf-8"))
    }
    assert named
    assert [link for link in sorted(named) if not resolves(link, ROOT / "README.md")] == []
