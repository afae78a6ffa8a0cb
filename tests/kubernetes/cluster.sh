# The cluster, and an "internet" in a network namespace beside it.

# On a starved guest, a part may give up waiting for another.
serve() { systemd-run -q --collect -u "$1" -p Restart=on-failure -p RestartSec=2 -p StandardOutput=append:/srv/$1.out -E PATH=$PATH "${@:2}"; }

# A file that starts with a brace would be taken for JSON.
yaml() { printf -- '---\n%s\n' "$1"; }

certificate() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=$1 \
        -keyout $1.key -out $1.crt "${@:2}" 2> /dev/null
}
leaf() {
    certificate $1 -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=$2
}

start_internet() {
    certificate ca
    leaf web DNS:ok.example.com,DNS:other.example.com,DNS:second.example.com
    ip netns add internet
    ip link add uplink type veth peer eth0 netns internet
    ip address add $NODE/24 dev uplink
    ip link set uplink up
    ip route add default via $OK
    ip -n internet -batch - <<END
link set lo up
link set eth0 up
address add $OK/24 dev eth0
address add $OTHER/24 dev eth0
address add 198.51.100.12/24 dev eth0
route add default via $NODE
END
    ip netns exec internet nft "table inet watch { counter other {}; chain input {
        type filter hook input priority 0; ip daddr $OTHER counter name other; }; }"
    cat > nginx.conf <<'END'
error_log /srv/nginx.out;
events {}
http { server {
    listen 80; listen 443 ssl;
    ssl_certificate /srv/web.crt; ssl_certificate_key /srv/web.key;
    access_log /srv/access.log;
    location / { return 200 "hello from $host\n"; }
    location /stream { proxy_pass http://127.0.0.1:8000; proxy_buffering off; proxy_read_timeout 1h; }
} }
END
    local there='ip netns exec internet'
    $there nginx -c /srv/nginx.conf
    $there dnsmasq -C /dev/null --no-resolv --no-hosts --user=root --log-queries --log-facility=/srv/queries.log \
        --local=/example.com/ --host-record=ok.example.com,$OK --host-record=other.example.com,$OTHER \
        --host-record=second.example.com,198.51.100.12
    serve echo $there busybox nc -ll -p 7 -e cat
    serve_stream $there
}

# One HTTP response that goes on until /srv/stop exists, and has a proper end.
serve_stream() {
    cat > stream.sh <<'END'
while read -r line && [ ${#line} -gt 1 ]; do :; done
printf 'HTTP/1.0 200 OK\r\n\r\n'
until [ -e /srv/stop ]; do echo beat || exit; sleep 1; done
echo last
END
    serve stream "$@" busybox nc -ll -p 8000 -e sh /srv/stream.sh
}

start_api_server() {
    serve apiserver kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=$NODE \
        --tls-cert-file=/srv/api.crt --tls-private-key-file=/srv/api.key --token-auth-file=/srv/tokens \
        --authorization-mode=Node,RBAC --service-cluster-ip-range=10.96.0.0/24 --allow-privileged \
        --service-account-issuer=https://kubernetes.default.svc --service-account-key-file=/srv/api.crt \
        --service-account-signing-key-file=/srv/api.key --enable-priority-and-fairness=false \
        --disable-admission-plugins=TaintNodesByCondition --kubelet-preferred-address-types=InternalIP \
        --feature-gates=MutatingAdmissionPolicy=true --runtime-config=admissionregistration.k8s.io/v1beta1=true \
        --audit-policy-file=/srv/audit.yaml --audit-log-path=/srv/audit.log
    PATIENCE=600 eventually ready=200 curl -s -o /dev/null -w 'ready=%{http_code}' -H 'Authorization: Bearer admin' \
        http://127.0.0.1:8001/readyz
}

kubeconfig() {
    yaml "{apiVersion: v1, kind: Config, current-context: it, users: [{name: it, user: {token: $1}}],
        clusters: [{name: it, cluster: {server: 'https://$NODE:6443', certificate-authority: /srv/ca.crt}}],
        contexts: [{name: it, context: {cluster: it, user: it}}]}"
}

start_control_plane() {
    leaf api IP:$NODE,IP:10.96.0.1
    printf 'admin,admin,1,system:masters\nnode,system:node:node,2,system:nodes\n' > tokens
    kubeconfig admin > kubeconfig
    kubeconfig node > kubelet.kubeconfig
    yaml '{apiVersion: audit.k8s.io/v1, kind: Policy, rules: [{level: Metadata, omitStages: [ResponseStarted, ResponseComplete],
        userGroups: ["system:serviceaccounts:egresswall"]}]}' > audit.yaml
    # It spares each curl a TLS handshake.
    cat > proxy.conf <<END
