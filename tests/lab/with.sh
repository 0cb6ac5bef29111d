# shellcheck shell=bash
# Shared by the tests and the demo: a lab of their own that is gone when they end.

cluster=$PWD/tests/lab/cluster
export LAB_NAME=moorline-$$ LAB_APP=$PWD/target/image/lab-app
unset LAB_DIR "${!CONSUL_@}"

step() { printf '\n\033[1m==> %s\033[0m\n' "$*"; }
[[ -t 1 && -z ${NO_COLOR:-} ]] || step() { printf '\n==> %s\n' "$*"; }

can_run_pods() { [[ $(uname) == Linux && $EUID == 0 ]]; }

lab_down() {
  trap - EXIT
  "$cluster" down
}

# lab_up [--no-node]
lab_up() {
  "$cluster" tools "$@"
  step "Starting a Kubernetes cluster ${1:+without a node}"
  trap lab_down EXIT
  "$cluster" up "$@"
  (($#)) || "$cluster" exec ctr images import target/image/moorline.tar >/dev/null
}

# suite NAME ARGUMENT...: builds outside the lab, whose network is closed, and runs inside.
suite() {
  cargo test --locked --workspace --test "$1" --no-run
  "$cluster" exec cargo test --locked --offline --workspace --test "$1" -- --ignored "${@:2}"
}
