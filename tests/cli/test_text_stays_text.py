"""A name from a user or a server never drives the terminal, and never becomes markup."""

import logging

import pytest
from markdown_it import MarkdownIt

from labinstruct.progress import logging_to_console

ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b31m\r\u202e"
MARKUP = "a`b``c [link](page) <img src=x>\n```\n# heading`"


def is_plain(text):
    return text.replace("\n", "").isprintable()


@pytest.mark.parametrize("flags", [[], ["--debug"]])
def test_an_error_message(cli, tmp_path, flags):
    result = cli("frames", tmp_path / f"red{ESCAPES}.mp4", "--out", tmp_path / "out", *flags)
    assert result.status == 2
    assert "red" in result.err
    assert is_plain(result.err)


def test_a_log_message_keeps_its_lines(capsys):
    with logging_to_console():
        logging.getLogger("labinstruct.judge").warning(f"first{ESCAPES}\n第二 µL")
    first, second = capsys.readouterr().err.splitlines()
    assert is_plain(first)
    assert second == "第二 µL"


@pytest.mark.thorough
def test_the_model_card(cli, train, run, tmp_path):
    trained = train("--judge.model", ESCAPES + MARKUP)
    assert is_plain(trained.out + trained.err)
    assert cli("export", run.path, "--out", tmp_path / "adapter").status == 0
    card = (tmp_path / "adapter" / "README.md").read_text()
    assert is_plain(card)
    spans = [span for block in MarkdownIt().parse(card) for span in block.children or ()]
    assert not {"link_open", "html_inline"} & {span.type for span in spans}
    code = [span.content for span in spans if span.type == "code_inline"]
    assert any(text.endswith(MARKUP.replace("\n", " ")) for text in code)
