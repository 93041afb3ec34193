# buildkite-agent pipeline upload ci/buildkite/pull-request.yml
# Agents need uv and a C compiler.
steps:
  - label: "kvguard {{matrix}} (virtual GPU)"
    command: "ci/run-suite {{matrix}} --kvguard-device virtual -n 2"
    matrix: ["smoke", "regressions"]
    agents:
      queue: "cpu"
    timeout_in_minutes: 30
    artifact_paths: "kvguard-report/**/*"
