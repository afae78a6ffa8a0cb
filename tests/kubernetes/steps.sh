# Each step builds on those before it.

before_install() {
    eventually '"uid"' api GET /api/v1/namespaces/agents/serviceaccounts/default
    pod early one
    pod db none '' "$SAFE, ports: [{containerPort: 7000}]"
    running early db
    is_open early
}

install() {
    if [ $DRIVER = systemd ]; then
        create /api/v1/namespaces '{apiVersion: v1, kind: Namespace, metadata: {name: egresswall}}'
        roots
        helm install egresswall "$CHART" -n egresswall --set rootsConfigMap=roots --disable-openapi-validation > /dev/null
        new_nodes_are_tainted
    else
        kubectl apply --validate=false -f "$SOURCE/deploy/kubernetes.yaml" > /dev/null
        roots
        kubectl -n egresswall patch daemonset egresswall -p '{"spec": {"template": {"spec": {
            "volumes": [{"name": "roots", "configMap": {"name": "roots"}}],
            "containers": [{"name": "egresswall", "volumeMounts": [{"name": "roots", "mountPath": "/etc/ssl/certs"}]}]}}}}'
    fi
    engine_ready
    eventually taints=null get /api/v1/nodes/node '"taints=\(.spec.taints)"'
    # Until the API server has found the new resource, the admission policy refuses every pod.
    eventually '"uid"' api POST "$PODS?dryRun=All" "$(pod_spec trial none)"

    policy one 'network: {allow: [ok.example.com, "tcp://ok.example.com:7", "db.agents.svc.cluster.local:7000",
        "udp://db.agents.svc.cluster.local:7001", "*.cluster.local:7"]}'
    eventually 'True Guarded' condition $PODS/early egresswall.dev/Guarded
    is_closed early
    reaches early ok.example.com
    eventually 'True Enforced' condition $POLICIES/one Enforced
    is_open db
}

roots() {
    api POST /api/v1/namespaces/egresswall/configmaps "$(jq -Rs \
        '{apiVersion: "v1", kind: "ConfigMap", metadata: {name: "roots"}, data: {"ca-certificates.crt": .}}' /srv/ca.crt)" > /dev/null
}

# One pod of each QoS class, since each has its cgroup in another place.
first_packet() {
    local before=$(leaked) limits='resources: {limits: {cpu: 500m, memory: 128Mi}}'
    local init="name: init, image: 'tools:1', $SAFE, command: [sh, -c, 'nc -w 9 $OTHER 7 2>&1 | grep refused']"
    policy two 'network: {allow: [{to: second.example.com/public, methods: [GET]}]}'
    pod two two "initContainers: [{$init, resources: {requests: {cpu: 10m}}}]"
    pod one one "initContainers: [{$init}], hostAliases: [{ip: $OTHER, hostnames: [ok.example.com]}],
        dnsPolicy: None, dnsConfig: {nameservers: [$OTHER]}"
    pod strict one "initContainers: [{$init, $limits}]" "$SAFE, $limits, readinessProbe: {tcpSocket: {port: 7000}, timeoutSeconds: 9}"
    running one two strict
    equal $before $(leaked)
    equal 'BestEffort Guaranteed Burstable' "$(get $PODS '[.items[] | select(.spec.initContainers).status.qosClass] | join(" ")')"
    # Neither its hosts file nor its own choice of resolver opens an address.
    has 'connect' "$(inside one 'curl -sS http://ok.example.com')"
    has $OK "$(inside one 'dig +short ok.example.com')"
    equal $before $(leaked)
}

