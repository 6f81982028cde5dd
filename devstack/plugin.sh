# shellcheck shell=bash
# A DevStack plugin that runs shardsched in place of nova-scheduler. DevStack sources it with a mode and a phase.

function install_shardsched {
    if [[ "$OFFLINE" == True ]]; then
        return
    fi
    "$SHARDSCHED_PYTHON" -m venv --clear "$SHARDSCHED_VENV"
    "$SHARDSCHED_VENV/bin/pip" install --editable "$SHARDSCHED_DIR"
    # With this setting, every database URL names an SQLAlchemy plugin that comes with DevStack.
    if [[ "$MYSQL_GATHER_PERFORMANCE" == True ]]; then
        "$SHARDSCHED_VENV/bin/pip" install "$TOP_DIR/tools/dbcounter"
    fi
}

function configure_shardsched {
    # n-sch stays enabled until this phase, because DevStack writes nova.conf's [placement] only for it or for n-cpu.
    disable_service n-sch
    recreate_database shardsched
    sudo install -d -o "$STACK_USER" "$(dirname "$SHARDSCHED_CONF")"
    install -m 600 /dev/null "$SHARDSCHED_CONF"
    iniset "$SHARDSCHED_CONF" shardsched_database connection "$(database_connection_url shardsched)"
    iniset "$SHARDSCHED_CONF" placement_database connection "$(database_connection_url placement)"
    iniset "$SHARDSCHED_CONF" out_of_tree python "$PYTHON"
}

function start_shardsched {
    local files="--config-file $NOVA_CONF --config-file $SHARDSCHED_CONF"
    run_process shardsched "$SHARDSCHED_VENV/bin/shardsched-nova-scheduler $files"
}

function cleanup_shardsched {
    sudo rm -rf "$SHARDSCHED_VENV" "$SHARDSCHED_CONF"
}

if is_service_enabled shardsched; then
    case "$1 ${2:-}" in
        "stack install") install_shardsched ;;
        "stack post-config") configure_shardsched ;;
        # Placement has started by this phase.
        "stack extra") start_shardsched ;;
        "unstack "*) stop_process shardsched ;;
        "clean "*) cleanup_shardsched ;;
    esac
fi
