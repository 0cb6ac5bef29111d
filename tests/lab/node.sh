# shellcheck shell=bash disable=SC2154 # The variables are those of `cluster`.
# The part of the lab that needs root: its namespaces, containerd, the kubelet, kube-proxy and DNS.

start_namespaces() {
  ip netns add "$name"
  # A bridge without ports gives the node an address and a default route that leads nowhere.
  ip -netns "$name" -batch - <<END
link set lo up
link add node0 up type bridge
address add $address/24 dev node0
route add default dev node0
END
  # All processes and mounts end with this pid 1, which reaps orphans by ignoring SIGCHLD.
  nsenter --net="/run/netns/$name" setsid unshare --pid --fork --mount-proc \
    env --ignore-signal=CHLD sleep infinity </dev/null >"$dir/log/init.log" 2>&1 &
  await init pgrep --parent $! --exact sleep
  pgrep --parent $! >"$dir/init.pid"
  disown
}

# Joins the bridges of this node and of the first, and has each route to the other's pods.
link_to_first_node() {
  ip -netns "$first_name" -batch - <<END
link add to-second up master node0 type veth peer name to-first netns $name
address add fd00:10::1/64 dev node0 nodad
route add $pod_cidr via $address
route add $pod_cidr_v6 via fd00:10::2
END
  ip -netns "$name" -batch - <<END
link set to-first up master node0
address add fd00:10::2/64 dev node0 nodad
route add $first_pod_cidr via $first_address
route add $first_pod_cidr_v6 via fd00:10::1
END
}

isolate_node() {
  local path setting
  # containerd, the CNI plugins and the kubelet write to fixed paths under these, so the lab's own files lie elsewhere.
  for path in /run /var/lib /var/log; do
    inside mount -t tmpfs tmpfs $path
  done
  # The kubelet sets these machine-wide values unless they already read as it wants them.
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    path=$dir/sysctl/${setting%=*}
    install -D /dev/stdin "$path" <<<"${setting#*=}"
    inside mount --bind "$path" "/proc/sys/${setting%=*}"
  done
  # Mounts made for a pod must reach its containers.
  inside mount --make-rshared /
  inside sysctl -q net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1 net.ipv6.conf.default.accept_dad=0
  for path in $(cgroup_dirs); do
    mkdir -p "$path"
  done
  # With cgroup v2 alone, the kubelet needs these handed down to its root, and systemd hands down only some.
  if [[ -f /sys/fs/cgroup/cgroup.controllers ]]; then
    for setting in cpu cpuset hugetlb memory pids; do
      ! grep -qw $setting /sys/fs/cgroup/cgroup.controllers || echo "+$setting" >/sys/fs/cgroup/cgroup.subtree_control
    done
  fi
}

cgroup_dirs() { findmnt -nlo TARGET -t cgroup,cgroup2 | sed "s|\$|/$cgroup|"; }

