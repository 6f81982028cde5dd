# shellcheck shell=bash
# Stands in for DevStack, and runs the plugin in the phases that are given, such as "stack install" or unstack.
# The caller sets DevStack's variables. A database is an SQLite file, and a running service is a file with its command.
set -o errexit

function sudo { "$@"; }
function is_service_enabled { [[ ",$ENABLED_SERVICES," == *",$1,"* ]]; }
function enable_service { ENABLED_SERVICES+=",$1"; }
function disable_service { ENABLED_SERVICES=${ENABLED_SERVICES//$1/}; }
function iniset { printf '[%s]\n%s = %s\n' "$2" "$3" "$4" >>"$1"; }
function recreate_database { : >"$DATA_DIR/$1.db"; }
function database_connection_url { echo "sqlite:///$DATA_DIR/$1.db"; }
function stop_process { rm "$DATA_DIR/$1.service"; }
function run_process {
    if is_service_enabled "$1"; then
        echo "$2" >"$DATA_DIR/$1.service"
    fi
}

# shellcheck source=devstack/settings
source "$DEST/shardsched/devstack/settings"
for phase in "$@"; do
    if [[ "$phase" == "stack install" ]] && is_service_enabled n-sch; then
        printf '[placement]\nauth_type = admin_token\ntoken = admin\nendpoint = http://127.0.0.1:1\n' >>"$NOVA_CONF"
    elif [[ "$phase" == "stack extra" ]]; then
        run_process n-sch nova-scheduler
    fi
    # shellcheck source=devstack/plugin.sh disable=SC2086
    source "$DEST/shardsched/devstack/plugin.sh" $phase
done
