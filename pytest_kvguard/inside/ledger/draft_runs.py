"""A drafter's tokens, and its later passes' positions. The next step shows which they should have been."""

from dataclasses import dataclass

from pytest_kvguard.domain.dependencies import LAST_TOKEN_AFTER_CHUNK
from pytest_kvguard.inside.ledger.cache import Cache
from pytest_kvguard.inside.ledger.operations import AttentionGroup, DraftPass, Ints
from pytest_kvguard.inside.ledger.requests import Row


@dataclass
class _Run:
    """One request's drafting in one step."""

    first_pass: DraftPass
    first: int  # the position that the step started at
    tokens: Ints  # of its first pass
    lead: int  # a draft model runs the token that was just sampled, and so is one position further on
    start: int | None = None  # None until a later pass is seen
    furthest: int = 0
    unwritten: int | None = None
    is_at_the_end: bool = False  # of the length, where its positions stop advancing


def _all_at_once(operation: DraftPass, first: int, tokens: Ints, written: Ints) -> _Run:
    """Its queries are the sampled token, at `first`, and a mask for each draft."""
    end = first + len(tokens)
    lacking = (first + offset for offset, each in enumerate(written[-len(tokens) :]) if each < 0)
    return _Run(
        operation,
        first,
        tokens[:1],
        lead=1,
        start=first + 1,
        furthest=end - 1,
        unwritten=next(lacking, None),
        is_at_the_end=end >= operation.max_model_len,
    )


class DraftRuns:
    def __init__(self, cache: Cache) -> None:
        self._cache, self._breach = cache, cache.breach
        self._runs: dict[int, dict[AttentionGroup, _Run]] = {}  # by request number

    def begin(self, operation: DraftPass, index: int, row: Row, written: Ints) -> None:
        """`written` has the position of each of the request's slots, or -1."""
        tokens = operation.tokens[operation.query_start_loc[index] : operation.query_start_loc[index + 1]]
        if operation.context_slots is None:
            run = _Run(operation, row.positions.start, tokens, lead=max(len(tokens) - len(row.positions), 0))
        else:
            run = _all_at_once(operation, row.positions.start + len(written) - len(tokens), tokens, written)
        self._runs.setdefault(row.request.number, {})[operation.group] = run

    def advance(self, operation: DraftPass, index: int, row: Row, written: Ints) -> range:
        """Gives the position that the pass has run, if it has written one."""
        least, most = int(operation.seq_lens[index]), int(operation.final_lengths[index])
        run, shard = self._runs[row.request.number][operation.group], operation.group.shard
        run.start = least - 1 if run.start is None else run.start
        run.is_at_the_end |= most + 1 >= operation.max_model_len
        if run.is_at_the_end:
            return range(0)
        # A graph may end by making the next pass ready, so its last length may be one ahead.
        possible = range(max(least - 1, most - 2), most)
        if not len(written):
            run.furthest = most - 1
            if len(shard.own(possible)) == len(possible):
                run.unwritten = possible[0]
            return range(0)
        run.furthest = position = int(written[0])
        if position not in possible:
            what = f"{row.request.label} writes a draft at position {position}, with a length of {most}."
            self._breach(
                "reads-whole-context",
                "too-long" if position < most else "too-short",
                what,
                operation,
                row.request.name,
            )
        return range(position, position + 1)

    def follow_target(self, rows: list[Row]) -> None:
        for row in rows:
            for run in self._runs.pop(row.request.number, {}).values():
                has_sampled = row.positions.start >= len(row.request.known)
                if has_sampled and row.request.has_run_before and not run.is_at_the_end:
                    self._judge(run, row)
                if row.request.has_run_before:
                    self._judge_tokens(run, row, has_sampled)

    def _judge_tokens(self, run: _Run, row: Row, has_sampled: bool) -> None:
        """Those at the positions that it will not write again, and the sampled one that its drafts follow."""
        request, start = row.request, run.first + run.first_pass.tokens_ahead
        given = run.tokens[: max(row.positions.start - run.first + (run.lead if has_sampled else 0), 0)]
        wrong = request.other_tokens(given, start)
        if not len(wrong):
            return
        at = wrong[0]
        facts: tuple[str, ...] = ("token",)
        what = (
            f"{request.label} was given token {given[at]} at position {run.first + at} in the step before, "
            f"which is not the token that it has at position {start + at}."
        )
        if not has_sampled and at == len(given) - 1 and given[at] == request.known[-1]:
            facts += (LAST_TOKEN_AFTER_CHUNK,)
            what += " A chunk of its prompt ended there, and that is the prompt's last token."
        access = self._cache.access(run.first_pass, request.name)
        self._cache.breaches.add(
            "drafter-follows-target", facts, self._cache.step, what, run.first_pass, access
        )

    def _judge(self, run: _Run, row: Row) -> None:
        """The step starts at the first position whose draft was not accepted."""
        label, operation = row.request.label, run.first_pass
        drafts, due = row.positions.stop - row.request.settled, row.positions.start + run.lead
        # One by one, the last draft is never run. All at once, each has a mask in the pass.
        has_run_a_draft = drafts > (1 if operation.context_slots is None else 0)
        if run.start is None:
            if drafts > 1:
                self._cache.breaches.doubt(operation, "the ledger saw none of the drafter's later passes")
        elif run.start != due:
            what = (
                f"{label} goes on from position {row.positions.start}, so its first draft should have been "
                f"run at {due}. In the step before, it was run at {run.start}."
            )
            self._breach("drafter-follows-target", "first-draft", what, operation, row.request.name)
        elif has_run_a_draft and run.unwritten is not None:
            what = f"{label} ran a draft at position {run.unwritten} in the step before, with no slot."
            self._breach("scheduled-token-written", "no-slot", what, operation, row.request.name)
        elif run.furthest < due + drafts - 2:
            what = (
                f"{label} has {drafts} drafts, so in the step before it should have run up to position "
                f"{due + drafts - 2}. It came only to {run.furthest}."
            )
            self._breach("drafter-follows-target", "later-draft", what, operation, row.request.name)
