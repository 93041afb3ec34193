"""What a launch does besides its ops: bounds, assertions, specialisation, and what it lacks."""

import inspect
import re

import pytest
import torch
import triton
import triton.language as tl
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

from pytest_kvguard.domain.errors import (
    DeviceAssertionError,
    KernelRuleError,
    MissingKernelError,
    OutOfBoundsError,
)
from pytest_kvguard.virtual_gpu.triton_cpu import front_end, ir, launch
from pytest_kvguard.virtual_gpu.triton_cpu.ops import OPS

pytestmark = pytest.mark.usefixtures("compiled")


def place_of(kernel, text):
    lines, first = inspect.getsourcelines(kernel.fn)
    (index,) = (index for index, line in enumerate(lines) if text in line)
    return f"{__file__}:{first + index}"


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@triton.jit
def read_page(cache, page, stride):
    return tl.load(cache + page * stride + tl.arange(0, 32), mask=page != -1)


@triton.jit
def copy_pages(cache, table, out, stride):
    row = tl.program_id(0)
    tl.store(out + row * 32 + tl.arange(0, 32), read_page(cache, tl.load(table + row), stride))


def test_the_first_and_last_elements_and_masked_lanes_are_in_bounds():
    cache, out = torch.randn(4, 32), torch.ones(3, 32)
    copy_pages[(3,)](cache, ints(3, 0, -1), out, 32)
    assert torch.equal(out, torch.stack([cache[3], cache[0], torch.zeros(32)]))


@pytest.mark.parametrize(
    ("page", "stride", "element"),
    [(4, 32, 128), (-2, 32, -64), (1, 97, 128), (2**26, 32, -(2**31))],
    ids=["past the end", "before the start", "by its last lane", "by a 32-bit wrap"],
)
def test_a_read_out_of_bounds_names_its_tensor_element_and_line(page, stride, element):
    with pytest.raises(OutOfBoundsError) as caught:
        copy_pages[(2,)](torch.zeros(4, 32), ints(0, page), torch.zeros(2, 32), stride)
    assert str(caught.value) == (
        f"The Triton kernel copy_pages reads element {element} of cache, which spans 128 (shape (4, 32), "
        f"strides (32, 1)), in program (1, 0, 0), at {place_of(read_page, 'tl.load')}, "
        f"called from {place_of(copy_pages, 'tl.store')}"
    )


def test_a_write_outside_a_view_stops_before_it_lands_and_the_next_launch_works():
    cache, buffer = torch.ones(4, 32), torch.zeros(3, 32)
    with pytest.raises(OutOfBoundsError, match="writes element 64 of out, which spans 64 "):
        copy_pages[(3,)](cache, ints(0, 1, 2), buffer[:2], 32)
    assert buffer.sum(1).tolist() == [32, 32, 0]
    copy_pages[(3,)](cache, ints(0, 1, 2), buffer, 32)
    assert buffer.all()


def test_an_empty_tensor_has_no_element_but_an_empty_grid_reads_none():
    arguments = (torch.zeros(4, 32), ints(), torch.zeros(1, 32), 32)
    copy_pages[(0,)](*arguments)
    with pytest.raises(OutOfBoundsError, match="element 0 of table, which spans 0 "):
        copy_pages[(1,)](*arguments)


@triton.jit
def count_in_either(first, second, reach):
    at = tl.arange(0, 4)
    tl.atomic_add(tl.where(at % 2 == 0, first, second) + at + reach, 1)


def test_each_lane_keeps_to_its_own_tensor_even_where_the_next_begins():
    first, second = torch.zeros(8, dtype=torch.int32).chunk(2)
    count_in_either[(1,)](first, second, 0)
    assert (first.tolist(), second.tolist()) == ([1, 0, 1, 0], [0, 1, 0, 1])
    with pytest.raises(OutOfBoundsError, match="updates element 4 of second"):
        count_in_either[(1,)](first, second, 1)
    with pytest.raises(OutOfBoundsError, match="updates element 4 of first"):
        count_in_either[(1,)](first, second, 4)


