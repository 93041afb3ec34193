"""The names of what a case can cover, as reports show them and waivers give them."""


def workload(name: str) -> str:
    return f"workload:{name}"


def group(index: int, check: str) -> str:
    """One KV group under one check."""
    return f"group:{index}:{check}"


def axis(name: str) -> str:
    return f"axis:{name}"


def feature(name: str) -> str:
    return f"feature:{name}"


def check(name: str) -> str:
    return f"check:{name}"


def kind_of(subject: str) -> str:
    return subject.partition(":")[0]


def name_of(subject: str) -> str:
    """`preemption` for `workload:preemption`."""
    return subject.partition(":")[2]


def is_group_under(subject: str, check: str) -> bool:
    return kind_of(subject) == "group" and subject.endswith(f":{check}")


def whole(subject: str) -> str:
    """`group:1` for `group:1:ledger`. Waiving the whole waives each part."""
    return ":".join(subject.split(":")[:2]) if kind_of(subject) == "group" else subject
