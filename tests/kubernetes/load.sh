# `cargo xtask e2e kubernetes-load`: what 250 pods cost a node and the API server. Emulation would
# swamp the times, so this runs in a lab, with a real control plane and no kubelet. For each pod it
# does what kubelet and the runtime would: a cgroup, a network namespace and a CNI call. It also times an update.
set -eu
[ $$ = 1 ] || { echo "This runs only in a lab." >&2; exit 1; }
for part in helpers cluster steps; do source "$SOURCE/tests/kubernetes/$part.sh"; done
serve() { "${@:2}" > /srv/$1.out 2>&1 & }
trap '[ $? = 0 ] || tail -n 20 /srv/node*.out' EXIT

cd /srv
NODE=$(ip -4 -j address show eth0 | jq -r '.[0].addr_info[0].local')
for directory in /opt /var/lib; do mount -t tmpfs tmpfs $directory; done
mkdir -p /var/lib/{egresswall,nginx} /run/secrets/kubernetes.io/serviceaccount image
tar -xOf "$IMAGE" layer.tar | tar -x -C image
certificate ca
start_control_plane
create /api/v1/nodes '{apiVersion: v1, kind: Node, metadata: {name: node}}'
helm install egresswall "$CHART" -n egresswall --create-namespace > /dev/null
policy one 'presets: [github, npm, pypi]'
eventually '"uid"' api POST "$PODS?dryRun=All" "$(pod_spec trial one)"

# part NAME ARGUMENT…: starts one, with its own account's token.
part() {
    local token=$(kubectl -n egresswall create token egresswall-$1 --bound-object-kind Node --bound-object-name node)
    serve $1${GENERATION:-} env KUBERNETES_SERVICE_HOST=$NODE KUBERNETES_SERVICE_PORT=6443 unshare --mount sh -ec '
        mount -t tmpfs tmpfs /dev/shm; cd /run/secrets/kubernetes.io/serviceaccount; mount -t tmpfs tmpfs .; cd "$PWD"
        cp /srv/ca.crt .; printf egresswall > namespace; printf "$0" > token
        exec /srv/image/egresswall/egresswall kubernetes "$@" --namespace egresswall' "$token" "$@"
}
printf "search egresswall.svc.cluster.local svc.cluster.local cluster.local\nnameserver $NODE\n" > /etc/resolv.conf
part controller
controller=$!
part node --node node --pod first
node=$!
is_ready() { nsenter --mount -t $1 /srv/image/egresswall/egresswall kubernetes ready && echo is-ready; }
eventually is-ready is_ready $node

ours=$(jq -c '.plugins[-1] + {cniVersion, name, prevResult: {}}' /etc/cni/net.d/00-egresswall.conflist)
bridge=$(jq -c '.plugins[0] + {cniVersion, name}' /etc/cni/net.d/10-pods.conflist)
# add PLUGIN CONFIG NAMESPACE: prints how many microseconds it took.
add() {
    local start=${EPOCHREALTIME/./}
    CNI_COMMAND=ADD CNI_PATH=/opt/cni/bin CNI_IFNAME=eth0 CNI_CONTAINERID=$name CNI_NETNS=/var/run/netns/$name \
        CNI_ARGS="IgnoreUnknown=1;K8S_POD_NAMESPACE=$3;K8S_POD_NAME=$name;K8S_POD_UID=$uid" \
        /opt/cni/bin/$1 <<< "$2" > cni.out || fail "$(cat cni.out)"
    echo $((${EPOCHREALTIME/./} - start))
}
median() { sort -n $1 | awk '{ all[NR] = $1 } END { printf "%.1f ms", all[int((NR + 1) / 2)] / 1000 }'; }
memory() { awk '/^VmRSS/ { all = $2 } /^RssAnon/ { print all " KB resident, " $2 " KB of it heap" }' /proc/$1/status; }
usage() {
    echo "  node: $(memory $node), $(ls /proc/$node/fd | wc -l) descriptors," \
        "$(cat /proc/$node/fdinfo/* 2> /dev/null | awk '/^memlock/ { sum += $2 } END { print int(sum / 1024) }') KB of eBPF"
    echo "  controller: $(memory $controller)"
}
ticks() { awk '{ print $14 + $15 }' /proc/$node/stat; }
mark=0
requests() {
    tail -n +$((mark + 1)) audit.log | jq -r '"\(.user.username | split(":")[3]) \(.verb) \(.objectRef.resource)"' | sort | uniq -c
    mark=$(wc -l < audit.log)
}
guarded() { get $PODS "\"count=\([.items[].status.conditions[]? | select(.message // \"\" | contains(\"generation $1\"))] | length).\""; }

