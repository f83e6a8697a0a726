import re

import pytest

from protocol.config import Config
from tests.docs.pages import PAGES, ROOT, name_of, prose


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(file, anchor):
    return file.exists() and (not anchor or anchor in anchors(file))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_resolves(page):
    assert [link for link in links(page) if not resolves(*link)] == []


def test_the_readme_leads_to_every_page():
    readme, *others = (page.resolve() for page in PAGES)
    assert set(others) - {file for file, _ in links(readme)} == set()


def test_the_pages_that_the_code_names_exist():
    files = [*ROOT.glob("*.yaml"), *ROOT.glob("[a-z]*/**/*.py")]
    pattern = re.compile(r"(?<![\w/])(docs/[\w/-]+\.(?:md|svg))(?:#([\w-]+))?")
    named = {found for file in files for found in pattern.findall(file.read_text())}
    assert named
    assert [path for path, anchor in named if not resolves(ROOT / path, anchor)] == []


def test_every_setting_is_described():
    page = (ROOT / "docs/reference/settings.md").read_text()
    assert set(Config.__struct_fields__) - set(re.findall(r"`(\w+)`", page)) == set()
