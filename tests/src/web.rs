//! The lab's web server: nginx, with a certificate from the lab's own CA.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use serde::Deserialize;

use crate::{CA, Lab, OK, OTHER, Process};

/// Files written here are served, under every name.
pub const WWW: &str = "/srv/www";

const DIRECTORY: &str = "/srv/web";
const NAMES: [&str; 4] = ["example.com", "*.example.com", "*.example.net", "*.example.org"];

/// Additions to the web server.
#[derive(Clone, Copy, Default)]
pub struct Site<'a> {
    /// More names for the certificate. Each also resolves to [`OK`].
    pub names: &'a [&'a str],
    /// Directives for nginx's `server` block, such as `location` and `listen`.
    pub server: &'a str,
    /// Directives for its `http` block.
    pub http: &'a str,
}

/// Serves [`OK`] and [`OTHER`]: HTTP on 80 and 8080, TLS on 443 and 8443, until it is dropped.
///
/// `/` answers `hello from HOST`. The key and certificate are `/srv/web/site.{key,pem}`.
pub struct Web<'a> {
    lab: &'a Lab,
    _nginx: Process,
}

/// A line of the access log.
#[derive(Clone, Debug, Deserialize)]
pub struct Request {
    pub address: std::net::IpAddr,
    pub port: u16,
    /// Empty for plain HTTP.
    pub server_name: String,
    pub host: String,
    pub method: String,
    pub uri: String,
    pub status: u16,
}

impl Lab {
    #[must_use = "the server stops when it is dropped"]
    pub fn web(&self) -> Web<'_> {
        self.web_with(Site::default())
    }

    #[must_use = "the server stops when it is dropped"]
    pub fn web_with(&self, site: Site<'_>) -> Web<'_> {
        if !site.names.is_empty() {
            self.names(site.names, OK);
        }
        self.write(format!("{DIRECTORY}/nginx.conf"), config(site));
        self.certify(site.names);
        let nginx = self.internet.command("nginx");
        let nginx = nginx.words(format!("-e error.log -p {DIRECTORY} -c nginx.conf"));
        Web { lab: self, _nginx: nginx.spawn().until(|| self.internet.enter(round_trip).is_ok()) }
    }

    fn certify(&self, names: &[&str]) {
        let names: Vec<_> = NAMES.iter().chain(names).map(|name| format!("DNS:{name}")).collect();
        let request = |arguments: &str| {
            let openssl = self.internet.command("openssl").dir(DIRECTORY);
            let new = "req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
            openssl.words(new).words(arguments).succeeds();
        };
        request("-subj /CN=lab-ca -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign");
        request(&format!(
            "-subj /CN=lab -keyout site.key -out site.pem -CA ca.pem -CAkey ca.key \
             -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth \
             -addext subjectAltName={}",
            names.join(",")
        ));
        self.write(CA, self.read(format!("{DIRECTORY}/ca.pem")));
    }
}

impl Web<'_> {
    /// Every request served so far.
    pub fn requests(&self) -> Vec<Request> {
        // nginx logs a request after its answer, but before it serves the next.
        self.lab.internet.enter(round_trip).expect("nginx answers");
        let log = self.lab.read(format!("{DIRECTORY}/access.log"));
        let parse = |line| serde_json::from_str(line).expect("a line of the access log");
        log.lines().map(parse).collect()
    }

    /// The `Host` of every request served so far.
    pub fn hosts(&self) -> Vec<String> {
        self.requests().into_iter().map(|request| request.host).collect()
    }
}

fn round_trip() -> io::Result<usize> {
    let mut stream = TcpStream::connect("127.0.0.1:80")?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    stream.read_to_end(&mut Vec::new())
}

fn config(Site { server, http, .. }: Site<'_>) -> String {
    let mut listen = String::new();
    for (port, tls) in [(80, ""), (8080, ""), (443, "ssl"), (8443, "ssl")] {
        for address in [OK.both(port), OTHER.both(port)].concat() {
            listen += &format!("listen {address} {tls};\n");
        }
    }
    format!(
        r#"
daemon off;
master_process off;
user root;
pid nginx.pid;
events {{ worker_connections 4000; }}
http {{
    types {{ text/html html; text/javascript js; application/json json; }}
    default_type application/octet-stream;
    sendfile on;
    client_max_body_size 0;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    ssl_protocols TLSv1.2 TLSv1.3;
    ssl_certificate site.pem;
    ssl_certificate_key site.key;
    log_format lab escape=json '{{"address":"$server_addr","port":$server_port,'
        '"server_name":"$ssl_server_name","host":"$host","method":"$request_method",'
        '"uri":"$request_uri","status":$status}}';
    access_log access.log lab;
    server {{
        {listen}
        root {WWW};
        location = / {{ default_type text/plain; return 200 "hello from $host\n"; }}
        {server}
    }}
    server {{ listen 127.0.0.1:80; access_log off; return 204; }}
    {http}
}}
"#
    )
}
