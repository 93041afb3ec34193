"""Triton's element types, and how C holds them."""

from dataclasses import dataclass
from typing import Literal

_POINTER_PREFIX = "!tt.ptr<"


class UnsupportedError(Exception):
    """The kernel uses something that has no translation. The message names it."""


@dataclass(frozen=True)
class Element:
    name: str
    kind: Literal["integer", "float", "narrow float", "pointer"]
    bits: int
    c_type: str

    @property
    def size(self) -> int:
        """In memory, in bytes."""
        return max(self.bits // 8, 1)

    @property
    def pointee(self) -> "Element":
        return named(self.name.removeprefix(_POINTER_PREFIX))


_ELEMENTS = (
    Element("i1", "integer", 1, "i32"),  # as wide as what it selects among, so that loops vectorise
    *(Element(f"i{bits}", "integer", bits, f"i{bits}") for bits in (8, 16, 32, 64)),
    Element("f32", "float", 32, "f32"),
    Element("f64", "float", 64, "f64"),
    # These are held as their bits, so a kernel that only moves them changes none.
    Element("f16", "narrow float", 16, "u16"),
    Element("bf16", "narrow float", 16, "u16"),
    Element("f8E4M3FN", "narrow float", 8, "u8"),
    Element("f8E5M2", "narrow float", 8, "u8"),
)
_BY_NAME = {element.name: element for element in _ELEMENTS}
I32, F32, F64 = (_BY_NAME[name] for name in ("i32", "f32", "f64"))


def named(name: str) -> Element:
    if name in _BY_NAME:
        return _BY_NAME[name]
    if name.removeprefix(_POINTER_PREFIX) in _BY_NAME:
        return Element(name, "pointer", 64, "u64")
    raise UnsupportedError(f"the type {name}")