two_policies() {
    local before=$(leaked)
    has NXDOMAIN "$(inside strict "dig secret-$DRIVER.example.com; dig @$OK secret-$DRIVER.example.com")"
    lacks secret-$DRIVER "$(queries)"
    inside db 'dig control.example.com' > /dev/null
    has control.example.com "$(queries)"
    has back "$(inside strict 'echo back | nc -w 20 $(dig +short ok.example.com) 7')"
    has 'hello from ok' "$(inside strict 'curl -sSk https://ok.example.com')"
    local neighbour="curl -sSk --resolve other.example.com:443:$OK https://other.example.com/neighbour"
    lacks hello "$(inside strict "$neighbour-denied")"
    has hello "$(inside db "$neighbour-control")"
    eventually neighbour-control cat /srv/access.log
    lacks neighbour-denied "$(cat /srv/access.log)"
    has refused "$(inside two "nc -w 20 $OK 7 < /dev/null")"
    has 'resolve' "$(inside two 'curl -sS http://ok.example.com')"
    has 'resolve' "$(inside strict 'curl -sS http://second.example.com/public')"
    # Cluster DNS makes a name for any address.
    local any=${OTHER//./-}.agents.pod.cluster.local
    has $OTHER "$(inside db "dig +short $any")"
    has NXDOMAIN "$(inside strict "dig $any")"
    is_closed strict
    equal $before $(leaked)
}

services() {
    api POST /api/v1/namespaces/agents/services '{apiVersion: v1, kind: Service, metadata: {name: db}, spec: {selector: {name: db},
        clusterIP: 10.96.0.20, ports: [{name: tcp, port: 7000}, {name: udp, port: 7001, protocol: UDP}]}}' > /dev/null
    local call='printf "hostname\nexit\n" | nc -w 20'
    eventually 'is db' inside strict "echo is \$($call db 7000)"
    has refused "$(inside two "$call 10.96.0.20 7000")"
    has refused "$(inside strict "$call ${ADDRESS[db]} 7000")"
    # dig stands in for a UDP client, and the kernel counts what comes to the closed port.
    local arrived='awk "/^Udp: [0-9]/ { print \$3 }" /proc/net/snmp' send='dig +tries=1 +time=2 -p 7001 @10.96.0.20 x'
    local before=$(inside db "$arrived")
    inside two "$send" > /dev/null
    equal $before "$(inside db "$arrived")"
    inside strict "$send" > /dev/null
    equal $((before + 1)) "$(inside db "$arrived")"
    has two "$(inside db "$call ${ADDRESS[two]} 7000")"
}

http_rules() {
    has 'hello from second' "$(inside two 'curl -sS -o /tmp/ca.pem 127.0.0.1:15380/ca-bundle.pem &&
        curl -sS --cacert /tmp/ca.pem https://second.example.com/public')"
    has 403 "$(inside two 'curl -sSi --cacert /tmp/ca.pem https://second.example.com/private')"
    has 403 "$(inside two 'curl -sSi --cacert /tmp/ca.pem -d x https://second.example.com/public')"
    lacks private "$(cat /srv/access.log)"
    lacks POST "$(cat /srv/access.log)"
}

denials() {
    local own=$(inside strict 'curl -sS 127.0.0.1:15380/denials')
    has secret-$DRIVER.example.com "$own"
    lacks /private "$own"
    has '"path":"/private"' "$(inside two 'curl -sS 127.0.0.1:15380/denials.jsonl')"
    has refused "$(inside db "nc -w 9 ${ADDRESS[two]} 15380")"
    eventually "EgressDenied" events strict
    inside strict 'dig $(seq 20 | sed "s/.*/flood&.example.com/")' > /dev/null
    eventually flood events strict
    local uid=$(get $PODS/strict .metadata.uid)
    sleep 10
    equal count=10. "$(count "/api/v1/namespaces/agents/events?fieldSelector=involvedObject.uid=$uid,reason=EgressDenied")"
    has 'egresswall_denials_total{sandbox="agents_strict",owner="0",reason="name_not_allowed"}' "$(curl -sS $NODE:9464/metrics)"
}

