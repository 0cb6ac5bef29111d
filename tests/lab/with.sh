# shellcheck shell=bash
# Shared by the tests and the demo: a lab of their own that is gone when they end.

cluster=$PWD/tests/lab/cluster
export LAB_NAME=moorline-$$ LAB_APP=$PWD/target/image/lab-app
unset LAB_DIR "${!CONSUL_@}"

step() { printf '\n\033[1m==> %s\033[0m\n' "$*"; }
[[ -t 1 && -z ${NO_COLOR:-} ]] || step() { printf '\n==> %s\n' "$*"; }

can_run_pods() { [[ $(uname) == Linux && $EUID == 0 ]]; }

# Refuses a LAB_* variable that names no program, and makes the others absolute.
check_supplied_programs() {
  local variable part
  for variable in LAB_CONSUL LAB_DATAPLANE LAB_ENVOY; do
    [[ -z ${!variable:-} || -f ${!variable} && -x ${!variable} ]] || { echo "$variable must be the path of a program" >&2 && exit 2; }
  done
  for part in ${LAB_CONSUL_K8S:+consul-k8s-control-plane consul-cni chart/Chart.yaml}; do
    [[ -f $LAB_CONSUL_K8S/$part ]] || { echo "LAB_CONSUL_K8S must be a folder that has $part" >&2 && exit 2; }
  done
  # The tests run in other folders.
  for variable in LAB_CONSUL LAB_DATAPLANE LAB_ENVOY LAB_CONSUL_K8S; do
    [[ -z ${!variable:-} ]] || export "$variable=$(realpath "${!variable}")"
  done
}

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
