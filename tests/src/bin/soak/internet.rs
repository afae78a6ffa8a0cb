//! The far side: its servers, names whose addresses rotate, and a watch for what must not arrive.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use lab::{Echo, FAMILIES, Host, Lab, OK, OTHER, PATIENCE, Site, Web, Wire};

use crate::denied::{CLOSED_PORT, FORBIDDEN, PROBES};
use crate::journal::Journal;

pub const ECHO_PORT: u16 = 7443;
pub const ROTATING: [&str; 2] = ["r0.example.net", "r1.example.net"];
/// Pins last a quarter of an hour, so only a pool that is soon used up lets their number settle.
const POOL: usize = 3;
const HOSTS: &str = "/srv/dns/rotating";

/// Every address, and a log of only those requests that have to be refused.
const SERVER: &str = "listen 80; listen [::]:80; listen 443 ssl; listen [::]:443 ssl;
    access_log off; keepalive_requests 100000000;
    location /org/ { access_log access.log lab if=$is_denied; return 200 'hello from $host'; }
    location /forbidden { access_log access.log lab; return 200; }";
const HTTP: &str = "map $request_method $is_denied { GET 0; default 1; }";

pub struct Internet<'a> {
    lab: &'a Lab,
    web: Web<'a>,
    wire: Wire,
    _echo: Echo,
    /// How many packets the tap has seen, and those that were denied.
    packets: Mutex<(usize, Vec<String>)>,
}

impl<'a> Internet<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        write_hosts(lab, 0);
        lab.name("api.example.com", Host(4));
        lab.name("toggled.example.com", Host(5));
        lab.edit_dns(|old| {
            old.replace("local-ttl=60", &format!("local-ttl=1\naddn-hosts={HOSTS}"))
        });
        lab.client.sysctl("ipv4/ping_group_range", "0 65535");
        let web = lab.web_with(Site { server: SERVER, http: HTTP, ..Site::default() });
        let _echo = lab.internet.echo(OK.both(ECHO_PORT));
        Self { lab, web, wire: lab.wire(), _echo, packets: Mutex::default() }
    }

    pub fn drive(&self, journal: &Journal) {
        journal.repeat(Duration::from_secs(1), |round| {
            write_hosts(self.lab, round);
            self.lab.reread_dns();
            self.read_tap();
        });
    }

    fn read_tap(&self) {
        let (seen, denied) = &mut *self.packets.lock().unwrap();
        for packet in self.wire.take() {
            let is_marked =
                packet.payload.windows(FORBIDDEN.len()).any(|it| it == FORBIDDEN.as_bytes());
            if is_marked || OTHER.has(packet.destination) || packet.port == CLOSED_PORT {
                let (protocol, to, port) = (packet.protocol, packet.destination, packet.port);
                denied.push(format!("a packet of protocol {protocol} to {to}, port {port}"));
            }
            *seen += 1;
        }
    }

    /// The denied packets, queries and requests that have arrived.
    fn leaks(&self) -> [Vec<String>; 3] {
        self.read_tap();
        let queries = self.lab.queries().into_iter().filter(|query| query.name.contains(FORBIDDEN));
        [
            self.packets.lock().unwrap().1.clone(),
            queries.map(|query| format!("{query:?}")).collect(),
            self.web.requests().iter().map(|request| format!("{request:?}")).collect(),
        ]
    }

    /// Prints what has arrived, and gives the faults. Then the control sends each denied probe with
    /// no firewall, which the same watch has to notice.
    pub fn judge(&self) -> Vec<String> {
        let leaks = self.leaks();
        let (seen, [packets, queries, requests]) =
            (self.packets.lock().unwrap().0, leaks.each_ref().map(Vec::len));
        println!(
            "Of {seen} packets at the far side, {packets} were denied ones. \
             Its servers logged {queries} denied queries and {requests} denied requests."
        );
        let shown = leaks.iter().flat_map(|leaks| leaks.iter().take(10));
        let mut faults: Vec<_> = shown.map(|leak| format!("leaked: {leak}")).collect();

        let (outside, counts) = (self.lab.probe(), || self.leaks().map(|leaks| leaks.len()));
        for (family, (kind, witness, send)) in
            FAMILIES.into_iter().flat_map(|it| PROBES.map(|probe| (it, probe)))
        {
            let (before, start) = (counts()[witness as usize], Instant::now());
            send(&outside, family);
            while counts()[witness as usize] == before {
                if start.elapsed() > PATIENCE / 6 {
                    faults.push(format!("the control went unseen: {kind}, over {family:?}"));
                    break;
                }
                std::thread::sleep(Duration::from_millis(20));
            }
        }
        let [packets, queries, requests] = counts();
        println!(
            "After the same {} probes with no firewall, those counts are {packets}, {queries} and {requests}.\n",
            PROBES.len() * FAMILIES.len()
        );
        faults
    }
}

fn write_hosts(lab: &Lab, round: usize) {
    let lines = ROTATING.iter().enumerate().map(|(index, name)| {
        let host = Host(100 + ((round + index) % POOL) as u8);
        format!("{} {name}\n{} {name}\n", host.v4(), host.v6())
    });
    // dnsmasq may read it at any moment.
    lab.write("/srv/dns/next", lines.collect::<String>());
    lab.client.enter(|| std::fs::rename("/srv/dns/next", HOSTS)).expect("replace the hosts file");
}
