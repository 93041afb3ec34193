# buildkite-agent pipeline upload ci/buildkite/nightly.yml, from a scheduled build.
# The build's environment may set KVGUARD_SUITE, KVGUARD_QUEUE and KVGUARD_OTHER_VLLM.
steps:
  - label: "kvguard nightly, pinned vLLM"
    key: "pinned"
    command: >-
      KVGUARD_REPORT="shards/pinned/$$BUILDKITE_PARALLEL_JOB" ci/run-suite "${KVGUARD_SUITE:-nightly}"
      --kvguard-seed "$$BUILDKITE_BUILD_NUMBER" -n 2
      --kvguard-shard "$$((BUILDKITE_PARALLEL_JOB + 1))/$$BUILDKITE_PARALLEL_JOB_COUNT"
    parallelism: 8
    env:
      KVGUARD_VLLM: "pinned"
    agents:
      queue: "${KVGUARD_QUEUE:-cpu}"
    timeout_in_minutes: 360
    artifact_paths: "shards/pinned/**/*"

  - label: "kvguard nightly, pinned vLLM: merge"
    depends_on: "pinned"
    allow_dependency_failure: true
    command:
      - buildkite-agent artifact download "shards/pinned/*/report.json" .
      - ci/merge-reports merged shards/pinned/*
    agents:
      queue: "cpu"
    artifact_paths: "merged/*"

  - label: "kvguard nightly, newest vLLM"
    key: "newest"
    command: >-
      KVGUARD_REPORT="shards/newest/$$BUILDKITE_PARALLEL_JOB" ci/run-suite "${KVGUARD_SUITE:-nightly}"
      --kvguard-seed "$$BUILDKITE_BUILD_NUMBER" -n 2
      --kvguard-shard "$$((BUILDKITE_PARALLEL_JOB + 1))/$$BUILDKITE_PARALLEL_JOB_COUNT"
    parallelism: 8
    env:
      KVGUARD_VLLM: "${KVGUARD_OTHER_VLLM:-newest}"
    agents:
      queue: "${KVGUARD_QUEUE:-cpu}"
    timeout_in_minutes: 360
    artifact_paths: "shards/newest/**/*"

  - label: "kvguard nightly, newest vLLM: merge"
    depends_on: "newest"
    allow_dependency_failure: true
    command:
      - buildkite-agent artifact download "shards/newest/*/report.json" .
      - ci/merge-reports merged shards/newest/*
    agents:
      queue: "cpu"
    artifact_paths: "merged/*"
