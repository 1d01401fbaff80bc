"""The README's examples, as they are written there."""

import re
import shlex
import subprocess
import sys

import openai
import pytest

from scripts import peer_chart
from tests.support.harness import PHOTOS, ROOT
from tests.support.serving import media, user

BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)
LINES = [line for language, code in BLOCKS if language == "sh" for line in code.splitlines()]
COMMANDS = {line.split()[2]: line for line in LINES}

pytestmark = pytest.mark.hub


def test_every_example_is_run_here():
    assert len(LINES) == len(COMMANDS) and COMMANDS.keys() == {"ask", "serve", "test"}
    assert [language for language, _ in BLOCKS if language != "sh"] == ["python"]
    assert COMMANDS["test"] in (ROOT / ".ci/run").read_text().splitlines()


def test_ask():
    words = shlex.split(COMMANDS["ask"], comments=True)
    done = subprocess.run(
        [*words, "--device", "cpu"], cwd=ROOT, capture_output=True, text=True, timeout=600, check=True
    )
    assert done.stdout.strip() == COMMANDS["ask"].partition("# ")[2] and "low detail" in done.stderr


@pytest.mark.slow
def test_the_library():
    answer = subprocess.check_output([sys.executable, "-c", dict(BLOCKS)["python"]], cwd=ROOT, text=True, timeout=600)
    assert "coffee" in answer.lower()


@pytest.mark.slow
def test_serve():
    words, photo = shlex.split(COMMANDS["serve"]), media((PHOTOS / "coffee.jpg").read_bytes())
    photo["image_url"]["detail"] = "low"
    with subprocess.Popen([*words, "--port", "0"], cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            with openai.OpenAI(base_url=f"{server.stdout.readline().split()[-1]}/v1", api_key="none") as client:
                messages = [user(photo, "What is this?")]
                reply = client.chat.completions.create(model=words[-1], messages=messages, temperature=0, max_tokens=16)
        finally:
            server.terminate()
    assert "coffee" in reply.choices[0].message.content.lower() and server.returncode == 0


def test_the_chart_shows_the_benchmarks_table():
    assert (ROOT / "docs/peer.svg").read_text().strip() == peer_chart.chart()


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], path
