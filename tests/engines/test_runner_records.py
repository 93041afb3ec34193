"""The audits of a runner's records and memory, in one run, since each run pays for importing vLLM."""

import record_breaker as breaker

SMALL = 'length = "reduced:200"\nchecks = "ledger"\n'
PLAIN = f'{SMALL}backend = "FLASH_ATTN"\nblock_size = 16\neager = true\nworkloads = "aborts"\n'
SPARSE = f'{SMALL}model = "tiny-sparse-mla"\neager = true\nworkloads = "chunked-prefill"\n'
QUANTISED = PLAIN.replace("FLASH_ATTN", "TRITON_ATTN") + 'kv_cache_dtype = "int8_per_token_head"\n'
DRAFTER = PLAIN.replace("aborts", "shared-blocks") + 'speculation = "eagle"\n'
HASHES = 'length = "reduced:200"\nchecks = "hashes"\neager = true\nspeculation = "eagle"\n'
IMAGES = PLAIN.replace("aborts", "crowded-images").replace("200", "521") + 'model = "tiny-vision"\n'
ONE_IMAGE = ", encoder_cache_size = 1"
LOADS = PLAIN.replace("aborts", "failed-load")
WINDOW = 'model = "tiny-sliding"\n'  # whose two groups fail as a whole
STORE = ", kv_offloading_size = 0.05"
KINDS = f'{SMALL}model = "tiny-sliding"\neager = true\nworkloads = "aborts"\n'
MEMORY = 'length = "reduced:200"\nchecks = ["ledger", "memory"]\nworkloads = "aborts"\n'
FIXED = ", enable_extensible_kv_cache = false"
ADAPTED = MEMORY + 'waive = "feature:lora"\n'
SLEEPER = MEMORY.replace("aborts", "sleep")
SLEEPS = ", enable_sleep_mode = true"
ADAPTERS = ", enable_lora = true, max_lora_rank = 8"
BY_KIND = ', attention_config = { backend_per_kind = { sliding_window = "TRITON_ATTN" } }'
# Each case's own table, its seed, its other engine arguments, and the rules that it must break.
CASES = [
    (PLAIN, 1, "", set()),
    (PLAIN, breaker.LOW_BOUND, "", {"metadata-agrees"}),
    (PLAIN, breaker.KEEPS_REQUESTS, "", {"request-is-forgotten"}),
    (PLAIN, breaker.LOSES_HISTORY, "", {"history-matches-inputs"}),
    (SPARSE, 1, "", set()),
    (SPARSE, breaker.SHORT_INDEX, "", {"indexer-sees-context"}),
    (QUANTISED, 1, "", set()),
    (QUANTISED, breaker.NAMES_ARGUMENTS, "", set()),
    (QUANTISED, breaker.SHIFTS_VALUES, "", {"attention-matches-inputs"}),
    (DRAFTER, 1, "", set()),
    (DRAFTER, breaker.HASHES_NO_NEXT_TOKEN, "", {"cache-hit-holds-chain"}),
    (HASHES, 1, "", set()),
    (HASHES, breaker.HASHES_NO_NEXT_TOKEN, "", {"hash-follows-content"}),
    (HASHES, breaker.FORGETS_IMAGES, "", {"hash-ignores-steps"}),
    (IMAGES, 1, ONE_IMAGE, set()),
    (IMAGES, breaker.KEEPS_ENCODED, ONE_IMAGE, {"encoder-output-is-freed"}),
    (LOADS, 1, STORE, set()),
    (LOADS, breaker.LOSES_LOAD_ERRORS, STORE, {"failed-load-is-reported"}),
    (LOADS + WINDOW, 1, STORE, set()),
    (LOADS + WINDOW, breaker.LOSES_LOAD_ERRORS, STORE, {"failed-load-is-reported"}),
    (KINDS, 1, BY_KIND, set()),
    (KINDS, breaker.ONE_BACKEND, BY_KIND, {"backend-as-asked"}),
    (MEMORY, 1, "", set()),
    (MEMORY, breaker.KEEPS_GRAPHS, "", {"shutdown-frees-memory"}),
    (MEMORY, breaker.STAYS_MAPPED, "", {"shutdown-frees-memory"}),
    (MEMORY, breaker.CAPS_TOO_LOW, "", {"allocator-has-room"}),
    (MEMORY, 1, FIXED, set()),
    (MEMORY, breaker.KEEPS_CACHE, FIXED, {"shutdown-frees-memory"}),
    (MEMORY, breaker.KEEPS_PROFILED_CACHE, FIXED, {"profiling-frees-memory"}),
    (ADAPTED, breaker.DROPS_ADAPTERS, ADAPTERS, set()),
    (ADAPTED, breaker.KEEPS_MODEL, ADAPTERS, {"shutdown-frees-memory"}),  # beside the known bug
    (SLEEPER, 1, SLEEPS, set()),
    (SLEEPER, breaker.SLEEPS_WITH_PAGES, SLEEPS, {"sleep-frees-memory"}),
    (SLEEPER, 1, SLEEPS + FIXED, set()),
    (SLEEPER, breaker.SLEEPS_WITH_ALL, SLEEPS + FIXED, {"sleep-frees-memory"}),
    (SLEEPER, breaker.HAS_NO_POOL, SLEEPS + FIXED, {"sleep-frees-memory"}),
]


def test_a_healthy_runner_passes_and_each_broken_record_is_named(kvguard, pytester, in_engines):
    in_engines("record_breaker")
    tables = [f"[[matrix]]\n{table}engine = {{ seed = {seed}{more} }}\n" for table, seed, more, _ in CASES]
    unseen = f"[[matrix]]\n{QUANTISED}engine.seed = {breaker.GOES_ROUND_FORWARD}\n"
    pytester.makefile(".toml", suite="".join([*tables, unseen]))
    *cases, unseen = kvguard("--kvguard-suite", "suite.toml").cases.values()

    assert (unseen["outcome"], unseen["findings"]) == ("error", [])
    assert "whose cache is quantised" in unseen["reason"]

    found = [(case["outcome"], {finding["rule"] for finding in case["findings"]}) for case in cases]
    assert found == [("failed" if rules else "passed", rules) for *_, rules in CASES]
    for case, (table, _, more, _) in zip(cases, CASES, strict=True):
        assert (case["metrics"].get("quantised_queries", 0) > 0) == (table == QUANTISED)
        assert case["metrics"].get("profiled_with_cache", 0) == (FIXED in more)
