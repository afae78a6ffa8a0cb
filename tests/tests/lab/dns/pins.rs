//! Which addresses an answer opens, and for how long.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use lab::{Errno, FAMILIES, Family, Host, Lab, OK, OTHER, Site};
use serde_json::json;

use super::mock::Mock;
use super::{OK_ONLY, dig, output, record_type, shown};

/// One of very many addresses of the lab's internet. IPv4 has only 254, and so repeats.
fn numbered(family: Family, number: u32) -> IpAddr {
    let v6 = Ipv6Addr::from_bits(Host(0).v6().to_bits() + 0x1_0000 + u128::from(number));
    family.pick(Host((number % 254 + 1) as u8).v4().into(), v6.into())
}

/// Port 7 of every address, in both families.
const EVERYWHERE: SocketAddr = SocketAddr::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 7);

#[test]
fn the_first_name_of_a_chain_suffices_and_a_hop_is_no_server_name() {
    let lab = Lab::new();
    let web = lab.web_with(Site { names: &["edge.example.net"], ..Site::default() });
    lab.dns("cname=www.example.com,mid.example.net\ncname=mid.example.net,edge.example.net");
    for family in FAMILIES {
        let sandbox = lab.sandbox("--allow www.example.com");
        let (kind, curl) = (record_type(family), format!("curl -fsS {}", family.flag()));
        assert!(dig(&sandbox, format!("edge.example.net {kind}")).contains("status: NXDOMAIN"));

        // As a client does that follows the chain itself.
        assert!(dig(&sandbox, "+short www.example.com CNAME").starts_with("mid.example.net.\n"));
        assert!(dig(&sandbox, "+short mid.example.net CNAME").starts_with("edge.example.net.\n"));
        assert_eq!(
            dig(&sandbox, format!("+short edge.example.net {kind}")),
            format!("{}\n", OK.ip(family))
        );
        output(
            &sandbox,
            format!(
                "{curl} --resolve www.example.com:443:{} https://www.example.com",
                OK.ip(family)
            ),
        );

        for scheme in ["https", "http"] {
            output(&sandbox, format!("{curl} {scheme}://www.example.com"));
            assert_ne!(sandbox.sh(format!("{curl} {scheme}://edge.example.net")).0, 0);
        }
        sandbox.event(json!({"reason": "server_name_not_allowed", "host": "edge.example.net", "protocol": "tls"}));
    }
    assert_eq!(web.hosts(), ["www.example.com"; 6]);
    lab.sh("curl -fsS https://edge.example.net").succeeds();
}

#[test]
fn a_record_off_the_chain_pins_nothing() {
    let lab = Lab::new();
    let _mock = Mock::start(&lab, |name, family| {
        let [ok, other] = [OK, OTHER].map(|host| host.ip(family).to_string());
        let edge = "edge.example.net".to_owned();
        vec![("also.example.com".into(), other), (name.into(), edge.clone()), (edge, ok)]
    });
    let echo = lab.internet.echo([EVERYWHERE]);
    let sandbox = lab.sandbox("--allow *.example.com:7");
    assert_eq!(sandbox.resolve("www.example.com").len(), 2);
    for family in FAMILIES {
        sandbox.echo(OK.at(family, 7), "hello").unwrap();
        assert_eq!(sandbox.connect(OTHER.at(family, 7)).unwrap_err(), Errno::REFUSED);
    }
    assert_eq!(echo.streams().len(), 2);
}

#[test]
fn the_pin_is_always_there_before_the_answer() {
    const SCRIPT: &str = "
import socket
for number in range(1000):
    found = socket.getaddrinfo(f'{number}.example.com', 7, [socket.AF_INET, socket.AF_INET6][number % 2])
    socket.create_connection(found[0][4][:2], 20).close()
";
    let lab = Lab::new();
    let _mock = Mock::start(&lab, |name, family| {
        vec![(
            name.into(),
            numbered(family, name.split('.').next().unwrap().parse().unwrap()).to_string(),
        )]
    });
    let echo = lab.internet.echo([EVERYWHERE]);
    lab.write("rounds.py", SCRIPT);
    let sandbox = lab.sandbox("--allow *.example.com:7");
    output(&sandbox, "python3 -I rounds.py");
    lab::wait_until("every connection is accepted", || echo.streams().len() == 1000);
    assert_eq!(shown(&sandbox), [""; 0]);
}