# It needs no kubelet, and a policy named one.
admission() {
    try() { api POST "$PODS?dryRun=All" "$(pod_spec trial "$@")"; }
    has 'cannot have hostNetwork' "$(try one 'hostNetwork: true')"
    has 'needs NET_RAW or ALL' "$(try one '' 'stdin: false')"
    has 'add a capability' "$(try one '' 'securityContext: {capabilities: {drop: [ALL], add: [net_admin]}}')"
    has '"uid"' "$(try one '' 'securityContext: {capabilities: {drop: [ALL], add: [CHOWN]}}')"
    has 'hostPath' "$(try one 'volumes: [{name: run, hostPath: {path: /run}}]')"
    has 'Only a node' "$(api POST "$PODS?dryRun=All" "$(pod_spec trial none |
        sed 's|labels:|annotations: {kubernetes.io/config.mirror: abc}, labels:|')")"

    # unplaced POLICY TOLERATION [OWNER]
    unplaced() {
        api POST "$PODS?dryRun=All" "$(pod_spec trial $1 "tolerations: [$2]" |
            sed "s|nodeName: node,||; s|labels:|ownerReferences: [${3:-}], labels:|")"
    }
    local toleration owner='apiVersion: apps/v1, name: it, uid: it'
    for toleration in '{operator: Exists}' '{operator: Exists, effect: NoSchedule}' '{key: egresswall.dev/not-ready}'; do
        has 'cannot tolerate' "$(unplaced one "$toleration" "{kind: ReplicaSet, $owner}")"
    done
    has '"uid"' "$(unplaced one '{key: gpu, operator: Exists}, {operator: Exists, effect: NoExecute}')"
    has '"uid"' "$(unplaced one '{operator: Exists}' "{kind: DaemonSet, $owner}")"
    has '"uid"' "$(unplaced none '{operator: Exists}')"
    has '"uid"' "$(try one 'tolerations: [{operator: Exists}]')"

    # An invalid selector changes nothing, and audit mode refuses no pod.
    policy typo 'mode: enforce'
    policy watched 'mode: audit'
    eventually 'Generation 1' condition $POLICIES/typo Enforced
    change $POLICIES/typo '{"spec": {"podSelector": {"matchLabels": null, "policy": "typo"}}}'
    eventually LastValid condition $POLICIES/typo Enforced
    has 'cannot have hostNetwork' "$(try typo 'hostNetwork: true')"
    for name in none watched; do has '"uid"' "$(try $name 'hostNetwork: true' 'stdin: false')"; done
    for name in typo watched; do api DELETE $POLICIES/$name > /dev/null; done

    has 'may only remove' "$(curl -sS -X PATCH -H 'Authorization: Bearer admin' -H 'Content-Type: application/merge-patch+json' \
        -H 'Impersonate-User: system:serviceaccount:egresswall:egresswall-controller' \
        -d '{"spec": {"unschedulable": true}}' http://127.0.0.1:8001/api/v1/nodes/node)"
}

# The plain manifest cannot know whether a cluster has the API for this.
new_nodes_are_tainted() {
    for taints in '' 'taints: [{key: other, effect: NoSchedule}]'; do
        eventually egresswall.dev/not-ready api POST '/api/v1/nodes?dryRun=All' \
            "{apiVersion: v1, kind: Node, metadata: {name: new, labels: {kubernetes.io/os: linux}}, spec: {$taints}}"
    done
}

refusals() {
    has 'needs NET_RAW' "$(api PATCH $PODS/one/ephemeralcontainers '{"spec": {"ephemeralContainers": [{"name": "debug", "image": "tools:1"}]}}')"

    # A pod that was admitted before its policy is left to the plugin.
    create $PODS "$(pod_spec raw late 'schedulingGates: [{name: wait}]' 'stdin: false' | sed 's/nodeName: node,//')"
    policy late 'mode: enforce'
    change $PODS/raw '{"spec": {"schedulingGates": null}}'
    policy broken 'network: {alow: [ok.example.com]}'
    pod held broken
    eventually 'keeps this pod from starting: it could get round the firewall: its container main has NET_RAW' events raw
    eventually 'the EgressPolicy broken is not valid' events held
    eventually 'False Bypassable: Pod raw' condition $POLICIES/late Enforced
    has 'unknown key "alow"' "$(condition $POLICIES/broken Valid)"
    equal 'Pending Pending' "$(echo $(get $PODS/raw .status.phase) $(get $PODS/held .status.phase))"
    for name in raw held; do api DELETE $PODS/$name > /dev/null; done
}

live_edit() {
    change $POLICIES/two '{"spec": {"network": {"allow": ["ok.example.com"]}}}'
    eventually 'True Enforced: Generation 2' condition $POLICIES/two Enforced
    reaches two ok.example.com
    has resolve "$(inside two 'curl -sS http://second.example.com/public')"
    change $POLICIES/two '{"spec": {"network": {"allow": ["other.example.com", "htps://x.example.com"]}}}'
    eventually 'True LastValid: Generation 2' condition $POLICIES/two Enforced
    has htps "$(condition $POLICIES/two Valid)"
    reaches two ok.example.com
    has resolve "$(inside two 'curl -sS http://other.example.com')"
}

# One connection that has to last, and attempts that must all fail, until stop_traffic.
start_traffic() {
    LEAKED=$(leaked)
    inside strict "rm -f /tmp/stop
        (until [ -e /tmp/stop ]; do echo beat; sleep 1; done; echo last) | nc ok.example.com 7 > /tmp/flow 2>&1 &
        (until [ -e /tmp/stop ]; do nc -w 1 $OTHER 7; sleep 0.5; done) > /dev/null 2>&1 < /dev/null &
        until [ -s /tmp/flow ]; do sleep 1; done" | { timeout 10 cat || true; }
    eventually beat inside strict 'cat /tmp/flow'
}
stop_traffic() {
    PATIENCE=30 eventually last inside strict 'touch /tmp/stop; tail -n 1 /tmp/flow'
    equal $LEAKED $(leaked)
}

