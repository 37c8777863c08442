"""The README and the manual: each example runs, each signature is the real one, and each link leads somewhere."""

import inspect
import re
from pathlib import Path

import pytest
from support.backends import GPU, runs_v3
from support.ring_ranks import LOOPBACK

import flashtrio

ROOT = Path(__file__).parents[2]
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text("utf-8") for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
}
NEED_HOPPER = ("docs/fp8.md",)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[runs_v3] * (page in NEED_HOPPER)) for page in sorted(PAGES) if blocks(page, "python")],
)
def test_the_examples_run(page, request, monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    if page in NEED_HOPPER:
        request.getfixturevalue("hopper")
    names = {"__name__": "example"}
    for code in blocks(page, "python"):
        exec(compile(code.replace('"cuda"', '"cpu"') if page in NEED_HOPPER and not GPU else code, page, "exec"), names)


def test_the_signatures_are_the_real_ones():
    written = [" ".join(text.split()) for page in PAGES for text in blocks(page, "text")]
    for name in (
        "attention",
        "attention_varlen",
        "attention_with_kvcache",
        "quantize_fp8",
        "attention_fp8",
        "ring_attention",
    ):
        parameters = inspect.signature(getattr(flashtrio, name)).parameters.values()
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        assert any(f"{name}{bare}" in text for text in written), f"{name}{bare}"


@pytest.mark.parametrize("page", sorted(PAGES))
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor
