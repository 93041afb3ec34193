"""The edits that the mutation benchmark makes."""

import ast
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from editing import harmless, mutants, order, score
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


def test_a_mutant_first_meets_the_cases_that_take_other_ways_through_its_function():
    reaching = {
        1: {"a", "b", "c", "d"},
        2: {"a", "b"},
        3: {"d"},
        10: {"b", "c"},
        11: {"c"},
        12: {"elsewhere"},
    }
    assert order.most_different_first("abcd", reaching, range(1, 5)) == ["b", "d", "c", "a"]
