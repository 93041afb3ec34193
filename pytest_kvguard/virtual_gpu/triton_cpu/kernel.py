"""From a variant of a kernel to a program that can run.

The cache has two levels. A variant's description spares the front end and the translator. Its library is
named after its C, which other GPUs and other releases mostly share.
"""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from pydantic import BaseModel
from triton._C.libtriton import get_cache_invalidating_env_vars

from pytest_kvguard.domain.errors import MissingKernelError
from pytest_kvguard.support import installation
from pytest_kvguard.virtual_gpu.triton_cpu import (
    cache,
    compiler,
    dependencies,
    front_end,
    ir,
    live_lines,
    runtime,
)
from pytest_kvguard.virtual_gpu.triton_cpu.front_end import Variant
from pytest_kvguard.virtual_gpu.triton_cpu.ops import OPS
from pytest_kvguard.virtual_gpu.triton_cpu.provenance import Provenance
from pytest_kvguard.virtual_gpu.triton_cpu.translator import Translator, UnsupportedOpError

# The hot loops are in the runtime, so more optimisation would only cost time.
_FLAGS = ("-O1", "-ftree-vectorize", "-ffp-contract=off")
_TRITONS_OWN_FILES = f"{Path(triton.__file__).parent}/"


class Site(BaseModel, frozen=True):
    """An op that can stop its kernel."""

    op: str
    place: str
    assertion: str = ""
    holding_address: list[int] = []


class Description(BaseModel, frozen=True):
    """Parameters are given by position, once constants are left out and tuples are flattened."""

    library: str
    sites: list[Site]
    written: list[int]
    lines: dict[str, list[int]]  # of its Python, by file

    @functools.cached_property
    def has_atomics(self) -> bool:
        """Its programs may then wait for earlier ones, or sum in their order."""
        return any(site.op.startswith("tt.atomic") for site in self.sites)


@dataclass(frozen=True)
class Kernel:
    description: Description
    program: Any


def build(variant: Variant) -> Kernel:
    entry = _entry_name(variant)
    saved = cache.read(entry) if entry else None
    description = Description.model_validate_json(saved) if saved else None
    if description is None or cache.read(description.library) is None:
        description = _compile(variant)
        if entry:
            cache.write(entry, description.model_dump_json().encode())
    return Kernel(description, runtime.load_program(description.library))


def lack(function: Any, what: str, place: str = "") -> MissingKernelError:
    place = place or f"{function.fn.__code__.co_filename}:{function.starting_line_number}"
    return MissingKernelError(f"{what}, in the Triton kernel {function.__name__} at {place}")


def _compile(variant: Variant) -> Description:
    with live_lines.of_what_is_compiled() as compiled:
        text = front_end.generic_ir(variant)
    lines = {file: sorted(each) for file, each in compiled.items() if not file.startswith(_TRITONS_OWN_FILES)}
    try:
        module = ir.read(text)
        translator = Translator(module, OPS)
        source = translator.source()
        provenance = Provenance(module)
        sites, written = [_site(op, provenance) for op in translator.sites], provenance.written()
    except UnsupportedOpError as error:
        raise lack(variant.function, str(error), _place(error.places)) from None
    except Exception as error:  # Triton took the kernel, so its author is not to blame
        raise lack(variant.function, f"IR that kvguard cannot translate ({error!r})") from error
    return Description(library=compiler.build(source, _FLAGS), sites=sites, written=written, lines=lines)


def _site(op: ir.Op, provenance: Provenance) -> Site:
    place = _place(op.places)
    if op.name == "tt.assert":
        return Site(op=op.name, place=place, assertion=op.text("message"))
    return Site(op=op.name, place=place, holding_address=provenance.holding_address(op.operands[0]))


def _place(places: list[str]) -> str:
    return ", called from ".join(place for place in places if not place.startswith(_TRITONS_OWN_FILES))


def _entry_name(variant: Variant) -> str | None:
    """None if a constant cannot be told from another by its text."""
    function = variant.function
    source = function.cache_key  # with that of the functions which it calls. It fills in used_global_vals
    used_globals = sorted(
        (name, _spelt_out(value)) for (name, _), (value, _) in function.used_global_vals.items()
    )
    unkeyed = dependencies.unkeyed_values([function, *variant.constants.values()])
    used_globals += [(name, _spelt_out(value)) for name, value in unkeyed]
    constants = [(path, _spelt_out(value)) for path, value in variant.constants.items()]
    if " at 0x" in repr((used_globals, constants)):
        return None
    what = (function.fn.__code__.co_filename, source, used_globals, variant.signature, constants)
    how = (variant.options, variant.backend.target, sorted(get_cache_invalidating_env_vars().items()))
    return f"{function.__name__[:100]}-{cache.digest(_translation(), what, how)}.json"


def _spelt_out(value: Any) -> str:
    if isinstance(value, triton.language.constexpr):
        return _spelt_out(value.value)
    if isinstance(value, tuple | list):
        return repr((type(value), getattr(value, "_fields", ()), [_spelt_out(item) for item in value]))
    return repr((value, getattr(value, "cache_key", None)))  # a function's repr is only its name


@functools.cache
def _translation() -> str:
    """All that decides what becomes of a variant, besides the variant."""
    folder = Path(__file__).parent
    sources = [path.read_bytes() for path in sorted(folder.rglob("*")) if path.suffix in (".py", ".c", ".h")]
    return cache.digest(sources, triton.__version__, installation.version("vllm"), compiler.toolchain())
