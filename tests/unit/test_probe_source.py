"""The probe tells what an attribute is for from its class's code, and knows what builders should hold."""

import pytest

from pytest_kvguard.inside.probe import known_builders, source
from pytest_kvguard.support.patching import attributes

torch = None  # the classes below are read, and never run


class Base:
    def __init__(self, kv_cache_spec, config):
        self.tokens: int = self.kv_cache_spec.block_size
        self.halved = kv_cache_spec.block_size
        self.halved //= 2
        self.managers = config.cache_config.block_size
        self.on_gpu = torch.tensor(self.sizes, dtype=torch.int32)
        self.limit = config.limit

    def build(self, block_table, count, for_capture=False):
        self.assigned[:count] = block_table.repeat_interleave(2, dim=0)
        self.copied[:count].copy_(block_table[:count])
        self.into_columns[:count, : block_table.shape[1]] = block_table
        self.from_columns[:count] = block_table[:, :4]
        self.cleared[count:] = 0
        return self.longest if for_capture else count

    def admit(self, length):
        return length <= self.limit


class Derived(Base):
    pass


def test_only_a_plain_copy_of_the_specs_block_size_is_one():
    assert source.copies_of_block_size(Derived) == ["tokens"]


def test_a_tensor_is_traced_to_the_list_that_it_copies():
    assert source.tensors_made_from(Derived, "sizes") == ["on_gpu"]
    assert source.tensors_made_from(Derived, "size") == []


def test_only_a_buffer_that_takes_whole_rows_must_be_as_wide_as_the_table():
    names = ["assigned", "copied", "into_columns", "from_columns", "cleared", "absent"]
    assert [name for name in names if source.is_assigned_table_rows(Derived, name)] == names[:2]


def test_a_length_counts_for_graphs_only_if_capture_reads_it():
    assert source.is_read_for_capture(Derived, "longest")
    assert not source.is_read_for_capture(Derived, "limit")


def test_a_class_without_source_tells_nothing():
    names = {}
    exec("class Bare:\n def __init__(self, kv_cache_spec): self.size = kv_cache_spec.block_size", names)
    assert source.copies_of_block_size(names["Bare"]) == []


def builder(name, module, *bases):
    return type(name, bases, {"__module__": module})


@pytest.mark.parametrize(
    "known",
    [
        builder("FlashInferMetadataBuilder", "vllm.backends"),
        builder("Renamed", "vllm.backends"),
        builder("Derived", "acme", builder("FlashInferMetadataBuilder", "vllm.backends")),
    ],
)
def test_a_builder_is_known_by_its_class_its_parent_or_its_backend(known):
    assert known_builders.expected_of(known, "FLASHINFER").buffers == {
        "paged_kv_indices": "pages",
        "paged_kv_last_page_len": "rows",
    }


def test_nothing_is_expected_of_other_builders():
    assert known_builders.expected_of(builder("Acme", "acme"), "FLASHINFER") is None
    assert known_builders.expected_of(builder("New", "vllm.backends"), "NEW") is None


def test_attributes_are_found_in_slots_and_no_property_is_run():
    class Slotted:
        __slots__ = ("table", "unset")
        broken = property(lambda self: 1 / 0)

    owner = Slotted()
    owner.table = 1
    assert attributes(owner) == {"table": 1}