engine_down() {
    local set=/apis/apps/v1/namespaces/egresswall/daemonsets/egresswall
    start_traffic
    # It is killed, and its pod stays away, as in a crash loop.
    change $set '{"spec": {"template": {"spec": {"nodeSelector": {"away": "yes"}}}}}'
    eventually deleted=true is_deleted $(engine)
    sleep 5
    # Until then it serves on, since another pod might come.
    reaches two ok.example.com
    kill -9 $(engine_pid)
    eventually count=0. count "$ENGINES"
    is_closed two
    pod waiting one
    pod free none
    running free
    is_open free
    LEAKED=$(leaked)
    eventually 'an EgressPolicy selects it, and the egresswall pod on this node is not running' events waiting
    equal Pending "$(get $PODS/waiting .status.phase)"
    change $set '{"spec": {"template": {"spec": {"nodeSelector": {"away": null}}}}}'
    engine_ready
    running waiting
    is_closed waiting
    reaches two ok.example.com
    stop_traffic
}

api_outage() {
    start_traffic
    systemctl kill -s STOP apiserver
    reaches two ok.example.com
    is_closed two
    # kubelet starts it again, and it has only what it wrote down.
    local old=$(engine_pid)
    kill -9 $old
    eventually 'hello from' inside two 'curl -sS -m 20 http://ok.example.com'
    [ $(engine_pid) != $old ] || fail 'the engine has not been restarted'
    is_closed two
    systemctl kill -s CONT apiserver
    change $POLICIES/two '{"spec": {"network": {"allow": ["second.example.com"]}}}'
    eventually 'True Enforced: Generation 4' condition $POLICIES/two Enforced
    reaches two second.example.com
    engine_ready
    stop_traffic
}

# Beside the usual traffic: a response that is under way through the relay, and one request after
# another, each with a lookup.
upgrade() {
    local old=$(engine) pid=$(engine_pid)
    rm -f /srv/stop
    start_traffic
    inside strict "curl -sSN http://ok.example.com/stream > /tmp/stream 2>&1 < /dev/null &
        (until [ -e /tmp/stop ]; do wget -qO- http://ok.example.com; sleep 0.5; done) > /tmp/requests 2>&1 < /dev/null &" > /dev/null
    eventually beat inside strict 'cat /tmp/stream'
    if [ $DRIVER = systemd ]; then
        helm upgrade egresswall "$CHART" -n egresswall --reuse-values --set image=egresswall:next --disable-openapi-validation > /dev/null
    else
        kubectl -n egresswall set image daemonset/egresswall egresswall=egresswall:next
    fi
    eventually deleted=true is_deleted $old
    reaches strict ok.example.com
    kill -0 $pid
    touch /srv/stop
    eventually count=1. count "$ENGINES"
    lacks $old "$(engine)"
    engine_ready
    equal last "$(inside strict 'tail -n 1 /tmp/stream')"
    stop_traffic
    equal 'hello from ok.example.com' "$(inside strict 'sort -u /tmp/requests')"
}

# A policy that is deleted holds for a while, since the pods that were deleted with it go only later.
deleted_policy() {
    api DELETE $POLICIES/two > /dev/null
    sleep 3
    is_closed two
    eventually back inside two "echo back | nc -w 20 $OTHER 7"
}

uninstall() {
    if [ $DRIVER = systemd ]; then
        # As on a node where it never became ready. The controller would take the taint off this one.
        change /apis/apps/v1/namespaces/egresswall/deployments/egresswall-controller '{"spec": {"replicas": 0}}'
        eventually count=0. count "${ENGINES%node}controller"
        change /api/v1/nodes/node '{"spec": {"taints": [{"key": "egresswall.dev/not-ready", "effect": "NoSchedule"}]}}'
        helm uninstall egresswall -n egresswall --timeout 10m
        equal null "$(get /api/v1/nodes/node .spec.taints)"
    else
        kubectl -n egresswall delete daemonset egresswall --cascade=foreground
        kubectl delete --wait=false --ignore-not-found -f "$SOURCE/deploy/kubernetes.yaml" > /dev/null
    fi
    equal '' "$(find /etc/cni /opt/cni /sys/fs/bpf -name '*egresswall*'; find /run/egresswall /var/lib/egresswall -mindepth 1)"
    is_open strict
    reaches two other.example.com
    pod after one
    running after
    is_open after
    remove_pods
    api DELETE $POLICIES > /dev/null
}
