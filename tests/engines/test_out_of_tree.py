"""The example backend in examples/, installed as a plugin is, healthy and broken."""

import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/acme-backend"
NARROW, STALE_PAGE, STALE_LENGTH, MISDECLARED, UNDECLARED = range(1, 6)
# The engine's seed chooses a mistake, so that one run has them all.
MISTAKES = f"""

_healthy, _declared = AcmeBuilder.__init__, AcmeBuilder.kvguard_geometry
del AcmeBuilder.kvguard_geometry

def _mistaken(self, spec, names, config, device):
    _healthy(self, spec, names, config, device)
    mistake, pages = config.model_config.seed, self.pages
    if mistake != {UNDECLARED}:
        self.kvguard_geometry = _declared
    if mistake == {NARROW}:
        pages.ids = pages.ids[:-1]
    elif mistake == {STALE_PAGE}:
        pages.tokens *= 2
    elif mistake == {STALE_LENGTH}:
        pages.longest -= 1
    elif mistake == {MISDECLARED}:
        self.kvguard_geometry = {{"pages.renamed": "pages"}}

AcmeBuilder.__init__ = _mistaken
"""
SUITE = """
[[matrix]]
backend = ["ACME_PAGE", "ACME_PAIGE"]
block_size = 16
length = "autofit:256"
workloads = ["decode-across-boundary", "full-length"]
"""
BROKEN = """
[[matrix]]
backend = "ACME_PAGE"
block_size = 16
length = "reduced:256"
eager = true
checks = "geometry"
engine = {{ seed = {} }}
"""


def test_a_plugins_backend_is_taken_by_name_and_held_to_what_it_declares(kvguard, pytester, monkeypatch):
    site = pytester.path / "site"
    install = ["uv", "pip", "install", "--quiet", "--no-config", "--python", sys.executable]
    subprocess.run([*install, "--target", site, EXAMPLE], check=True)
    with (site / "acme_attention/backend.py").open("a") as file:
        file.write(MISTAKES)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    pytester.makefile(".toml", suite=SUITE + "".join(map(BROKEN.format, range(NARROW, UNDECLARED + 1))))

    ran = kvguard("--kvguard-suite=suite.toml")
    healthy, misspelt, *broken, misdeclared, undeclared = ran.cases.values()
    assert (healthy["outcome"], healthy["resolved"]["backend"]) == ("passed", "ACME_PAGE"), ran.text
    assert (healthy["findings"], healthy["coverage"]["waived"]) == ([], [])
    assert misspelt["outcome"] == misdeclared["outcome"] == "error"
    assert "or ACME_PAGE" in misspelt["reason"]
    assert "names 'pages.renamed', which the builder does not have" in misdeclared["reason"]
    is_noted = [
        any("does not know AcmeBuilder" in note for note in each["notes"]) for each in (healthy, undeclared)
    ]
    assert is_noted == [False, True]

    expected = [
        ("buffers-cover-batch", "builder.pages.ids"),
        ("block-size-agrees", "builder.pages.tokens"),
        ("length-agrees", "builder.pages.longest"),
    ]
    for case, (rule, place) in zip(broken, expected, strict=True):
        assert case["outcome"] == "failed", ran.text
        assert [each["rule"] for each in case["findings"] if place in each["message"]] == [rule]
        assert str(site) in case["rerun"].partition(" pytest ")[0]
