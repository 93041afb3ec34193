"""What became of a `vllm serve` line's arguments, in the words that the terminal and the pages share."""

from pytest_kvguard.domain.deployment import Deployment

_LONGEST_VALUE = 200


def title(deployment: Deployment) -> str:
    checked = deployment.table.get("model")
    return f"vllm serve {deployment.model}" + ("" if checked == deployment.model else f", on {checked}")


def rows(deployment: Deployment) -> list[tuple[str, str]]:
    """Each with its fate. Arguments that are ignored for one reason share a row."""
    found: list[tuple[str, str]] = []
    for fate in ("kept", "scaled"):
        found += [
            (fate, f"{each.name} {_brief(each.note)}") for each in deployment.decisions if each.fate == fate
        ]
    ignored: dict[str, list[str]] = {}
    for each in deployment.decisions:
        if each.fate == "ignored":
            ignored.setdefault(each.note, []).append(each.name)
    found += [("ignored", f"{', '.join(names)}: {reason}") for reason, names in ignored.items()]
    found += [("gap", f"{each.name}: {each.note}") for each in deployment.decisions if each.fate == "gap"]
    if deployment.unjudged:
        found.append(
            ("note", f"vLLM could not judge the line at its real sizes: {_brief(deployment.unjudged)}")
        )
    return found


def _brief(note: str) -> str:
    half = _LONGEST_VALUE // 2
    return note if len(note) <= _LONGEST_VALUE else f"{note[:half]} ... {note[-half:]}"
