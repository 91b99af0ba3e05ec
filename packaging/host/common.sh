# shellcheck shell=bash
# Shared by the scripts that run on the Terraform module's hosts. Exports the variables of host.env, which the module writes.

release_directory=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
set -a
# shellcheck source=/dev/null
source "$release_directory/etc/host.env"
set +a

fail() {
    echo "error: $*" >&2
    exit 1
}

# has_service NAME
has_service() {
    local service=$1
    [[ ,$SERVICES, == *,$service,* ]]
}

# install_if_missing COMMAND PACKAGE
# Installs PACKAGE unless COMMAND is on PATH.
install_if_missing() {
    local command_name=$1 package=$2
    if ! command -v "$command_name" >/dev/null; then
        retry_command 5 dnf install --quiet --assumeyes "$package"
    fi
}

# retry_command MAX_ATTEMPTS COMMAND...
# Runs COMMAND every 3 s until it succeeds. Returns the status of the last attempt.
retry_command() {
    local max_attempts=$1
    shift
    local attempt
    for ((attempt = 1; attempt < max_attempts; attempt++)); do
        if "$@"; then
            return 0
        fi
        sleep 3
    done
    "$@"
}

# Prints the `signals` object of the cluster's status, as JSON. Only control hosts can call this.
get_signals() {
    "$release_directory/bin/drystone" status --json --admin "https://$ADDRESS:7380" --secrets-file /etc/drystone/keys |
        jq --exit-status .signals
}
