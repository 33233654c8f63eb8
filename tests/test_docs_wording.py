"""The commands and messages that the manual quotes are the program's own."""

import ast
import re
import shlex

import pytest
import typer

from orchestrator.cli.main import app
from tests.support.manual import PAGES, ROOT, blocks

PROGRAM = typer.main.get_command(app)
# At the start of a command, perhaps after variables, and up to whatever ends it.
IN_A_SHELL = re.compile(r"(?:^|\$\(|&& |: )(?:\w+=\S+ )*orchestrator ([^#&|>)\n]+)", re.MULTILINE)


def command_of(line):
    """The command that a line names, and its arguments."""
    command, words = PROGRAM, shlex.split(line)
    while words and hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    return command, words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_parse(page):
    for sample in blocks(page, "sh"):
        for line in IN_A_SHELL.findall(sample.replace("\\\n", " ")):
            command, words = command_of(line)
            command.make_context(command.name, words)
    # In a sentence, arguments may be left out or stand for a value.
    for line in re.findall(r"`orchestrator\s+([a-z][^`]*)`", page.read_text()):
        command, words = command_of(line)
        command.make_parser(command.context_class(command)).parse_args(words)


def test_the_list_of_commands_is_whole_and_has_only_real_options():
    rows = re.findall(r"^\| (`[a-z].*?) \| (.*) \|$", commands_table(), re.MULTILINE)
    named = set()
    for usages, meaning in rows:
        commands = [command_of(usage)[0] for usage in re.findall("`(.*?)`", usages)]
        options = {name for command in commands for param in command.params for name in param.opts}
        assert set(re.findall(r"--[a-z-]+", usages + meaning)) <= options, usages
        named |= {command.name for command in commands}
    assert named == {*PROGRAM.commands, *PROGRAM.commands["keys"].commands} - {"keys"}


def commands_table():
    page = (ROOT / "docs/commands.md").read_text()
    return page.partition("| Command | What it does |")[2].partition("\n\n")[0]


def test_troubleshooting_quotes_real_messages():
    texts = [path.read_text().replace("''", "'") for path in ROOT.glob("migrations/sql/*/*.sql")]
    for path in ROOT.glob("orchestrator/**/*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        texts += [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
    source = "\n".join(texts)
    page = (ROOT / "docs/troubleshooting.md").read_text().partition("\n## ")[2]
    messages = re.findall(r"^\| `(.*?)` \|", page, re.MULTILINE)
    pieces = [piece.strip() for message in messages for piece in message.split("…")]
    assert messages
    assert [piece for piece in pieces if piece not in source] == []
