"""The workloads against vLLM's own scheduler, in one run, since each run pays for importing vLLM."""

import cache_breaker

HITS = 'length = "reduced:200"\neager = true\nworkloads = "prefix-hits"\n'
POOL = 'workloads = ["prefix-hits", "eviction", "preemption"]\n'
RECORDS = (
    'block_size = 16\nlength = "reduced:99"\neager = true\nworkloads = ["chunked-prefill", "eviction"]\n'
)
TURNS = 'block_size = 16\nlength = "reduced:99"\neager = true\nworkloads = "conversation"\n'
FILLED = TURNS.replace("conversation", "preemption")
SALTS = TURNS.replace("conversation", "cache-salts")
IN_FLIGHT = TURNS.replace("conversation", "interruptions")
STATES = 'model = "tiny-mamba2"\nlength = "reduced"\neager = true\nworkloads = "eviction"\n'
WORDS = 'block_size = 16\nlength = "reduced:99"\neager = true\nworkloads = "structured-output"\n'
IMAGES = 'model = "tiny-vision"\nlength = "reduced:300"\neager = true\nworkloads = ["aborts", "images"]\n'
KEPT = (
    'model = "tiny-sliding"\nblock_size = 16\nlength = "reduced:521"\neager = true\nworkloads = "retention"\n'
)
INTERVAL = "prefix_cache_retention_interval = 96"
KEPT_STATES = KEPT.replace("tiny-sliding", "tiny-short-conv")
SHORTER_THAN_STEPS = "prefix_cache_retention_interval = 32, max_num_batched_tokens = 48"
GRAMMARS = 'structured_outputs_config = { backend = "xgrammar" }'
EVENTS = 'kv_events_config = { enable_kv_cache_events = true, publisher = "null" }'
# Each case's own table, its engine arguments, and the workload rules that it must break.
CASES = [
    (
        'block_size = 16\nlength = "autofit:256"\nworkloads = "preemption"\n',
        "long_prefill_token_threshold = 7",
        set(),
    ),
    (f'length = "full"\ncore = "separate"\n{POOL}', "", set()),
    (f'model = "tiny-sliding"\nblock_size = 64\nlength = "reduced:200"\n{POOL}', "", set()),
    ('block_size = 1024\nlength = "autofit"\nworkloads = "one-token-prompts"\n', "", set()),
    (HITS, "enable_prefix_caching = false", set()),
    (HITS, f"seed = {cache_breaker.NEVER_HITS}", {"cached-prefix-hits"}),
    (HITS, f"seed = {cache_breaker.MISSES_UNTIL_RESET}", {"cached-prefix-hits"}),
    (HITS, f"seed = {cache_breaker.IGNORES_RESETS}", {"no-hit-after-reset"}),
    (HITS, f"seed = {cache_breaker.TURNS_CACHING_OFF}", {"cached-prefix-hits"}),
    (TURNS, "", set()),
    (TURNS, f"seed = {cache_breaker.CACHES_NO_LAST_STEP}", {"cached-prefix-hits"}),
    (KEPT, f"{INTERVAL}, {EVENTS}", set()),
    (KEPT, f"seed = {cache_breaker.EVICTS_WHAT_IT_FREES}, {INTERVAL}", {"cached-prefix-hits"}),
    (KEPT_STATES, f"{SHORTER_THAN_STEPS}, {EVENTS}", set()),
    (KEPT_STATES, f"seed = {cache_breaker.SWAPS_KINDS}, {EVENTS}", {"events-mirror-cache"}),
    (KEPT_STATES, f"seed = {cache_breaker.KEEPS_NO_INTERVAL}, {SHORTER_THAN_STEPS}", {"cached-prefix-hits"}),
    (KEPT, f"seed = {cache_breaker.SWAPS_KINDS}, {EVENTS}", {"events-mirror-cache"}),
    (WORDS, GRAMMARS, set()),
    (WORDS, f"seed = {cache_breaker.MASKS_NOTHING}, {GRAMMARS}", {"output-follows-grammar"}),
    (TURNS.replace("conversation", "stream-past-length"), "seed = 1", set()),
    (IN_FLIGHT, "seed = 2", set()),
    (IN_FLIGHT, f"seed = {cache_breaker.NEVER_PAUSES}", {"pause-holds"}),
    (IN_FLIGHT, f"seed = {cache_breaker.RESTARTS_NOTHING}", {"no-hit-after-reset"}),
    (STATES, "", set()),
    (STATES, f"seed = {cache_breaker.ZEROES_NOTHING}", {"state-bytes-cleared"}),
    (RECORDS, EVENTS, set()),
    (RECORDS, f"seed = {cache_breaker.UNDERESTIMATES}", {"allocation-within-estimate"}),
    (RECORDS.replace(', "eviction"', ""), f"seed = {cache_breaker.LOSES_A_LINK}", {"free-queue-intact"}),
    (RECORDS, f"seed = {cache_breaker.KEEPS_REQUESTS}", {"request-is-forgotten"}),
    (RECORDS, f"seed = {cache_breaker.LOSES_ENCODER_SLOT}", {"encoder-cache-balances"}),
    (IMAGES, f"seed = {cache_breaker.LOSES_ENCODER_SLOT}", {"encoder-cache-balances"}),
    (RECORDS, f"seed = {cache_breaker.HIDES_EVICTIONS}, {EVENTS}", {"events-mirror-cache"}),
    (RECORDS, f"seed = {cache_breaker.TELLS_NO_PARENT}, {EVENTS}", {"events-mirror-cache"}),
    (RECORDS, f"seed = {cache_breaker.PUBLISHES_NOTHING}, {EVENTS}", {"events-mirror-cache"}),
    (RECORDS, f"seed = {cache_breaker.TELLS_NO_KIND}, {EVENTS}", {"events-mirror-cache"}),
    (IMAGES, f"seed = {cache_breaker.TELLS_NO_IMAGE}, {EVENTS}", {"events-mirror-cache"}),
    (FILLED, f"seed = {cache_breaker.KEEPS_HASHES}", {"hash-index-intact"}),
    (FILLED.replace("preemption", "aborts"), f"seed = {cache_breaker.KEEPS_A_PLACE}", {"free-queue-intact"}),
    (SALTS, f"seed = 3, {EVENTS}", set()),
    (SALTS, f"seed = {cache_breaker.TELLS_NO_SALT}, {EVENTS}", {"events-mirror-cache"}),
]
SUITE = '[[matrix]]\nbackend = "FLASH_ATTN"\nchecks = "ledger"\n{}engine = {{ {} }}\n'
OTHER_ORDER = SUITE.format(KEPT, f"seed = {cache_breaker.EVICTS_NEWEST}, {INTERVAL}")
TOO_LONG = (
    '[[matrix]]\nbackend = "FLASH_ATTN"\nblock_size = 16\nlength = "autofit:2047"\nchecks = "geometry"\n'
)


def test_a_healthy_scheduler_passes_and_a_broken_cache_does_not(kvguard, pytester, in_engines):
    in_engines("cache_breaker")
    tables = [SUITE.format(table, engine) for table, engine, _ in CASES]
    pytester.makefile(".toml", suite="".join([*tables, OTHER_ORDER, TOO_LONG]))
    *cases, other_order, too_long = kvguard("--kvguard-suite", "suite.toml").cases.values()

    for case, (_, _, rules) in zip(cases, CASES, strict=True):
        broken = {finding["rule"] for finding in case["findings"] if finding["check"] == "workload"}
        assert (case["outcome"], broken) == ("failed" if rules else "passed", rules), case["reason"]
    warnings = [(finding["rule"], finding["severity"]) for finding in other_order["findings"]]
    assert (other_order["outcome"], warnings) == ("passed", [("cached-prefix-hits", "warning")])
    assert too_long["outcome"] == "error"
    assert "Name a shorter one, of 2032 at most" in too_long["reason"]