echo "At the start:"; usage; requests
for name in $(seq -f pod%g 250); do
    uid=$(api POST $PODS "$(pod_spec $name one)" | jq -r .metadata.uid)
    mkdir -p /sys/fs/cgroup/kubepods/besteffort/pod$uid
    ip netns add $name
    ip -n $name link set lo up
    add bridge "$bridge" agents >> bridge.times
    add egresswall "$ours" agents >> guarded.times
    add egresswall "$ours" default >> passed.times
done
eventually count=250. guarded 1
echo "With 250 guarded pods, and 250 calls for a namespace with no policy:"; usage; requests
echo "  ADD: bridge $(median bridge.times), guarded $(median guarded.times), no policy $(median passed.times)"
echo "  bytes of JSON: a pod $(api GET $PODS/pod1 | jq -c . | wc -c), the policy $(api GET $POLICIES/one | jq -c . | wc -c)"

before=$(ticks)
sleep 30
echo "Idle for 30 s: $((($(ticks) - before) * 10)) ms of CPU"; requests

start=$SECONDS
change $POLICIES/one '{"spec": {"presets": ["github"]}}'
eventually count=250. guarded 2
eventually 'True Enforced: Generation 2' condition $POLICIES/one Enforced
echo "An edit, until its status says so: $((SECONDS - start)) s"; requests

# A rolling update, with a response under way through the relay, and requests that each look a name up.
in_pod() { (echo $BASHPID > /sys/fs/cgroup/kubepods/besteffort/pod$uid/cgroup.procs; exec ip netns exec $name "$@"); }
web=http://web.agents.svc.cluster.local
create /api/v1/namespaces/agents/services '{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {clusterIP: None}}'
create /apis/discovery.k8s.io/v1/namespaces/agents/endpointslices "{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice,
    metadata: {name: web, labels: {kubernetes.io/service-name: web}}, addressType: IPv4, ports: [{port: 80}], endpoints: [{addresses: [$NODE]}]}"
change $POLICIES/one "{\"spec\": {\"network\": {\"allow\": [\"$web\", \"$web:8000\"]}}}"
serve_stream
echo "pid /run/web.pid; error_log /dev/null; events {} http { access_log off; server { return 204; } }" > web.conf
nginx -c /srv/web.conf
eventually beat in_pod curl -sSN -m 1 $web:8000
update() {
    local old=$node
    in_pod curl -sSN $web:8000 > streamed 2>&1 &
    eventually beat cat streamed
    (until [ -e updated ]; do in_pod curl -sS -w '%{time_total} %{http_code}\n' $web || true; done > requested 2>&1) &
    local requests=$!
    GENERATION=$1 part node --node node --pod next --generation $1
    node=$!
    eventually is-ready is_ready $node
    is_ready $old > /dev/null
    kill $old
    touch updated; wait $requests; rm updated
    equal 204 "$(cut -d ' ' -f 2- requested | sort -u)"
    echo "An update: the slowest of $(wc -l < requested) requests took $(sort -n requested | tail -n 1 | cut -d ' ' -f 1) s"
    kill -0 $old
    retired=$old
}
update 1
touch stop
wait $retired
equal last "$(tail -n 1 streamed)"
rm stop
# What the old engine still carries ends with its rule.
update 2
change $POLICIES/one "{\"spec\": {\"network\": {\"allow\": [\"$web\"]}}}"
wait $retired
eventually reset cat streamed
# If the new engine dies before the old one is dismissed, that serves again.
GENERATION=3 part node --node node --pod broken --generation 3
eventually is-ready is_ready $!
kill -9 $!
eventually 204 in_pod curl -sS -m 5 -w '%{http_code}' $web
eventually is-ready is_ready $node

