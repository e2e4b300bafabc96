# shellcheck shell=bash
# Sourced by the other scripts: makes .venv, puts it on PATH, and sees that a broker can run.
# PYTHON picks the interpreter for a new .venv.

set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

say() { echo "setup: $*" >&2; }
fail() { say "$*"; exit 1; }
# Debian keeps PostgreSQL's server off PATH.
have() { command -v "$1" >/dev/null || compgen -G "/usr/lib/postgresql/*/bin/$1" >/dev/null; }

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# The package that holds program $2 under package manager $1.
package_of() {
    case $1:$2 in
        apt-get:promtool) apt-cache show promtool 2>/dev/null | grep -q . && echo promtool || echo prometheus ;;
        dnf:postgres) echo postgresql-server ;;
        *:postgres) echo postgresql ;;
        brew:npm) echo node ;;
        brew:redis-server) echo redis ;;
        pacman:redis-server) echo valkey ;;
        dnf:redis-server | dnf:npm | dnf:promtool) echo "/usr/bin/$2" ;;
        brew:rabbitmq-server | pacman:rabbitmq-server) echo rabbitmq ;;
        *:promtool) echo prometheus ;;
        *) echo "$2" ;;
    esac
}

# Debian starts the servers it installs, some on every interface. The scripts start their own.
apt_install() {
    local package
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@"
    [ -d /run/systemd/system ] || return 0
    for package; do
        case $package in
            rabbitmq-server | redis-server | prometheus | postgresql) as_root systemctl disable --now "$package" ;;
        esac
    done
}

install_programs() {
    local manager program answer packages=()
    for manager in apt-get dnf pacman brew none; do have "$manager" && break; done
    [ "$manager" != none ] || fail "install $*, then run this again"
    if [ -t 0 ] && [ -z "${CI:-}" ]; then
        read -r -p "setup: install $* with $manager? [y/N] " answer
        [[ $answer == [yY]* ]] || fail "nothing installed. Install $*, then run this again"
    fi
    say "installing $* with $manager"
    if [ "$manager" = apt-get ]; then as_root apt-get update -qq >&2; fi
    for program; do packages+=("$(package_of "$manager" "$program")"); done
    case $manager in
        apt-get) apt_install "${packages[@]}" ;;
        dnf) as_root dnf install -y "${packages[@]}" ;;
        pacman) as_root pacman -S --needed --noconfirm "${packages[@]}" ;;
        brew) brew install "${packages[@]}" ;;
    esac >&2
}

# Install those of the named programs that are missing.
need() {
    local program missing=()
    for program; do have "$program" || missing+=("$program"); done
    [ ${#missing[@]} = 0 ] || install_programs "${missing[@]}"
}

find_python() {
    local python
    for python in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    fail "twopool needs Python 3.11 or later: install it, or name it in PYTHON"
}

make_environment() {
    local python wanted stamp=$ROOT/.venv/installed
    if [ ! -x "$ROOT/.venv/bin/python" ]; then
        python=$(find_python)
        "$python" -c 'import ensurepip' 2>/dev/null || install_programs "${python##*/}-venv"
        "$python" -m venv "$ROOT/.venv"
    fi
    export PATH=$ROOT/.venv/bin:$PATH
    wanted=$(cat "$ROOT/pyproject.toml" "$ROOT/constraints.txt" | cksum)
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
        say "installing Python packages into .venv"
        python -m ensurepip >/dev/null
        python -m pip install --quiet 'pip>=25.1' >&2 # the first to know --group
        (cd "$ROOT" && python -m pip install --quiet --constraint constraints.txt \
            --editable '.[redis,otel,plot,docker,django,sqlalchemy,console]' --group dev >&2)
        echo "$wanted" >"$stamp"
    fi
}

ensure_broker() {
    [ -n "${TWOPOOL_TEST_BROKER:-}" ] ||
        python -c 'from twopool.devbroker.installed import find; exit(not find("rabbitmq-server"))' ||
        docker info >/dev/null 2>&1 ||
        install_programs rabbitmq-server
}

make_environment
ensure_broker