pid /run/proxy.pid;
error_log /dev/null;
events {}
http { access_log off; upstream api { server $NODE:6443 max_fails=0; keepalive 4; } server { listen 127.0.0.1:8001;
    location / { proxy_pass https://api; proxy_http_version 1.1; proxy_set_header Connection ""; } } }
END
    nginx -c /srv/proxy.conf
    serve etcd etcd --data-dir /dev/shm/etcd
    eventually true curl -s http://127.0.0.1:2379/health
    start_api_server
    local controllers=daemonset,deployment,replicaset,job,garbagecollector,serviceaccount,root-ca-cert-publisher,endpointslice,resourcequota
    serve manager kube-controller-manager --kubeconfig=$KUBECONFIG --leader-elect=false --secure-port=0 \
        --root-ca-file=/srv/ca.crt --controllers=$controllers
    serve scheduler kube-scheduler --kubeconfig=$KUBECONFIG --leader-elect=false --secure-port=0

    echo ".:53 {
        bind $NODE
        kubernetes cluster.local {
            kubeconfig $KUBECONFIG it
            pods insecure
        }
        forward . $OK
    }" > Corefile
    serve coredns coredns -conf /srv/Corefile
    create /api/v1/namespaces '{apiVersion: v1, kind: Namespace, metadata: {name: agents}}'
    create /api/v1/namespaces/kube-system/services '{apiVersion: v1, kind: Service, metadata: {name: kube-dns},
        spec: {clusterIP: 10.96.0.10, ports: [{name: udp, port: 53, protocol: UDP}, {name: tcp, port: 53}]}}'
    create /apis/discovery.k8s.io/v1/namespaces/kube-system/endpointslices "{apiVersion: discovery.k8s.io/v1,
        kind: EndpointSlice, metadata: {name: kube-dns, labels: {kubernetes.io/service-name: kube-dns}}, addressType: IPv4,
        ports: [{name: udp, port: 53, protocol: UDP}, {name: tcp, port: 53}], endpoints: [{addresses: [$NODE]}]}"

    mkdir -p /opt/cni/bin /etc/cni/net.d
    cp "$PROGRAMS"/lib/cni/{bridge,host-local,loopback} /opt/cni/bin/
    echo '{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "isDefaultGateway": true,
        "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}]}' > /etc/cni/net.d/10-pods.conflist
}

# start_node DRIVER
start_node() {
    DRIVER=$1
    modprobe -a overlay br_netfilter
    sysctl -qw net.ipv4.ip_forward=1
    systemctl stop kubelet runtime 2> /dev/null || true
    cat > containerd.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "tools:1"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = { SystemdCgroup = $([ $DRIVER = systemd ] && echo true || echo false) }
END
    serve runtime -p Type=notify -p Delegate=yes -p KillMode=process -p TimeoutStartSec=300 containerd -c /srv/containerd.toml
    if [ ! -e imported ]; then
        for archive in "$TOOLS" "$IMAGE"; do ctr -n k8s.io images import "$archive" > /dev/null; done
        ctr -n k8s.io images tag docker.io/library/$NAME docker.io/library/egresswall:next > imported
    fi
    yaml "{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, cgroupDriver: $DRIVER,
        clusterDNS: [10.96.0.10], clusterDomain: cluster.local, resolvConf: '', imageGCHighThresholdPercent: 100,
        evictionHard: {memory.available: 1Mi}, localStorageCapacityIsolation: false, maxPods: 300,
        registerWithTaints: [{key: egresswall.dev/not-ready, effect: NoSchedule}]}" > kubelet.yaml
    serve kubelet kubelet --config=/srv/kubelet.yaml --kubeconfig=/srv/kubelet.kubeconfig \
        --hostname-override=node --node-ip=$NODE --housekeeping-interval=60s
    eventually True condition /api/v1/nodes/node Ready
    systemctl -q is-active proxy ||
        serve proxy kube-proxy --kubeconfig=$KUBECONFIG --hostname-override=node --proxy-mode=nftables \
            --cluster-cidr=10.244.0.0/24 --conntrack-max-per-core=0
    eventually 10.96.0.1 dig +short +tries=1 @10.96.0.10 kubernetes.default.svc.cluster.local
}

# The first round installs the chart, and the second the plain manifest.
with_systemd() { start_node systemd; }
with_cgroupfs() { start_node cgroupfs; }