admission
new_nodes_are_tainted

# Nor can a pod that waits for a node be given the toleration later.
create $PODS "$(pod_spec unplaced one | sed 's/nodeName: node,//')"
has 'cannot tolerate' "$(api PATCH $PODS/unplaced \
    "$(get $PODS/unplaced '{spec: {tolerations: (.spec.tolerations + [{operator: "Exists"}])}}')")"

# A node that registers again is opened, though its engine's pod is the same.
register() {
    has egresswall.dev/not-ready "$(api POST /api/v1/nodes \
        '{apiVersion: v1, kind: Node, metadata: {name: again, labels: {kubernetes.io/os: linux}}}')"
}
is_opened() { eventually taints=null get /api/v1/nodes/again '"taints=\(.spec.taints)"'; }
register
create /api/v1/namespaces/egresswall/pods "{apiVersion: v1, kind: Pod, spec: {nodeName: again, containers: [{name: it, image: it}]},
    metadata: {name: engine, labels: {app.kubernetes.io/component: egresswall-node}}}"
change /api/v1/namespaces/egresswall/pods/engine/status '{"status": {"conditions": [{"type": "Ready", "status": "True"}]}}'
is_opened
api DELETE /api/v1/nodes/again > /dev/null
register

# No policy or pod keeps the others from being read, in a watch or in the next engine's list.
repeat() { printf "$1%.0s" $(seq 150); }
policy deep "network: {allow: $(repeat '[')$(repeat ']')}"
pod odd none
has '"f:x"' "$(api PATCH $PODS/odd "{\"metadata\": {\"managedFields\": [{\"manager\": \"it\", \"operation\": \"Update\", \"apiVersion\": \"v1\",
    \"time\": \"9999-12-31T23:59:59Z\", \"fieldsType\": \"FieldsV1\", \"fieldsV1\": $(repeat '{"f:x": '){}$(repeat '}')}]}}")"
eventually 'False Invalid' condition $POLICIES/deep Valid

# A pod that is deleted with its policy stays confined beside one in audit mode, also under the next engine.
use() { name=$1 uid=$(get $PODS/$1 .metadata.uid); }
create $POLICIES '{apiVersion: egresswall.dev/v1alpha1, kind: EgressPolicy, metadata: {name: all}, spec: {podSelector: {}, mode: audit}}'
eventually 'all (' condition $PODS/pod3 egresswall.dev/Guarded
api DELETE $POLICIES/one > /dev/null
api DELETE $PODS/pod3 > /dev/null
eventually 'one (no longer selects it)' condition $PODS/pod2 egresswall.dev/Guarded
kill -9 $node
wait $node || true
# Meanwhile the host's daemon leaves the pods alone, and one of them loses its network.
has 'Kubernetes node' "$(image/egresswall/egresswall daemon --remove 2>&1)"
ip netns delete pod1
GENERATION=4 part node --node node --pod last --generation 4
node=$!
eventually is-ready is_ready $node
lacks :15380 "$(ss -Hltn)"
use pod1
ip netns add $name
ip -n $name link set lo up
add egresswall "$ours" agents > /dev/null
equal 200 "$(in_pod curl -sS -m 5 -o /dev/null -w '%{http_code}' 127.0.0.1:15380/denials)"
use pod2
eventually beat in_pod curl -sSN -m 1 $web:8000
sleep 3
use pod3
lacks beat "$(in_pod curl -sSN -m 2 $web:8000 2>&1)"
equal 204 "$(in_pod curl -sS -m 5 -w '%{http_code}' $web)"
is_opened

# A node must never list or watch another's pods.
equal 'true' "$(jq -r 'select((.user.username | endswith("-node")) and .objectRef.resource == "pods"
    and (.verb == "watch" or .verb == "list")) | .requestURI | contains("spec.nodeName%3Dnode")' audit.log | sort -u)"

rmdir /sys/fs/cgroup/kubepods/besteffort/pod*
eventually left=0. sh -c 'echo left=$(ls /sys/fs/bpf | grep egresswall | grep -vc maps).'
echo "== passed, in $SECONDS s"
