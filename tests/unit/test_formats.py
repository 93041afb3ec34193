"""Files as each release stored them. Never edit a sample: add one for each new schema or field."""

import json
from pathlib import Path

import pytest

from pytest_kvguard.accuracy.baseline import Baseline
from pytest_kvguard.checks.selection import Pick
from pytest_kvguard.fuzz.corpus import Entry
from pytest_kvguard.fuzz.finds import Find
from pytest_kvguard.report.record import Report
from pytest_kvguard.support import files

SAMPLES = Path(__file__).parents[1] / "formats"
FORMATS = {"report": Report, "baseline": Baseline, "corpus": Entry, "find": Find, "pick": Pick}


def holds(loaded, stored):
    if isinstance(stored, dict):
        return all(key in loaded and holds(loaded[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(loaded) == len(stored) and all(map(holds, loaded, stored))
    return loaded == stored


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.json")), ids=lambda path: path.stem)
def test_a_stored_file_opens_whole(path):
    loaded = files.parse(FORMATS[path.stem.partition("-")[0]], files.read_text(path), path)
    assert holds(json.loads(loaded.model_dump_json(by_alias=True)), json.loads(path.read_text()))
