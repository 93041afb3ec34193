"""The edits that the mutation benchmark makes."""

import ast
import dataclasses
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from editing import harmless, mutants, order, score
from editing.campaign import Campaign
from editing.copies import CRASHED, FOUND, SURVIVED, UNREACHED, Ending

SOURCE = """\
def blocks_for(tokens, size, table):
    \"\"\"Größe first, so that bytes and characters part.\"\"\"
    assert size > 0
    count = (tokens + size - 1) // size
    if tokens < 0:
        raise ValueError(f"{tokens - 1}")
    logger.debug("%d", count + 1)
    table.extend(
        [0] * count
    )
    if count <= len(table) and size:
        last = min(count, 9)
    else:
        last = -1
    return last, table[:count]
""".encode()
MUTANTS = mutants.of_file("pool.py", SOURCE)


def call(source, tokens, size):
    scope = {"logger": type("Quiet", (), {"debug": staticmethod(lambda *_: None)})}
    exec(source, scope)
    return scope["blocks_for"](tokens, size, [])


def test_each_kind_is_made_and_what_only_asserts_raises_or_logs_is_left_alone():
    assert {mutant.kind for mutant in MUTANTS} == set(mutants.KINDS)
    assert {mutant.line for mutant in MUTANTS} == {4, 8, 11, 12, 15}


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.id)
def test_a_mutant_is_other_code_with_the_same_numbering(mutant):
    edited = mutant.applied_to(SOURCE)
    assert ast.dump(ast.parse(edited)) != ast.dump(ast.parse(SOURCE))
    assert edited.count(b"\n") == SOURCE.count(b"\n")
    assert edited.splitlines()[: mutant.line - 1] == SOURCE.splitlines()[: mutant.line - 1]


@given(st.integers(0, 500), st.integers(1, 64))
def test_a_harmless_rewrite_changes_the_text_and_no_result(tokens, size):
    rewritten = harmless.rewritten(SOURCE)
    assert b"count" not in rewritten
    assert call(rewritten, tokens, size) == call(SOURCE, tokens, size)


def test_only_a_label_takes_a_survivor_out_of_the_score(tmp_path, monkeypatch):
    outcomes = [FOUND, FOUND, CRASHED, SURVIVED, SURVIVED, UNREACHED]
    monkeypatch.setattr(score, "LABELS", tmp_path / "labels.toml")
    score.LABELS.write_text(f'{MUTANTS[3].id} = "It is equivalent."')
    text = score.table({mutant: Ending(outcome) for mutant, outcome in zip(MUTANTS, outcomes, strict=False)})
    assert all(share in text for share in ("3 of 4 (75.0%)", "2 of 3 (66.7%)", "3 of 5 (60.0%)"))
    assert (MUTANTS[3].id in text, MUTANTS[4].id in text) == (False, True)


def test_a_mutant_first_meets_the_quickest_case_that_runs_most_of_its_function():
    reaching = {1: {"a", "b", "c"}, 2: {"a", "b"}, 10: {"c"}, 11: {"c"}}
    seconds = {"a": 9, "b": 5, "c": 1}
    assert order.most_thorough_first("abc", reaching, range(1, 5), seconds) == ["b", "a", "c"]


def test_several_mutants_of_a_file_are_made_at_once(tmp_path):
    (tmp_path / "pool.py").write_bytes(SOURCE)
    first, last = (next(mutant for mutant in MUTANTS if mutant.line == line) for line in (4, 12))
    lines = mutants.applied([first, last], tmp_path)["pool.py"].splitlines()
    assert (lines[3], lines[11]) == tuple(
        each.applied_to(SOURCE).splitlines()[each.line - 1] for each in (first, last)
    )


CASES = "abcde"
SOME_CASES = st.sets(st.sampled_from(CASES))


@given(st.lists(st.tuples(SOME_CASES, SOME_CASES, st.integers(0, 5)), max_size=len(MUTANTS)), st.booleans())
def test_mutants_tried_together_end_as_each_would_alone(tmp_path_factory, fates, do_pairs_clash):
    reaching, fatal = {}, {}
    for mutant, (cases, red, function) in zip(MUTANTS, fates, strict=False):
        mutant = dataclasses.replace(mutant, function_lines=range(function, function + 1))
        reaching[mutant], fatal[mutant] = sorted(cases), cases & red

    def run(edited, cases):
        for index, case in enumerate(cases):
            if any(case in fatal[mutant] for mutant in edited) or (do_pairs_clash and len(edited) == 2):
                return Ending(FOUND, list(cases[:index]), case)
        return Ending(SURVIVED, list(cases))

    log = tmp_path_factory.mktemp("campaign") / "runs.jsonl"
    for runner in (run, None):  # a second campaign has nothing left to run
        campaign = Campaign(reaching, runner, log)
        for mutant in reaching:
            campaign.try_alone(mutant)
        campaign.try_together(CASES)
        assert campaign.endings().keys() == reaching.keys()
        for mutant, ending in campaign.endings().items():
            assert ending.outcome == (FOUND if fatal[mutant] else SURVIVED if reaching[mutant] else UNREACHED)
