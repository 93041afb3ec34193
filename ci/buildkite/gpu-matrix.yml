# buildkite-agent pipeline upload ci/buildkite/gpu-matrix.yml
# Agents need uv, and queues named h100, b200 and cpu.
steps:
  - label: "kvguard h100"
    key: "h100"
    command: >-
      KVGUARD_REPORT="shards/h100/$$BUILDKITE_PARALLEL_JOB" ci/run-suite h100 --kvguard-device real
      --kvguard-shard "$$((BUILDKITE_PARALLEL_JOB + 1))/$$BUILDKITE_PARALLEL_JOB_COUNT"
    parallelism: 4
    agents:
      queue: "h100"
    timeout_in_minutes: 720
    artifact_paths: "shards/h100/**/*"

  - label: "kvguard h100: merge"
    depends_on: "h100"
    allow_dependency_failure: true
    command:
      - buildkite-agent artifact download "shards/h100/*/report.json" .
      - ci/merge-reports merged shards/h100/*
    agents:
      queue: "cpu"
    artifact_paths: "merged/*"

  - label: "kvguard b200"
    key: "b200"
    command: >-
      KVGUARD_REPORT="shards/b200/$$BUILDKITE_PARALLEL_JOB" ci/run-suite b200 --kvguard-device real
      --kvguard-shard "$$((BUILDKITE_PARALLEL_JOB + 1))/$$BUILDKITE_PARALLEL_JOB_COUNT"
    parallelism: 4
    agents:
      queue: "b200"
    timeout_in_minutes: 720
    artifact_paths: "shards/b200/**/*"

  - label: "kvguard b200: merge"
    depends_on: "b200"
    allow_dependency_failure: true
    command:
      - buildkite-agent artifact download "shards/b200/*/report.json" .
      - ci/merge-reports merged shards/b200/*
    agents:
      queue: "cpu"
    artifact_paths: "merged/*"