@triton.jit
def store_from_keys(keys, values, element):
    tl.store(keys + element, 1)


def test_tensors_that_interleave_share_their_bounds_and_no_more():
    cache = torch.zeros(5, 2, 8, dtype=torch.int32)
    keys, values = cache[:4].unbind(1)
    store_from_keys[(1,)](keys, values, 63)
    assert values[-1, -1] == 1
    with pytest.raises(OutOfBoundsError, match="writes element 64 of keys, which spans 56 "):
        store_from_keys[(1,)](keys, values, 64)
    with pytest.raises(OutOfBoundsError, match="writes element -9 of keys, which spans 56 "):
        store_from_keys[(1,)](values, keys, -9)
    with pytest.raises(OutOfBoundsError, match="writes element 63 of keys"):
        store_from_keys[(1,)](keys, values.clone(), 63)
    with pytest.raises(OutOfBoundsError, match="writes element 16 of keys"):
        store_from_keys[(1,)](cache[:1], cache, 16)  # a slice gains nothing from its whole


@triton.jit
def _lora_expand_kernel(lora_ptr, element):
    tl.store(lora_ptr + element, 1)


def test_a_lora_kernel_reaches_every_adapter_from_the_first_and_no_further():
    adapters = torch.zeros(3, 8, dtype=torch.int32)
    _lora_expand_kernel[(1,)](adapters[0], 23)
    assert adapters[-1, -1] == 1
    with pytest.raises(OutOfBoundsError, match="writes element 24 of lora_ptr"):
        _lora_expand_kernel[(1,)](adapters[0], 24)


@triton.jit
def fill_through(addresses, start):
    tl.store(tl.load(addresses).to(tl.pointer_type(tl.int32)) + start + tl.arange(0, 4), 7)


@pytest.mark.parametrize("owner", [lambda tensor: tensor, torch.Tensor.untyped_storage])
def test_a_loaded_address_is_held_to_its_storage_for_as_long_as_that_lives(owner):
    target = torch.zeros(8, dtype=torch.int32)
    addresses = torch.tensor([owner(target).data_ptr()])
    fill_through[(1,)](addresses, 4)
    assert target.tolist() == [0] * 4 + [7] * 4
    with pytest.raises(
        OutOfBoundsError, match="byte 32 of a tensor of 32 bytes through an address from addresses"
    ):
        fill_through[(1,)](addresses, 5)
    del target
    with pytest.raises(OutOfBoundsError, match="which is in no live tensor"):
        fill_through[(1,)](addresses, 4)


@triton.jit
def _apply_prompt_embeds_kernel(addresses, start):
    fill_through(addresses, start)


def test_only_a_kernel_with_biased_addresses_may_go_from_one_tensor_into_another():
    memory = bytearray(64)
    other, target = (torch.frombuffer(memory, dtype=torch.int32, count=4, offset=at) for at in (0, 32))
    addresses = torch.tensor([other.data_ptr(), target.data_ptr()])
    with pytest.raises(OutOfBoundsError, match="byte 32 of a tensor of 16 bytes"):
        fill_through[(1,)](addresses, 8)
    _apply_prompt_embeds_kernel[(1,)](addresses, 8)
    assert target.tolist() == [7] * 4
    with pytest.raises(OutOfBoundsError, match="which is in no live tensor"):
        _apply_prompt_embeds_kernel[(1,)](addresses, 9)


def test_a_loaded_address_gains_the_room_of_a_larger_storage_that_comes_later():
    memory = bytearray(32)
    part = torch.frombuffer(memory, dtype=torch.int32, count=4)
    addresses = torch.tensor([part.data_ptr()])
    with pytest.raises(OutOfBoundsError, match="a tensor of 16 bytes"):
        fill_through[(1,)](addresses, 4)
    whole = torch.frombuffer(memory, dtype=torch.int32)
    fill_through[(1,)](torch.tensor([whole.data_ptr()]), 4)
    assert whole.tolist() == [0] * 4 + [7] * 4


