# buildkite-agent pipeline upload ci/buildkite/pull-request.yml
# Agents need uv and a C compiler.
# In a copy of ci/, the build's environment sets KVGUARD_SOURCE, and may set KVGUARD_VLLM or KVGUARD_INSTALL.

# Hosted agents keep compiled Triton kernels on this volume. Other agents keep them in their home folder.
cache: "/cache/bkcache/kvguard"

steps:
  - label: "kvguard {{matrix}} (virtual GPU)"
    command:
      - bash -ec "$${KVGUARD_INSTALL:-}"
      - if [ -d /cache/bkcache ]; then export KVGUARD_CACHE=$${KVGUARD_CACHE:-/cache/bkcache/kvguard}; fi
      # In a fork it is the pull request that must be checked, whichever vLLM is installed.
      - if [ -f vllm/__init__.py ]; then set -- --kvguard-vllm=.; fi
      - ci/run-suite {{matrix}} --kvguard-device virtual -n 2 "$$@"
    matrix: ["smoke", "regressions", "pull-request"]
    agents:
      queue: "cpu"
    timeout_in_minutes: 30
    artifact_paths: "kvguard-report/**/*"
