"""Two of vLLM's open bugs and some new ones, from a red case to a script for upstream."""

import ast

import checkouts
import pytest

MOST_LINES = 49
# Each is a file, a text in it, what takes its place, and what the script must print.
EDITS = {
    "narrow-table": (
        "vllm/v1/worker/gpu/model_runner.py",
        "g.block_table_width(self.vllm_config, block_table_max_model_len)",
        "g.block_table_width(self.vllm_config, block_table_max_model_len) - 8",
        "WRONG: ",
    ),
    "crash-on-a-hit": (
        "vllm/v1/core/block_pool.py",
        "            if block.ref_cnt == 0:\n                self.free_block_queue.remove(block)\n",
        "            if block.ref_cnt == 0:\n                self.free_block_queue.remove(block.block_id)\n",
        "AttributeError",
    ),
}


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


@pytest.mark.parametrize("core", ["shared", "separate"])
@pytest.mark.parametrize("edit", EDITS)
def test_a_wrong_size_or_a_crash_shows_in_its_checkout_and_not_in_the_release(
    kvguard, command, pytester, edit, core
):
    file, old, new, shown = EDITS[edit]
    fork = checkouts.whole(pytester.path / "fork")
    fork.replace(file, old, new)
    case = f'[[matrix]]\nblock_size = 16\nlength = "reduced:300"\ncore = "{core}"\nworkloads = "prefix-hits"'
    ran = kvguard(f"--kvguard-suite={pytester.makefile('.toml', case)}", f"--kvguard-vllm={fork.root}")
    assert ran.status == 1, ran.text
    made = command("reproduce", ran.folder, "--output", "upstream", "--vllm", fork.root)
    print(made.stdout)
    assert (made.returncode, shown in made.stdout.rpartition("\n\nWrote")[0].splitlines()[-1]) == (0, True)
    healthy = command("run", "upstream/reproduce.py")
    assert healthy.returncode == 0, healthy.stdout