def test_a_null_address_is_out_of_bounds_but_one_that_is_brought_back_is_not():
    with pytest.raises(OutOfBoundsError, match="writes 0x0 through"):
        fill_through[(1,)](torch.tensor([0]), 0)
    target = torch.zeros(4, dtype=torch.int32)
    fill_through[(1,)](torch.tensor([target.data_ptr() - 2**42]), 2**40)
    assert target.tolist() == [7] * 4


@triton.jit
def insist(values):
    tl.device_assert(tl.load(values + tl.arange(0, 2)) > 0, 'must be "positive"')


def test_an_assertion_counts_only_when_debugging_as_on_a_gpu(monkeypatch):
    insist[(1,)](ints(1, 0))
    insist[(1,)](ints(1, 2), debug=True)
    message = f"""'must be "positive"', in program (0, 0, 0), at {place_of(insist, "tl.device_assert")}"""
    with pytest.raises(DeviceAssertionError, match=re.escape(message)):
        insist[(1,)](ints(1, 0), debug=True)
    monkeypatch.setattr(triton.knobs.runtime, "debug", True)
    with pytest.raises(DeviceAssertionError, match="int32 overflow"):
        copy_pages[(1,)](torch.zeros(4, 32), ints(2**26), torch.zeros(1, 32), 32)


@triton.jit
def lacking(values, WHAT: tl.constexpr):
    value = tl.load(values + tl.arange(0, 4))
    if WHAT == "assembly":
        value = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [value], tl.float32, True, 1)
    if WHAT == "function":
        value = libdevice.j0(value)
    tl.store(values + tl.arange(0, 4), tl.floor(value))


@pytest.mark.parametrize(
    ("what", "named", "line"),
    [
        ("assembly", "the inline PTX 'tanh.approx.f32 $0, $1;'", "inline_asm"),
        ("function", "the device function __nv_j0f", "j0"),
        ("op", "the op math.floor", "floor"),
    ],
)
def test_what_has_no_translation_names_its_kernel_and_line(monkeypatch, what, named, line):
    monkeypatch.delitem(OPS, "math.floor")
    message = f"{named}, in the Triton kernel lacking at {place_of(lacking, line)}."
    with pytest.raises(MissingKernelError, match=re.escape(message)):
        lacking[(1,)](torch.zeros(4), what)


def test_kvguards_own_mistakes_and_gaps_do_not_blame_the_kernel(monkeypatch):
    with pytest.raises(MissingKernelError, match="descriptor values, which was made on the host"):
        lacking[(1,)](TensorDescriptor.from_tensor(torch.zeros(4), [4]), "descriptor")
    with pytest.raises(MissingKernelError, match="the GPU's binary"):
        lacking.warmup(torch.float32, "binary", grid=(1,))[(1,)]
    monkeypatch.setitem(OPS, "math.floor", lambda *_arguments: 1 / 0)
    with pytest.raises(MissingKernelError, match=r"ZeroDivisionError.* in the Triton kernel lacking"):
        lacking[(1,)](torch.zeros(4), "mistake")


def test_what_a_gpu_refuses_is_refused():
    with pytest.raises(KernelRuleError, match="a grid may be"):
        insist[(1, 65536)](ints(1, 1))
    with pytest.raises(KeyError, match="colour"):
        insist[(1,)](ints(1, 1), colour=3)
    with pytest.raises(triton.CompilationError):
        insist[(1,)](3)


@triton.jit
def describe(out, number, real, is_set, CONSTANT: tl.constexpr):
    tl.store(out, 0 if isinstance(number, tl.tensor) else 1)
    tl.store(out + 1, number)
    tl.store(out + 2, real)
    tl.store(out + 3, is_set)
    tl.store(out + 4, tl.full((), 16777217, tl.int32) * CONSTANT)


