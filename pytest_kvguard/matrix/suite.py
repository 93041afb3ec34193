"""Suite files."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from pytest_kvguard.checks import CHECKS
from pytest_kvguard.domain.ask import DEFAULT_CHECKS, DEFAULT_WORKLOADS, SHAPES, Required
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.settings import Count, Fuzz, Gsm8k, KnownFailure, Strict
from pytest_kvguard.domain.spec import TWIN
from pytest_kvguard.matrix import axes, vllm_configs, waivers
from pytest_kvguard.matrix.axes.axis import one_of
from pytest_kvguard.models import twins
from pytest_kvguard.support import files, installation
from pytest_kvguard.workloads.general import ALL

Values = list[Any] | None
_WORKLOADS = (DEFAULT_WORKLOADS, SHAPES, *ALL)
_PREFILLER_AXES = ("block_size", "tensor_parallel")


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _spelt_out(value: Any) -> Any:
    return str(int(value)) if isinstance(value, int) else value


def _names(*choices: str) -> BeforeValidator:
    return BeforeValidator(lambda given: [one_of(*choices)(name) for name in _listed(given)])


# A field for each axis.
_AxisFields = create_model("_AxisFields", __base__=Strict, **dict.fromkeys(axes.AXES, (Values, None)))  # type: ignore[call-overload]


class Selector(_AxisFields):  # type: ignore[misc, valid-type]
    """Values for some axes."""

    @field_validator(*axes.AXES, mode="before")
    @classmethod
    def _parse(cls, given: Any, info: ValidationInfo) -> list[Any]:
        return axes.parse_values(str(info.field_name), given)

    def named_axes(self) -> dict[str, list[Any]]:
        return {axis: values for axis in axes.AXES if (values := getattr(self, axis)) is not None}

    def matches(self, values: dict[str, Any]) -> bool:
        return all(values[axis] in allowed for axis, allowed in self.named_axes().items())


class KnownFailureRule(KnownFailure):
    cases: Selector = Selector()

    @field_validator("check")
    @classmethod
    def _spell(cls, name: str | None) -> str | None:
        """Whether a test has that name is known only once they are collected."""
        return name and name.strip().lower()


class MatrixTable(Selector):
    """A [[matrix]] table, or the arguments of a marker."""

    engine: dict[str, JsonValue] = {}
    env: dict[str, Annotated[str, BeforeValidator(_spelt_out)]] = {}
    prefiller: dict[str, Any] | None = None
    exclude: Annotated[list[Selector], BeforeValidator(_listed)] = []
    pairwise: bool = False
    checks: Annotated[tuple[str, ...], _names(*CHECKS), Field(min_length=1)] = DEFAULT_CHECKS
    workloads: Annotated[tuple[str, ...], _names(*_WORKLOADS), Field(min_length=1)] | None = None
    waive: Annotated[tuple[str, ...], BeforeValidator(lambda given: waivers.parse(_listed(given)))] = ()
    required: Required = False
    needs_real_gpu: bool = False
    refused: bool = False
    token_budget: Count | None = None
    timeout: float | None = Field(default=None, gt=0, le=86400)
    reference: Literal["auto", "transformers", "cold-prefill"] = "auto"
    gsm8k: Gsm8k = Gsm8k()
    fuzz: Fuzz = Fuzz()
    known_failure: Annotated[list[KnownFailureRule], BeforeValidator(_listed)] = []

    @field_validator("prefiller")
    @classmethod
    def _parse_prefiller(cls, given: dict[str, Any] | None) -> dict[str, Any] | None:
        if given is None:
            return None
        if unknown := given.keys() - set(_PREFILLER_AXES):
            raise ValueError(f"it takes {' and '.join(_PREFILLER_AXES)}, not {', '.join(sorted(unknown))}")
        return {name: axes.AXES[name].parse(value) for name, value in given.items()}

    @model_validator(mode="after")
    def _nothing_is_set_in_vain(self) -> Self:
        if self.prefiller is not None and not self.engine.get("kv_transfer_config"):
            raise ValueError("a prefiller needs a connector; set engine.kv_transfer_config")
        for axis in axes.AXES.values():
            for argument in axis.owns:
                if argument in self.engine:  # or the id would misdescribe the engine
                    raise ValueError(f"engine.{argument} belongs to an axis; set {axis.name} instead")
        for check in CHECKS:
            if check in self.model_fields_set and check not in self.checks:
                raise ValueError(f'it has {check} settings, but "{check}" is not among its checks; add it')
        return self


class SuiteFile(Strict):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    include: Annotated[list[str], BeforeValidator(_listed)] = []
    tests: Annotated[list[str], BeforeValidator(_listed)] = []
    thorough: bool = False
    matrix: Annotated[list[MatrixTable], BeforeValidator(_listed)] = []


@dataclass(frozen=True)
class Suite:
    tables: tuple[MatrixTable, ...] = ()
    tests: tuple[Path, ...] = ()


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(installation.suites_folder().glob("*.toml"))}


def load(name: str, beside: Path = Path(), including: tuple[Path, ...] = ()) -> Suite:
    """A shipped suite by name, or a file with whatever it includes."""
    path = shipped().get(name.strip().lower(), beside / name)
    if not path.is_file():
        raise SetupError(
            f"Unknown suite {name!r}. Use {', '.join(shipped())}, or the path of a TOML or YAML file."
        )
    if path.resolve() in including:
        raise SetupError(f"{path} includes itself. Remove the circular include.")
    if vllm_configs.is_one(path):
        by_source = vllm_configs.read(path)
        return Suite(tuple(files.parse(MatrixTable, table, source) for source, table in by_source.items()))
    try:
        content = files.parse(SuiteFile, tomllib.loads(files.read_text(path)), path)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SetupError(f"{path} is not valid TOML: {error}. See docs/suites.md for the format.") from None
    if not (content.matrix or content.include or content.tests):
        raise SetupError(f"{path} has nothing to run. Add a [[matrix]] table.")
    tests = [(path.parent / test).resolve() for test in content.tests]
    for test in tests:
        if not test.is_file():
            raise SetupError(f"{path} names the test file {test}, which does not exist.")
    tables = [_with_folders_beside(table, path.parent) for table in content.matrix]
    for included in (load(other, path.parent, (*including, path.resolve())) for other in content.include):
        tables += [table for table in included.tables if table not in tables]
        tests += [test for test in included.tests if test not in tests]
    if content.thorough:
        tables = [_with_default_for_shapes(table) for table in tables]
    return Suite(tuple(tables), tuple(tests))


def _with_default_for_shapes(table: MatrixTable) -> MatrixTable:
    names = tuple(DEFAULT_WORKLOADS if name == SHAPES else name for name in table.workloads or ())
    return table.model_copy(update={"workloads": names}) if names else table


def _with_folders_beside(table: MatrixTable, folder: Path) -> MatrixTable:
    named = table.named_axes().get("model", [])
    models = [_beside(folder, name) for name in named]
    return table.model_copy(update={"model": models}) if models else table


def _beside(folder: Path, model: str) -> str:
    if (source := twins.source_of(model)) is not None:
        return TWIN + _beside(folder, source)
    return str(folder / model) if model.startswith(("./", "../")) else model
