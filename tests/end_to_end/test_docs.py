"""The manual agrees with the code, and its links lead somewhere."""

import ast
import re
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest

from docs.generate_recipes import PAGE, generated_page
from examples.my_rewards import steady

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@every_page
def test_relative_links_and_their_anchors_resolve(page):
    links = re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(link, page)] == []


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert [page.name for page in others if f"(docs/{page.name})" not in prose(readme)] == []


def test_python_snippets_import_only_names_that_exist():
    blocks = [block for page in PAGES for block in CODE_BLOCK.findall(page.read_text("utf-8"))]
    trees = [ast.parse(code) for language, code in blocks if language == "python"]
    imports = [node for tree in trees for node in tree.body if isinstance(node, ast.ImportFrom)]
    ours = [node for node in imports if node.module.startswith("labinstruct")]
    assert ours
    for node in ours:
        for alias in node.names:
            resolve_name(f"{node.module}:{alias.name}")


def test_the_reference_of_recipe_keys_is_up_to_date():
    assert PAGE.read_text("utf-8") == generated_page(), "Run `make docs`."


def test_the_example_term_punishes_a_moving_background_but_not_work_on_the_bench():
    still = np.zeros((2, 16, 32, 3), np.uint8)
    working, moving = still.copy(), still.copy()
    working[1, 8:] = 255
    moving[1] = 255
    assert [steady(None, video, []) for video in (still, working, moving)] == [1, 1, 0.5]