def test_scalars_keep_their_types_and_a_1_becomes_a_constant():
    def described(*arguments):
        out = torch.zeros(5, dtype=torch.float64)
        describe[(1,)](out, *arguments)
        return out.tolist()

    assert described(1, 0.5, True, 1) == [1, 1, 0.5, 1, 16777217]
    assert described(1, 0.5, True, 1.0) == [1, 1, 0.5, 1, 16777216]
    assert described(-5, 0.1, False, 1) == [0, -5, torch.tensor(0.1).item(), 0, 16777217]
    assert described(2**40, -0.5, False, 1)[:2] == [0, 2**40]


@triton.autotune([triton.Config({"SIZE": size}) for size in (2, 4, 8)], key=[])
@triton.heuristics({"STEP": lambda arguments: 10 * arguments["SIZE"]})
@triton.jit
def tuned(out, SIZE: tl.constexpr, STEP: tl.constexpr):
    tl.static_assert(SIZE > 2)
    tl.atomic_add(out, SIZE + STEP)


def test_an_autotuned_kernel_runs_once_with_the_first_config_that_it_accepts():
    out = ints(0)
    tuned[lambda arguments: (arguments["SIZE"] // 4,)](out)
    assert out.item() == 44


@triton.jit
def spread(source, targets, unused, step):
    target = targets[0]
    for _ in range(step):
        tl.store(target, tl.load(source) + step)
        target = targets[1][0]


class Refusing(TorchFunctionMode):
    def __torch_function__(self, *_call, **_named):
        raise AssertionError("a function mode saw the launch")


class RefusingDispatch(TorchDispatchMode):
    def __torch_dispatch__(self, *_call, **_named):
        raise AssertionError("a dispatch mode saw the launch")


def test_a_launch_can_be_kept_and_run_later_with_its_addresses_and_scalars(monkeypatch):
    kept = []
    monkeypatch.setattr(launch, "submit", kept.append)
    source, first, second = ints(10), ints(0), ints(0)
    spread[(1,)](source, (first, (second, 1)), ints(0), 2)
    (made,) = kept
    assert (made.name, first.item()) == ("spread", 0)
    assert list(made.tensors) == ["source", "targets[0]", "targets[1][0]", "unused"]
    assert made.tensors["targets[1][0]"] is second
    assert made.written == {"targets[0]", "targets[1][0]"}
    for value in (20, 30):
        source.fill_(value)
        with Refusing(), RefusingDispatch():
            made.run()
        assert (first.item(), second.item()) == (value + 2, value + 2)


def test_triton_prints_the_generic_form_for_a_module_that_does_not_verify(monkeypatch):
    """No binding asks for that form, so a release of Triton could take it away."""
    texts, generic_ir = [], front_end.generic_ir
    monkeypatch.setattr(
        front_end, "generic_ir", lambda variant: texts.append(generic_ir(variant)) or texts[0]
    )
    lacking[(1,)](torch.zeros(4), "form")
    assert re.search(r'= "math\.floor"\(%[\w.]+\).* : \(tensor<4xf32>\) -> tensor<4xf32> loc\(', texts[0])
    with pytest.raises(ValueError, match="generic form"):
        ir.read("module {\n  tt.func public @kernel() {\n    tt.return\n  }\n}")


@triton.jit
def write_one_too_many(out, counter, COUNTS: tl.constexpr):
    own = tl.program_id(0)
    tl.store(out + own + tl.arange(0, 2), own)
    if COUNTS:
        tl.atomic_add(counter, 1)


@pytest.mark.parametrize(
    ("programs", "counts", "expected"), [(3, False, [0, 1, 2]), (4, False, [0, 0, 1]), (4, True, [0, 1, 2])]
)
def test_some_grids_run_backwards_unless_they_have_atomics(programs, counts, expected):
    out = ints(*[-1] * 5)
    write_one_too_many[(programs,)](out, ints(0), counts)
    assert out.tolist()[:3] == expected
