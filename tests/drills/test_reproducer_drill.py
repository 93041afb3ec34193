"""Two of vLLM's open bugs, from a red case to a script for upstream."""

import ast

import pytest

MOST_LINES = 49


@pytest.mark.parametrize("test", ["43569_preempted_mid_prefill", "43569_preempted_while_decoding", "42125"])
def test_a_reproducer_is_short_stands_alone_and_shows_its_bug(kvguard, command, pytester, test):
    ran = kvguard("--kvguard-suite=regressions", "-k", test, "--runxfail")
    assert ran.status == 1, ran.text
    made = command("reproduce", ran.folder, "--output", "upstream")
    assert made.returncode == 0, made.stdout

    script = pytester.path / "upstream/reproduce.py"
    source = script.read_text()
    print(made.stdout, source, sep="\n")
    assert len(source.splitlines()) <= MOST_LINES
    assert "kvguard" not in source
    assert source.strip() in script.with_name("report.md").read_text()
    assert sorted(path.name for path in script.parent.iterdir()) == ["find.json", "report.md", "reproduce.py"]
    shown = command("run", script)
    assert (shown.returncode, "\nWRONG: " in shown.stdout) == (1, True), shown.stdout

    # Both bugs need the prefix cache. A script that is wrong without it shows only its own mistake.
    tree = ast.parse(source)
    (engine,) = (node for node in ast.walk(tree) if getattr(getattr(node, "func", None), "id", "") == "LLM")
    engine.keywords = [each for each in engine.keywords if each.arg != "enable_prefix_caching"]
    engine.keywords.append(ast.keyword("enable_prefix_caching", ast.Constant(False)))
    script.write_text(ast.unparse(tree))
    healthy = command("run", script)
    assert (healthy.returncode, "WRONG: " in healthy.stdout) == (0, False), healthy.stdout
