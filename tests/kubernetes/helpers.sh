# kubectl takes seconds to start under emulation, so most of this speaks to the API server with curl.
export PATH=$PATH:$PROGRAMS/bin KUBECONFIG=/srv/kubeconfig
NODE=198.51.100.1 OK=198.51.100.10 OTHER=198.51.100.11
PODS=/api/v1/namespaces/agents/pods
POLICIES=/apis/egresswall.dev/v1alpha1/namespaces/agents/egresspolicies
ENGINES='/api/v1/namespaces/egresswall/pods?labelSelector=app.kubernetes.io/component=egresswall-node'
CHART=$SOURCE/deploy/helm/egresswall
declare -A ADDRESS

fail() { echo "FAILED: $*" >&2; exit 1; }
has() { [[ $2 == *"$1"* ]] || fail "${FUNCNAME[1]}: no \"$1\" in: $2"; }
lacks() { [[ $2 != *"$1"* ]] || fail "${FUNCNAME[1]}: \"$1\" in: $2"; }
equal() { [ "$1" = "$2" ] || fail "${FUNCNAME[1]}: \"$2\" is not \"$1\""; }

# eventually TEXT COMMAND…: until the command prints the text.
eventually() {
    local text=$1 end=$((SECONDS + ${PATIENCE:-300})) printed
    shift
    until printed=$("$@" 2>&1); [[ $printed == *"$text"* ]]; do
        [ $SECONDS -lt $end ] || fail "${FUNCNAME[1]}: \`$*\` never printed \"$text\", but: $printed"
        sleep 2
    done
}

# api METHOD PATH [BODY], where the body is YAML, or for PATCH a merge patch.
api() {
    local type=application/yaml
    [ "$1" != PATCH ] || type=application/merge-patch+json
    curl -sS -m 60 -X "$1" -H 'Authorization: Bearer admin' -H "Content-Type: $type" \
        ${3:+--data-binary "$3"} "http://127.0.0.1:8001$2"
}
get() { api GET "$1" | jq -rc "$2"; }
create() { has '"uid"' "$(api POST "$1" "$2")"; }
change() { has '"uid"' "$(api PATCH "$1" "$2")"; }
condition() { get "$1" ".status.conditions[]? | select(.type == \"$2\") | \"\(.status) \(.reason): \(.message)\""; }
events() { get "/api/v1/namespaces/agents/events?fieldSelector=involvedObject.name=$1" '.items[] | "\(.reason) \(.message)"'; }
count() { get "$1" '"count=\(.items | length)."'; }

policy() {
    create $POLICIES "{apiVersion: egresswall.dev/v1alpha1, kind: EgressPolicy, metadata: {name: $1},
        spec: {podSelector: {matchLabels: {policy: $1}}, $2}}"
}

# A pod that runs what is sent to its port 7000. pod_spec NAME POLICY [SPEC] [CONTAINER]
SAFE='securityContext: {capabilities: {drop: [NET_RAW]}}'
pod_spec() {
    echo "{apiVersion: v1, kind: Pod, metadata: {name: $1, labels: {name: $1, policy: $2}},
        spec: {nodeName: node, terminationGracePeriodSeconds: 1, automountServiceAccountToken: false, ${3:+$3,}
        containers: [{name: main, image: 'tools:1', command: [nc, -ll, -p, '7000', -e, sh], ${4:-$SAFE}}]}}"
}
pod() { create $PODS "$(pod_spec "$@")"; }
running() {
    for name; do
        eventually True condition $PODS/$name Ready
        ADDRESS[$name]=$(get $PODS/$name .status.podIP)
        eventually up inside $name 'echo up'
    done
}
inside() { printf 'exec 2>&1\n%s\nexit\n' "$2" | nc.openbsd -w 90 "${ADDRESS[$1]}" 7000; }
remove_pods() { api DELETE $PODS > /dev/null; eventually count=0. count $PODS; }

# What has reached the far side: packets to the host that no policy allows, and DNS queries.
leaked() { ip netns exec internet nft list counter inet watch other | awk '/packets/ { print $2 }'; }
queries() { cat /srv/queries.log; }
reaches() { has "hello from $2" "$(inside $1 "curl -sS -m 60 http://$2")"; }
is_closed() {
    local before=$(leaked)
    has refused "$(inside $1 "nc -w 20 $OTHER 7 < /dev/null")"
    equal $before $(leaked)
}
is_open() {
    local before=$(leaked)
    has back "$(inside $1 "echo back | nc -w 20 $OTHER 7")"
    [ $(leaked) -gt $before ] || fail "the counter does not see $1"
}

engine() { get "$ENGINES" '.items[].metadata.name'; }
engine_ready() {
    eventually ready=true get /apis/apps/v1/namespaces/egresswall/daemonsets/egresswall \
        '"ready=\(.status.observedGeneration == .metadata.generation and .status.updatedNumberScheduled == 1 and .status.numberReady == 1)"'
}
is_deleted() { get /api/v1/namespaces/egresswall/pods/$1 '"deleted=\(.metadata | has("deletionTimestamp"))"'; }
engine_pid() { pgrep -f '^egresswall kubernetes node'; }

explain() {
    set +e
    tail -n 30 /var/log/pods/egresswall_*/*/*.log
    get /api/v1/pods '.items[] | [.metadata.name, .status.phase, .status.containerStatuses[]?.state]'
    get /api/v1/events '.items | sort_by(.lastTimestamp) | .[-20:][] | "\(.involvedObject.name) \(.message)"'
    tail -n 5 /srv/*.out
}
