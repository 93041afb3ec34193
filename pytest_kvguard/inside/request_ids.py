"""The ids under which requests go to vLLM, and the way back from those to their names."""

from pytest_kvguard.domain.schedule import sample_name

_SEVERAL = "*"  # vLLM then makes a request of each sample, with its index in front


def make(name: str, serial: int, samples: int = 1) -> str:
    return f"{name}#{serial}{_SEVERAL if samples > 1 else ''}"


def of_sample(request_id: str, index: int) -> str:
    return f"{index}_{request_id}" if request_id.endswith(_SEVERAL) else request_id


def request_name(request_id: str) -> str:
    """From the id that the scheduler knows, which has a random suffix too."""
    name, _, serial = request_id.rpartition("#")
    if _SEVERAL not in serial:
        return name or request_id
    index, _, name = name.partition("_")
    return sample_name(name, int(index))
