"""Where the probe takes a state layer's rows to start and end."""

from types import SimpleNamespace

import torch

from pytest_kvguard.inside.probe import state_rows
from pytest_kvguard.inside.probe.state_rows import Place


def mamba(**fields):
    unset = "state_indices_tensor_d state_indices_tensor_p has_initial_states_p num_accepted_tokens"
    defaults = dict.fromkeys([*unset.split(), "query_start_loc_d", "query_start_loc_p"])
    given = {
        name: torch.tensor(value) if isinstance(value, list) else value for name, value in fields.items()
    }
    return SimpleNamespace(**defaults | {"num_decodes": 0, "num_prefills": 0} | given)


def test_decodes_come_first_and_a_prefill_may_leave_a_checkpoint():
    metadata = mamba(
        num_decodes=1,
        num_prefills=2,
        state_indices_tensor_d=[[4]],
        state_indices_tensor_p=[5, 6],
        has_initial_states_p=[True, False],
        query_start_loc_p=[0, 70, 73],
        checkpoint=SimpleNamespace(
            checkpoint_offsets=torch.tensor([64, 2]), state_indices=torch.tensor([9, 0])
        ),
    )
    assert [
        (each.row, each.start.block, each.starts_afresh, each.stores)
        for each in state_rows.read(metadata).recurrent
    ] == [
        (0, 4, False, {1: Place(4)}),
        (1, 5, False, {64: Place(9), 70: Place(5)}),
        (2, 6, True, {3: Place(6)}),
    ]


def test_the_accepted_count_picks_a_block_and_an_offset():
    metadata = mamba(
        num_decodes=1, state_indices_tensor_d=[[4, 5, 6]], query_start_loc_d=[0, 3], num_accepted_tokens=[2]
    )
    (convolution,), (recurrent,) = state_rows.read(metadata)
    assert (recurrent.start, recurrent.stores) == (Place(5), {1: Place(4), 2: Place(5), 3: Place(6)})
    assert (convolution.start, convolution.stores[3]) == (Place(4, 1), Place(4, 2))


def test_another_way_of_keeping_state_is_not_guessed_at():
    assert state_rows.read(SimpleNamespace(some_indices=torch.tensor([1]))) is None
    assert state_rows.read(mamba(block_idx_last_scheduled_token=[1])) is None
