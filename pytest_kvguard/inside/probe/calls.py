"""The probe's methods on a worker, and what they exchange. Models cross as JSON strings."""

from pydantic import BaseModel

from pytest_kvguard.domain.dependencies import Dependencies
from pytest_kvguard.domain.schedule import Mode
from pytest_kvguard.domain.steps import Step

READY = "kvguard_ready"
KERNELS = "kvguard_kernels"
BEGIN = "kvguard_begin"
DUMMY_STEP = "kvguard_dummy_step"
DESCRIBE = "kvguard_describe"
END = "kvguard_end"
EMBED = "kvguard_embed"
RELOAD = "kvguard_reload"
RUN_FUNCTION = "kvguard_run_function"
STOP = "kvguard_stop"
SHUT_DOWN = "kvguard_shut_down"
GIVE_BOOK = "kvguard_give_book"
TAKE_BOOKS = "kvguard_take_books"
SPOIL_BLOCKS = "kvguard_spoil_blocks"
FAILED_HANDSHAKE = "kvguard_failed_handshake"


class Beginning(BaseModel):
    mode: Mode
    is_store_kept: bool = False  # a connector's may hold what earlier runs computed


class Described(BaseModel):
    """Requests that are about to arrive."""

    by_name: dict[str, Dependencies]


class Outputs(BaseModel):
    """What came out of the engine in a run."""

    tokens: dict[str, list[int]]  # by request id


class WorkerReport(BaseModel):
    """What one rank saw of a run."""

    steps: list[Step]
    # By KV group with layers on this rank: the steps in which the ledger compared them all.
    checked: dict[int, int]
    unfollowed: dict[int, str]
    unseen_tokens: int
    graph_replays: int
    has_only_pieces: bool = False
    replayed_steps: int = 0
    padded_steps: int = 0
    cascade_steps: int = 0
    steps_with: dict[str, int] = {}
    split_steps: int = 0
    idle_steps: int = 0
    drafter_steps: int = 0
    unfollowed_drafter: str | None = None
    quantised_queries: dict[str, int] = {}  # by layer
    layers: list[str] = []  # those with a cache
    has_some_experts: bool = False  # and leaves the rest to other ranks
    situations: set[str] = set()
