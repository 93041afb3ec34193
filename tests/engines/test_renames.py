"""When vLLM renames what the probe reads, the place is still judged or the case is an error."""

import renamer

SPLIT = 'backend = "FLASHINFER"\nblock_size = 128\n'
PLAIN = 'backend = "FLASH_ATTN"\nblock_size = 64\n'
SPARSE = 'model = "tiny-sparse-mla"\nbackend = "FLASHMLA_SPARSE"\nblock_size = 64\n'
TABLES = {
    renamer.HARMLESS: SPLIT,
    renamer.PLACES_LOST: SPLIT,
    renamer.FAULTS_BEHIND_NEW_NAMES: SPLIT,
    renamer.ROW_COPY_LOST: SPARSE,
    renamer.ROW_COPY_RENAMED_AND_WIDE: SPARSE,
    renamer.MANAGER_SUBCLASSED: PLAIN,
    renamer.SLOT_KERNELS_COPY_LOST: PLAIN,
    renamer.GRAPH_MODE_LOST: PLAIN,
    renamer.SPLIT_TABLE_LOST: SPLIT,
    renamer.LAYERS_ALIASED: PLAIN,
    renamer.LAYERS_SHARED: PLAIN,
}
COMMON = 'gpu = "h100"\nlength = "reduced:256"\nchecks = "geometry"\neager = true\nrequired = true\n'


def errors(case, rule):
    findings = [each for each in case["findings"] if (each["rule"], each["severity"]) == (rule, "error")]
    return "\n".join(finding["message"] for finding in findings)


def test_a_renamed_place_is_still_judged_or_is_an_error(kvguard, pytester, in_engines):
    in_engines("renamer")
    tables = [f"[[matrix]]\n{COMMON}{table}engine = {{ seed = {seed} }}\n" for seed, table in TABLES.items()]
    pytester.makefile(".toml", suite="".join(tables))
    cases = kvguard("--kvguard-suite=suite.toml").cases.values()
    by_seed = dict(zip(TABLES, cases, strict=True))

    for harmless in (by_seed[renamer.HARMLESS], by_seed[renamer.LAYERS_SHARED]):
        assert (harmless["outcome"], harmless["findings"]) == ("passed", [])
        assert "group:0:geometry" in harmless["coverage"]["examined"]

    lost = {
        renamer.PLACES_LOST: ["no page_size", "no buffer paged_kv_indices", "model_state", "is a tuple"],
        renamer.ROW_COPY_LOST: [f"no buffer {renamer.ROW_COPY}"],
        renamer.SLOT_KERNELS_COPY_LOST: ["no attribute block_sizes_tensor"],
        renamer.GRAPH_MODE_LOST: ["cudagraph_mode.name"],
        renamer.SPLIT_TABLE_LOST: ["neither its attention group nor the tables split them"],
    }
    for seed, texts in lost.items():
        assert (by_seed[seed]["outcome"], by_seed[seed]["findings"]) == ("error", [])
        for text in texts:
            assert text in by_seed[seed]["reason"]

    faulty = by_seed[renamer.FAULTS_BEHIND_NEW_NAMES]
    assert "runner.step_state.max_model_len" in errors(faulty, "length-agrees")
    assert "scheduler.max_model_len" in errors(faulty, "length-agrees")
    assert "builder.tokens_per_page" in errors(faulty, "block-size-agrees")
    assert "split_table" in errors(faulty, "buffer-matches-table")
    assert "supported      48" in errors(faulty, "kernel-block-supported")
    assert "flat_rows" in errors(by_seed[renamer.ROW_COPY_RENAMED_AND_WIDE], "buffer-matches-table")
    assert "These share memory" in errors(by_seed[renamer.LAYERS_ALIASED], "views-disjoint")

    subclassed = by_seed[renamer.MANAGER_SUBCLASSED]
    assert [finding["rule"] for finding in subclassed["findings"]] == ["block-size-agrees"]
    assert "its kind, Forked, is unknown" in subclassed["coverage"]["reasons"]["group:0:geometry"]
