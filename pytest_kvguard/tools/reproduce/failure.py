"""A finding, with all that a script needs to bring it about."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pytest_kvguard.checks.fuzz import LEAVE_IT_STUCK
from pytest_kvguard.domain import images
from pytest_kvguard.domain.engine import Device
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.schedule import Workload
from pytest_kvguard.domain.spec import EngineSpec
from pytest_kvguard.engine import launch
from pytest_kvguard.fuzz.shrink import Settings
from pytest_kvguard.models import families, store
from pytest_kvguard.models.spec import ModelSpec
from pytest_kvguard.session.examiner import Examiner

WRONG = "WRONG:"  # starts each line in which a script shows the bug
STALLED = f"{WRONG} a request has not ended"
_MORE_OUTPUTS = 31


@dataclass(frozen=True)
class Failure:
    finding: Finding
    workload: Workload
    settings: Settings
    spec: EngineSpec
    device: Device
    resolved: dict[str, Any]  # empty if the engine never started
    pool_blocks: int | None  # which an engine that crashed as it started may have planned too
    known_beside: tuple[str, ...] = ()  # links to the other known bugs that show in the same run

    @classmethod
    def of(cls, examiner: Examiner, settings: Settings, workload: Workload, finding: Finding) -> Self:
        device, ranks = examiner.engine.device, examiner.engine.stages()
        assert device is not None
        blocks = ranks[0][-1].num_blocks if ranks else None
        return cls(finding, workload, settings, examiner.spec, device, examiner.record.resolved, blocks)

    @property
    def model(self) -> ModelSpec:
        return families.describe(self.spec.model)

    @property
    def is_of_output(self) -> bool:
        return self.finding.check in ("ledger", "logprobs")

    @property
    def is_of_serving(self) -> bool:
        return bool(self.resolved) and self.finding.check != "geometry"

    @property
    def folders(self) -> dict[str, Path]:
        """Those of the models that kvguard made."""
        drafter = store.drafter_folder(self.spec)
        model = store.served_folder(self.spec, self.device.capability)
        return {"model": model, **({"drafter": drafter} if drafter else {})}

    @property
    def makes_own_model(self) -> bool:
        """Whether transformers can make one like it, so that the script is all there is to send."""
        return self.model.is_generated and len(self.folders) == 1

    @property
    def arguments(self) -> dict[str, Any]:
        """As kvguard gave them, with the pool that it brought about by other means."""
        folders, device = self.folders, self.device
        plan = launch.launch(self.spec, folders["model"], False, device.capability, folders.get("drafter"))
        arguments = {name: value for name, value in plan.arguments.items() if value is not None}
        if blocks := self.workload.pool_blocks:
            longest = max(self._length(request.name) for request in self.workload.requests)
            arguments |= {"num_gpu_blocks_override": blocks + 1, "max_model_len": longest}
        elif self.pool_blocks and not self.spec.sizes_own_pool:
            arguments["num_gpu_blocks_override"] = self.pool_blocks
        return arguments

    @property
    def obstacle(self) -> str | None:
        requests = self.workload.requests
        needs = {
            "two engines": self.spec.hands_over or self.spec.replicas > 1,
            "a load that fails on cue": any(each.fails_to_load for each in requests),
            "streamed input": any(each.continues for each in requests),
            "a grammar over kvguard's own tokenizer": any(each.grammar for each in requests),
            "images or embeddings": any(each.embedded or images.are_in(each.prompt) for each in requests),
            "other weights": self.workload.reload_before,
            "an interruption at an exact step": self.workload.interruptions,
            "a second fit of the pool": self.spec.length_kind == "refit",
        }
        lacking = [name for name, is_needed in needs.items() if is_needed]
        return f"it takes {' and '.join(lacking)}, which a short script cannot give" if lacking else None

    @property
    def doubt(self) -> str | None:
        if not self.known_beside:
            return None
        return (
            f"A known bug shows in the same run, and may be the cause of that: {', '.join(self.known_beside)}"
        )

    def with_more_outputs(self) -> Self:
        """Of the request that goes wrong. Each is one more chance for that to show."""
        requests = list(self.workload.requests)
        is_followed = any(each.earlier == self.finding.request for each in requests)
        if not self.resolved or self.workload.pool_blocks or is_followed:
            return self
        for index, each in enumerate(requests):
            if each.name == self.finding.request and each.stop_after is None:
                room = self.resolved["max_model_len"] - self._length(each.name)
                more = max(min(room - 1, _MORE_OUTPUTS), 0)
                requests[index] = dataclasses.replace(each, max_tokens=each.max_tokens + more)
        return dataclasses.replace(self, workload=dataclasses.replace(self.workload, requests=requests))

    def shown_in(self, output: str) -> str | None:
        """The lines of a script's output that show it."""
        starts = (WRONG, f"kvguard: {self.finding.rule}:")  # the second is the virtual GPU's
        lines = [line for line in output.splitlines() if line.startswith(starts)]
        if self.finding.rule not in LEAVE_IT_STUCK:
            lines = [line for line in lines if not line.startswith(STALLED)]
        return "\n".join(lines) or self._same_crash_in(output)

    def _same_crash_in(self, output: str) -> str | None:
        """The same exception, from the same function."""
        raised = re.search(r": (\w+(?:Error|Exception))(?::|$)", self.finding.message.partition("\n")[0])
        functions = re.findall(r'^ *File ".*", line \d+(, in \S+)$', self.finding.message, re.MULTILINE)
        if not raised or not functions or f"{functions[-1]}\n" not in output:
            return None
        # A worker's or a separate core's lines start with its name, and the front end then raises its own.
        lines = re.findall(rf"\b{raised[1]}(?::.*)?$", output, re.MULTILINE)
        return next((line for line in lines if line in self.finding.message), next(iter(lines), None))

    def _length(self, name: str) -> int:
        request = next(
            each for each in self.workload.requests if name in (one.name for one in each.samples())
        )
        return (
            (self._length(request.earlier) if request.earlier else 0)
            + len(request.prompt)
            + request.max_tokens
        )
