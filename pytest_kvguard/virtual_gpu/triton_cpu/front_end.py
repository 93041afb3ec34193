"""Triton's own front end, from a kernel's Python to its IR."""

from dataclasses import dataclass
from typing import Any

from triton._C.libtriton import ir, passes
from triton.compiler import ASTSource


@dataclass(frozen=True)
class Variant:
    """A kernel with its types and constants fixed."""

    function: Any
    backend: Any
    options: Any
    signature: dict[str, Any]
    constants: dict[tuple[int, ...], Any]


def generic_ir(variant: Variant) -> str:
    """Raises what Triton raises for a kernel that no GPU would take."""
    backend, options = variant.backend, variant.options
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    source = ASTSource(variant.function, variant.signature, variant.constants)
    helpers = backend.get_codegen_implementation(options)
    module = source.make_ir(backend.target, options, helpers, backend.get_module_map(), context)
    _simplify(module, context)
    # Triton has no binding that asks for MLIR's generic form, in which all ops have one syntax. MLIR falls
    # back on it for a module that fails to verify, as one does whose attribute has no dialect.
    module.set_attr("unverifiable", ir.builder(context).get_unit_attr())
    return str(module)


def _simplify(module: Any, context: Any) -> None:
    manager = ir.pass_manager(context)
    passes.common.add_inliner(manager)
    if hasattr(passes.ttir, "add_rewrite_tensor_pointer"):  # from 3.8, the front end lowers block pointers
        passes.ttir.add_rewrite_tensor_pointer(manager)
    passes.ttir.add_rewrite_tensor_descriptor_to_pointer(manager)
    passes.common.add_canonicalizer(manager)
    passes.common.add_cse(manager)
    passes.common.add_symbol_dce(manager)
    manager.run(module, "kvguard")
