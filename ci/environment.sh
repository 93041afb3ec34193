# shellcheck shell=bash
# Finds kvguard and vLLM for the scripts beside this file, which source it. Nothing here builds vLLM.
#
# KVGUARD_SOURCE     where kvguard is installed from: a folder, a wheel or a git URL
# KVGUARD_VLLM       "pinned" (the default), "installed", a release, or "newest"; see choose_python
# KVGUARD_RELEASES   where releases' environments are kept (default: .releases)

ci=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
checkout=$(dirname "$ci")

stop() {
    printf '%s\n' "ci/$(basename "$0"): $1" "${@:2}" >&2
    exit 2
}

require_uv() {
    command -v uv >/dev/null || stop "uv was not found. Install it: pip install uv"
}

# False once ci/ has been copied into another repository.
is_kvguard_checkout() {
    grep -qs '^name = "pytest-kvguard"' "$checkout/pyproject.toml"
}

# Sets `kvguard_source`. uv would look a bare name up on an index, where it can only be a stranger's package.
find_kvguard_source() {
    if [ -z "${KVGUARD_SOURCE:-}" ]; then
        is_kvguard_checkout || stop "This copy of ci/ cannot find kvguard, which is on no package index." \
            "Set KVGUARD_SOURCE to a checkout of kvguard, its wheel, or git+URL."
        kvguard_source=$checkout
    elif [ -e "$KVGUARD_SOURCE" ]; then
        kvguard_source=$(realpath -- "$KVGUARD_SOURCE")
    elif [[ $KVGUARD_SOURCE == *://* ]]; then
        kvguard_source=$KVGUARD_SOURCE
    else
        stop "KVGUARD_SOURCE is '$KVGUARD_SOURCE', which is neither a path that exists nor a URL." \
            "kvguard is on no package index. Name a checkout of it, its wheel, or git+URL."
    fi
}

# install_kvguard ARGUMENT...: into `python`'s environment, whatever the project's own uv settings.
# The shipped suites hand caches over by NIXL.
install_kvguard() {
    uv pip install --quiet --no-config --python "$python" --only-binary vllm \
        --reinstall-package pytest-kvguard "$@" "${kvguard_source#pytest-kvguard @ }[nixl]"
}

# omitting PACKAGE...: overrides that take these out of uv's resolution, and so leave them as they are.
omitting() {
    printf '%s; sys_platform == "never"\n' "$@"
}

# has_module PYTHON MODULE, without importing it. A folder of that name in the working directory is not it.
has_module() {
    PYTHONSAFEPATH=1 "$1" -c \
        'import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))' "$2" 2>/dev/null
}

# Sets `python` to the first of the user's environments that has the module, and fails if none has.
find_python_with() {
    local candidate
    for candidate in ${VIRTUAL_ENV:+"$VIRTUAL_ENV/bin/python"} "${UV_PROJECT_ENVIRONMENT:-.venv}/bin/python" python3; do
        if has_module "$candidate" "$1"; then
            python=$("$candidate" -c 'import sys; print(sys.executable)')
            return 0
        fi
    done
    return 1
}

use_locked_environment() {
    require_uv
    python=$(uv run --no-build-package vllm python -c 'import sys; print(sys.executable)')
}

use_installed_vllm() {
    find_python_with vllm || stop "vLLM is not installed in VIRTUAL_ENV, in .venv or for python3, and this script never builds it." \
        "Install the vLLM that you want to test first (in a fork: uv venv && VLLM_USE_PRECOMPILED=1 uv pip install -e .)," \
        "or set KVGUARD_VLLM to a release, such as 0.35.0, to test that stock wheel."
    # kvguard refuses to take another vLLM for the fork that it is run in.
    if [ "$1" = pinned ] && [ -f "$checkout/vllm/__init__.py" ] && [[ $(pwd -P)/ != "$checkout"/* ]]; then
        stop "Run this inside the fork in $checkout, or set KVGUARD_VLLM=installed to test that vLLM as it is."
    fi
    if [ -n "${KVGUARD_SOURCE:-}" ] || ! has_module "$python" pytest_kvguard; then
        find_kvguard_source
        require_uv
        local own=(vllm torch)
        if has_module "$python" nixl; then
            own+=(nixl)
        fi
        install_kvguard --compile-bytecode --overrides <(omitting "${own[@]}")
    fi
}

use_release() {
    local environment=${KVGUARD_RELEASES:-$checkout/.releases}/v$1 wanted=("vllm==$1")
    if [ "$1" = newest ]; then
        wanted=(--upgrade-package vllm vllm)
    fi
    find_kvguard_source
    require_uv
    [ -d "$environment" ] || uv venv --quiet --no-project --no-config "$environment"
    python=$(realpath -- "$environment")/bin/python
    install_kvguard --compile-bytecode "${wanted[@]}"
}

# Sets `vllm` to a value of KVGUARD_VLLM, in its one spelling.
read_vllm() {
    vllm=${1,,}
    vllm=${vllm#v}
    [[ $vllm =~ ^(pinned|installed|newest|[0-9][0-9a-z.+]*)$ ]] ||
        stop "'$1' names no vLLM. Use pinned, installed, newest, or a release such as 0.35.0."
}

# choose_python VLLM [OPTION...]: sets `python` to one that has kvguard and that vLLM, and puts its tools on PATH.
# `vllm_option` then goes beside the options.
choose_python() {
    read_vllm "$1"
    export KVGUARD_VLLM=$vllm
    if [ "$vllm" = pinned ] && is_kvguard_checkout && [[ $(pwd -P)/ == "$checkout"/* ]]; then
        use_locked_environment
    elif [ "$vllm" = pinned ] || [ "$vllm" = installed ]; then
        use_installed_vllm "$vllm"
    else
        use_release "$vllm"
    fi
    # In a fork kvguard must be told that another vLLM is meant. A later --kvguard-vllm would clash with it.
    vllm_option=()
    if [ "$vllm" != pinned ] && [ -f vllm/__init__.py ] && [[ ${*:2} != *-vllm[\ =]* ]]; then
        vllm_option=(--kvguard-vllm=installed)
    fi
    PATH=$(dirname "$python"):$PATH
    "$python" -P -c 'import importlib.util; print("Testing the vLLM in", *importlib.util.find_spec("vllm").submodule_search_locations)'
}

# run_pytest REPORT ARGUMENT...
run_pytest() {
    # With no paths, pytest loads tests/conftest.py and collects the whole project, which a suite does not need.
    # In a fork that would import the vllm/ folder in place of the installed vLLM, as would leaving out -P.
    local collect_nothing=()
    if [[ $* == *--kvguard-suite* ]] || [ -f vllm/__init__.py ]; then
        collect_nothing=(--rootdir=. -o "testpaths=${ci@Q}")
    fi
    "$python" -P -m pytest -p kvguard "${collect_nothing[@]}" "${vllm_option[@]}" --kvguard-report="$1" "${@:2}"
}

# forget_report FOLDER: a script that stops before kvguard starts must not leave an earlier run's report.
forget_report() {
    rm -f -- "$1"/report.{json,md,html,xml} "$1"/cases/*/{,*/}{engine.log,snapshots.json}
}

add_to_job_summary() {
    if [ -n "${GITHUB_STEP_SUMMARY:-}" ] && [ -f "$1/report.md" ]; then
        cat "$1/report.md" >>"$GITHUB_STEP_SUMMARY"
    fi
}