start_containerd() {
  local applet more_plugins="" root=$dir/busybox ranges="[{\"subnet\": \"$pod_cidr\"}]"
  [[ ${LAB_IPV6:-} == false ]] || ranges+=", [{\"subnet\": \"$pod_cidr_v6\"}]"
  # A test may install a further plugin, which must not outlive this lab.
  mkdir "$dir/cni-bin"
  ln -s "$tools"/lib/cni/* "$dir/cni-bin"
  if [[ ${LAB_CNI_STAND_IN:-} == true ]]; then
    install "$here/cni-stand-in" "$dir/cni-bin"
    more_plugins=', {"type": "cni-stand-in"}'
  fi
  install -D /dev/stdin "$dir/cni/lab.conflist" <<END
{"cniVersion": "1.0.0", "name": "lab", "plugins": [{
  "type": "bridge", "bridge": "pods0", "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "ranges": [$ranges]}}$more_plugins]}
END
  # A DaemonSet mounts the same paths on every node.
  if [[ $dir != "$first_dir" ]]; then
    inside mount --bind "$dir/cni-bin" "$first_dir/cni-bin"
    inside mount --bind "$dir/cni" "$first_dir/cni"
  fi
  cat >"$dir/containerd.toml" <<END
version = 2
root = "$dir/containerd"
state = "/run/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
grpc.address = "$CONTAINERD_ADDRESS"

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "pause:lab"
# Lowering an OOM score takes CAP_SYS_RESOURCE, which root does not have everywhere.
restrict_oom_score_adj = true
disable_apparmor = true
cni = { bin_dir = "$dir/cni-bin", conf_dir = "$dir/cni" }
END
  start containerd --config "$dir/containerd.toml"
  await containerd ctr --connect-timeout=1s version
  install -D "$(command -v busybox)" "$root/bin/busybox"
  for applet in $(busybox --list); do
    [[ $applet == busybox ]] || ln -s busybox "$root/bin/$applet"
  done
  install -dm 1777 "$root/tmp"
  [[ ! -f ${LAB_APP:-} ]] || install "$LAB_APP" "$tools/bin/etcd" "$tools/bin/etcdctl" "$root/bin"
  import_image busybox:lab "$root" /bin/busybox
  import_image pause:lab "$root" /bin/sleep 2147483647
}

# start_kubelet FLAG...
start_kubelet() {
  cat >"$dir/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://$CONTAINERD_ADDRESS
authentication: {x509: {clientCAFile: "$first_dir/ca.crt"}}
cgroupRoot: /$cgroup
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: 0
clusterDomain: cluster.local
clusterDNS: [$first_address]
resolvConf: ""
podLogsDir: $dir/log/pods
volumePluginDir: $dir/volume-plugins
# A collected image cannot be pulled again.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
END
  start kubelet --config="$dir/kubelet.yaml" --kubeconfig="$KUBECONFIG" --root-dir="$dir/kubelet" \
    --cert-dir="$dir/kubelet/pki" --hostname-override="$node" --node-ip="$address" "$@"
  await kubelet kube get node "$node"
  # The pods' IPv6 range is left undeclared, as with a network plugin that has its own.
  kube patch node "$node" --patch "{\"spec\": {\"podCIDR\": \"$pod_cidr\"}}" >/dev/null
  # The size of the conntrack table is machine-wide; 0 leaves it alone.
  start kube-proxy --kubeconfig="$KUBECONFIG" --hostname-override="$node" --cluster-cidr=10.244.0.0/23 \
    --conntrack-max-per-core=0 --oom-score-adj=0
  await kubelet node_is_ready
  await kube-proxy kube --server=https://10.96.0.1 --request-timeout=1s get --raw /readyz
}

start_scheduler_and_dns() {
  cat >"$dir/Corefile" <<END
. {
  errors
  kubernetes cluster.local in-addr.arpa {
    kubeconfig $KUBECONFIG lab
    pods insecure
  }
}
END
  start kube-scheduler --kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0
  start coredns -conf "$dir/Corefile"
  kube apply -f - >/dev/null <<END
apiVersion: v1
kind: Service
metadata: {name: consul}
spec: {ports: [{name: http, port: 8500}, {name: grpc, port: 8502}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: consul, labels: {kubernetes.io/service-name: consul}}
addressType: IPv4
ports: [{name: http, port: 8500}, {name: grpc, port: 8502}]
endpoints: [{addresses: [$address]}]
END
}

dns_answers() { inside busybox nslookup -type=a consul.default.svc.cluster.local "$address"; }

node_is_ready() {
  kube get node "$node" -o json | jq -e '
    all(.spec.taints[]?; .key == "lab/second") and any(.status.conditions[]; .type == "Ready" and .status == "True")'
}

# import_image NAME:TAG ROOT ENTRYPOINT...
import_image() {
  "$here/../../scripts/image" "$dir/image.tar" "$1" 0 "${@:2}"
  ctr images import "$dir/image.tar" >/dev/null
}

# The namespace holds the lab's pid 1, whose end takes the containers along, and what `exec` left.
# Succeeds once it is empty.
stop_processes() {
  local pids
  mapfile -t pids < <(ip netns pids "$name")
  ((${#pids[@]})) || return 0
  kill -KILL "${pids[@]}"
  return 1
}

remove_cgroups() {
  local path
  for path in $(cgroup_dirs); do
    [[ ! -d $path ]] || find "$path" -depth -type d -delete || return
  done
}
