# buildkite-agent pipeline upload ci/buildkite/nightly.yml, from a scheduled build.
# The build's environment may set KVGUARD_SUITE, KVGUARD_QUEUE and KVGUARD_OTHER_VLLM.
# In a copy of ci/, the build's environment sets KVGUARD_SOURCE, and may set KVGUARD_VLLM or KVGUARD_INSTALL.

# Hosted agents keep compiled Triton kernels on this volume. Other agents keep them in their home folder.
cache: "/cache/bkcache/kvguard"

steps:
  # Shards merge only if they ran on one vLLM, and a release may come out between them.
  - label: "kvguard: choose vLLM"
    key: "resolve"
    command:
      - vllm=$$(ci/resolve-release pinned)
      - buildkite-agent meta-data set kvguard-pinned "$$vllm"
      - vllm=$$(ci/resolve-release "${KVGUARD_OTHER_VLLM:-newest}")
      - buildkite-agent meta-data set kvguard-newest "$$vllm"
    agents:
      queue: "${KVGUARD_QUEUE:-cpu}"

  - label: "kvguard nightly, pinned vLLM"
    key: "pinned"
    depends_on: "resolve"
    command:
      - KVGUARD_VLLM=$$(buildkite-agent meta-data get kvguard-pinned)
      - export KVGUARD_VLLM
      - bash -ec "$${KVGUARD_INSTALL:-}"
      - if [ -d /cache/bkcache ]; then export KVGUARD_CACHE=$${KVGUARD_CACHE:-/cache/bkcache/kvguard}; fi
      - if nvidia-smi -L 2>/dev/null; then ci/prepare-gpu "${KVGUARD_SUITE:-nightly}" --device auto --allow-partial; fi
      - >-
        KVGUARD_REPORT="shards/pinned/$$BUILDKITE_PARALLEL_JOB" ci/run-suite "${KVGUARD_SUITE:-nightly}"
        --kvguard-seed "$$BUILDKITE_BUILD_NUMBER" -n 2
        --kvguard-shard "$$((BUILDKITE_PARALLEL_JOB + 1))/$$BUILDKITE_PARALLEL_JOB_COUNT"
    parallelism: 8
    concurrency: 8
    concurrency_group: "kvguard/nightly-pinned"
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
    depends_on: "resolve"
    command:
      - KVGUARD_VLLM=$$(buildkite-agent meta-data get kvguard-newest)
      - export KVGUARD_VLLM
      - if [ -d /cache/bkcache ]; then export KVGUARD_CACHE=$${KVGUARD_CACHE:-/cache/bkcache/kvguard}; fi
      - if nvidia-smi -L 2>/dev/null; then ci/prepare-gpu "${KVGUARD_SUITE:-nightly}" --device auto --allow-partial; fi
      - >-
        KVGUARD_REPORT="shards/newest/$$BUILDKITE_PARALLEL_JOB" ci/run-suite "${KVGUARD_SUITE:-nightly}"
        --kvguard-seed "$$BUILDKITE_BUILD_NUMBER" -n 2
        --kvguard-shard "$$((BUILDKITE_PARALLEL_JOB + 1))/$$BUILDKITE_PARALLEL_JOB_COUNT"
    parallelism: 8
    concurrency: 8
    concurrency_group: "kvguard/nightly-newest"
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

  - label: "kvguard hunt"
    command:
      - bash -ec "$${KVGUARD_INSTALL:-}"
      - if [ -d /cache/bkcache ]; then export KVGUARD_CACHE=$${KVGUARD_CACHE:-/cache/bkcache/kvguard}; fi
      - corpus=$${KVGUARD_CACHE:-$$HOME/.cache/kvguard}/corpus
      - mkdir -p hunt "$$corpus"
      - ln -sfn "$$corpus" hunt/corpus
      - ci/hunt hunt --minutes 120 --seed "$$BUILDKITE_BUILD_NUMBER"
    agents:
      queue: "cpu"
    timeout_in_minutes: 180
    artifact_paths: "hunt/finds/*"