#[test]
fn an_address_outlives_its_ttl_by_a_quarter_of_an_hour() {
    let lab = Lab::new();
    let _web = lab.web();
    lab.dns(&format!(
        "host-record=a.example.com,{},0\nhost-record=aaaa.example.com,{},5",
        OK.v4(),
        OK.v6()
    ));
    let sandbox = lab.sandbox("--allow *.example.com");
    let reconnects = FAMILIES.map(|family| {
        let name = format!("{}.example.com", record_type(family).to_lowercase());
        assert_eq!(sandbox.resolve(&name), [OK.ip(family)]);
        format!("curl -fsS --resolve {name}:443:{} https://{name}", OK.ip(family))
    });
    lab.stop_dns();

    sandbox.age_pins(600);
    assert_eq!(reconnects.each_ref().map(|curl| sandbox.sh(curl).0), [0; 2]);
    sandbox.age_pins(305);
    assert_eq!(reconnects.each_ref().map(|curl| sandbox.sh(curl).0), [7; 2]);
}

#[test]
fn twenty_thousand_addresses_push_out_only_the_sandboxs_own_oldest() {
    const PER_ANSWER: u32 = 25;
    const TOTAL: u32 = 20_000;
    let lab = Lab::new();
    let mut next = 0..;
    let _mock = Mock::start(&lab, move |name, family| match name {
        "ok.example.com" => vec![(name.into(), OK.ip(family).to_string())],
        _ => next
            .by_ref()
            .take(PER_ANSWER as usize)
            .map(|n| (name.into(), numbered(family, n).to_string()))
            .collect(),
    });
    let _echo = lab.internet.echo([EVERYWHERE]);
    let (bystander, sandbox) =
        (lab.sandbox("--allow ok.example.com:7"), lab.sandbox("--allow store.example.com:7"));
    assert_eq!(bystander.resolve("ok.example.com").len(), 2);

    let udp = sandbox.udp(Family::V4);
    udp.connect(lab::RESOLVER.at(Family::V4, 53)).unwrap();
    for _ in 0..TOTAL / PER_ANSWER {
        udp.send(super::mock::query("store.example.com", Family::V6)).unwrap();
        assert_eq!(udp.receive(4).unwrap()[3] & 15, 0);
    }

    let echo = |number| sandbox.echo(SocketAddr::new(numbered(Family::V6, number), 7), "hello");
    let oldest = TOTAL - 16_384;
    assert_eq!([0, oldest - 1].map(echo), [Err(Errno::REFUSED); 2]);
    assert_eq!([oldest, TOTAL - 1].map(echo), [Ok(()); 2]);
    for family in FAMILIES {
        bystander.echo(OK.at(family, 7), "hello").unwrap();
    }
}

#[test]
fn a_name_in_the_hosts_file_connects_with_no_query() {
    let lab = Lab::new();
    let web = lab.web();
    for family in FAMILIES {
        let (ok, other) = (OK.ip(family), OTHER.ip(family));
        lab.append(
            "/etc/hosts",
            &format!("{ok} listed.example.com unlisted.example.com\n{other} other.example.com\n"),
        );
    }
    let wire = lab.wire();
    let sandbox = lab.sandbox(format!("{OK_ONLY} --allow listed.example.com"));
    for family in FAMILIES {
        for scheme in ["https", "http"] {
            let curl = |name| {
                sandbox.sh(format!("curl -fsS {} {scheme}://{name}.example.com", family.flag())).0
            };
            assert_eq!(
                ["listed", "unlisted", "other"].map(|name| curl(name) == 0),
                [true, false, false]
            );
        }
    }
    assert_eq!(web.hosts(), ["listed.example.com"; 4]);
    assert_eq!((wire.count_to(lab::RESOLVER), wire.count_to(OTHER)), (0, 0));
}

/// An HTTP rule opens nothing by itself, looked up or not. What gets past it is another rule's grant.
#[test]
fn only_a_rule_that_checks_no_name_reaches_a_server_undecrypted() {
    let lab = Lab::new();
    let web = lab.web();
    let script = format!(
        "getent hosts shared.example.com
         curl -ks --resolve ok.example.com:443:[{0}] https://ok.example.com/x
         curl -ks -H 'Host: ok.example.com' https://[{0}]/x",
        OK.v6()
    );
    let reached = |flags: &str| {
        let before = web.hosts().len();
        lab.run(flags, &script).output();
        web.hosts().len() - before
    };

    assert_eq!(reached("--allow ok.example.com/org --allow shared.example.com"), 0);
    for unchecked in ["tcp://shared.example.com:443", "[2001:db8:2::2]:443"] {
        assert_eq!(reached(&format!("--allow {unchecked}")), 2);
        assert_eq!(reached(&format!("--allow {unchecked} --allow ok.example.com/org")), 2);
    }
}
