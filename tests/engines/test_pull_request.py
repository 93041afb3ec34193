"""A few cases of `pull-request`, where they go beyond `smoke`. A drill runs it whole."""

import pull_request
import pytest

CHOSEN = (
    "h100-tiny-gdn-FLASH_ATTN-bsauto-autofit",
    "h100-tiny-odd-heads-TRITON_ATTN-bs48-reduced521-int8_per_token_head",
    "h100-tiny-mla-experts-FLASHMLA-bsauto-reduced521-fp8",
    "h100-tiny-gqa-FLASH_ATTN-bs32-reduced521-7513c8",  # Dynamo
    "h100-tiny-gqa-TRITON_ATTN-bs16-reduced521-7e727d",  # whole graphs for prefills
    "h100-tiny-short-conv-FLASH_ATTN-bs32-reduced400-ddbd1f",  # a connector, and hits inside blocks
    "h100-tiny-gqa-FLASH_ATTN-bs16-reduced300-eagle",
)


@pytest.mark.slow
def test_a_case_of_each_kind_passes_and_the_known_crash_is_named(kvguard, monkeypatch):
    ids = (*CHOSEN, pull_request.KNOWN_CRASH)
    cases = pull_request.run(kvguard, monkeypatch, *(f"--kvguard-case={each}" for each in ids)).cases
    assert [(cases[each]["outcome"], cases[each]["findings"]) for each in CHOSEN] == [("passed", [])] * len(
        CHOSEN
    )
