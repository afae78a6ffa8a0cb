//! Large, slow and many requests, with the engine under a cap on its memory.

use lab::{Lab, Site, WWW};

use super::served;

/// The kernel refuses the engine any data memory beyond the cap, and then it aborts. The command
/// inside lifts the cap for itself.
fn capped(lab: &Lab, mebibytes: u64, script: &str) -> lab::Cmd {
    let limits = format!("--data={}:unlimited --nofile=8192", mebibytes << 20);
    let run = "egresswall run --allow ok.example.com/org -- prlimit --data=unlimited sh -c";
    lab.command("prlimit").words(limits).words(run).arg(script)
}

#[test]
fn bodies_larger_than_the_cap_stream_through() {
    let lab = Lab::new();
    let _web = lab.web_with(Site { server: "location /org/up { proxy_request_buffering off; proxy_http_version 1.1; proxy_pass http://127.0.0.1:9000; }", ..Site::default() });
    let counter = "require('http').createServer((request, reply) => {
        let size = 0;
        request.on('data', data => size += data.length).on('end', () => reply.end(`${size}\\n`));
    }).listen(9000, '127.0.0.1', () => console.log('up'))";
    let mut counter = lab.internet.command("node").args(["-e", counter]).spawn();
    counter.read_line();
    let size = 96 << 20;
    lab.sh(format!("mkdir -p {WWW}/org && truncate -s {size} {WWW}/org/large")).succeeds();

    let script = format!(
        "curl -fsS --http1.1 https://ok.example.com/org/large | wc -c
         curl -fsS --http2 -T {WWW}/org/large https://ok.example.com/org/up"
    );

    assert_eq!(capped(&lab, 64, &script).succeeds().stdout, format!("{size}\n{size}\n"));
}

#[test]
fn a_flood_of_slow_oversized_and_smuggled_requests_is_refused() {
    let lab = Lab::new();
    let web = lab.web();
    lab.write(
        "flood.py",
        r#"
import socket, ssl
address, context = socket.getaddrinfo("ok.example.com", 443)[0][4][:2], ssl.create_default_context()
def send(text):
    stream = context.wrap_socket(socket.create_connection(address), server_hostname="ok.example.com")
    stream.sendall(text.replace("|", "\r\n").encode())
    return stream
HEAD = "POST /org HTTP/1.1|Host: ok.example.com|"
SECOND = "GET /x HTTP/1.1|Host: ok.example.com||"
for text in [
    HEAD + "X: " + "a" * 70000 + "||",
    HEAD + "X: a|" * 300 + "|",
    HEAD + "Content-Length: 0|Content-Length: 44||" + SECOND,
    HEAD + "Transfer-Encoding: xchunked||0||" + SECOND,
    HEAD + "Transfer_Encoding: chunked|Content-Length: 49||0||" + SECOND,
]:
    print(send(text).recv(12)[9:].decode(), end=" ")
held = []
try:
    while len(held) < 2000:
        held.append(send(HEAD + "X: " + "a" * 60000))
except OSError:
    print(1015 <= len(held) <= 1024 or len(held), end=" ")
held[0].sendall(b"\r\nContent-Length: 0\r\n\r\n")
print(held[0].recv(12)[9:].decode())
"#,
    );

    // A buffer can grow to twice its limit of 128 KiB, beside those of TLS.
    let output = capped(&lab, 384, "/usr/bin/python3 flood.py").succeeds();

    assert_eq!(output.stdout, "431 431 400 400 403 True 400\n", "{output}");
    output.stderr_has("already has 1024 connections");
    assert_eq!(served(&web), ["POST /org"]);
}
