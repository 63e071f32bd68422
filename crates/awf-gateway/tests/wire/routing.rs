//! Which names are resolved, and which addresses are dialled.

use awf_gateway::{Config, UpstreamProxy};
use awf_policy::{Spec, parse_csv};

use crate::rig::*;

#[test]
fn a_denied_name_is_never_resolved() {
    sealed(|| {
        let (system, chosen) = (resolver("192.0.2.53"), resolver("192.0.2.54"));
        let server = Server::at("192.0.2.1:80");
        for (dns_servers, asked, idle) in
            [("", &system, &chosen), ("192.0.2.99,192.0.2.54", &chosen, &system)]
        {
            let config =
                Config { dns_servers: parse_csv(dns_servers).unwrap(), ..Config::default() };
            let rig = Rig::start_with(allowing("ok.test"), config);
            assert_eq!(rig.get("http://www.canary.no.test/").status(), 403);
            assert_eq!(rig.send("CONNECT www.canary.no.test:443 HTTP/1.1\r\n\r\n").status(), 403);
            assert_eq!(rig.get("http://missing.ok.test/").status(), 503);
            let mut client = rig.get("http://www.ok.test/");
            server.answer();
            assert_eq!(client.status(), 204);
            rig.finish();

            let mut names = std::mem::take(&mut *asked.lock().unwrap());
            names.sort();
            names.dedup();
            assert_eq!(names, ["missing.ok.test", "www.ok.test"]);
            assert!(idle.lock().unwrap().is_empty());
        }
    });
}

#[test]
fn internal_and_ungranted_addresses_see_no_connection() {
    sealed(|| {
        let addresses =
            ["127.0.0.1:80", "169.254.7.7:80", "10.9.0.1:80", "192.0.2.1:80", "192.0.2.1:81"];
        let servers = addresses.map(Server::at);
        let rig = Rig::start(allowing("ok.test,inner.test,link.ok.test,169.254.7.7"));
        let names =
            ["loop.ok.test:80", "link.ok.test:80", "db.ok.test:80", "ok.test:81", "0x7f.1:80"];
        for target in names.into_iter().chain(addresses) {
            assert_eq!(rig.get(&format!("http://{target}/")).status(), 403, "{target}");
            assert_eq!(rig.send(format!("CONNECT {target} HTTP/1.1\r\n\r\n")).status(), 403);
        }
        servers.iter().for_each(Server::assert_unvisited);
        let _exact = (rig.tunnel("inner.test:80"), servers[2].accept());
        let report = rig.finish().summary.report().join("\n");
        assert!(report.contains("--allow-private-addresses 10.9.0.1"), "{report}");

        let private_ranges = parse_csv("10.9.0.0/24").unwrap();
        let rig = Rig::start(Spec { private_ranges, ..allowing("ok.test") });
        let _subdomain = (rig.tunnel("db.ok.test:80"), servers[2].accept());
    });
}

#[test]
fn an_ipv6_address_is_tried_when_ipv4_fails() {
    sealed(|| {
        let (rig, server) = (Rig::start(allowing("ok.test")), Server::at("[2001:db8::1]:80"));
        let mut client = rig.get("http://twice.ok.test/");
        server.answer();
        assert_eq!(client.status(), 204);
        assert_eq!(rig.finish().entries[0].dest_ip, "[2001:db8::1]");
    });
}

#[test]
fn only_granted_services_answer() {
    sealed(|| {
        let [granted, other, peer] =
            ["127.0.0.1:5432", "127.0.0.1:6379", "10.9.0.1:7000"].map(Server::at);
        let (host_service_ports, peers) =
            ("5432".parse().unwrap(), parse_csv("mcp=10.9.0.1").unwrap());
        let rig = Rig::start(Spec { host_service_ports, peers, ..Spec::default() });
        let (address, _) =
            rig.guest.hosts.iter().find(|(_, n)| n == "host.docker.internal").unwrap();

        let mut client = connect(&format!("{address}:5432"));
        granted.accept().put("banner");
        client.expect("banner");
        let _request =
            rig.send("GET http://host.docker.internal:5432/ HTTP/1.1\r\nHost: localhost\r\n\r\n");
        assert!(granted.answer().contains("Host: localhost"));
        let _tunnel = (rig.tunnel("mcp:7000"), peer.accept());

        assert!(std::net::TcpStream::connect((*address, 6379)).is_err());
        let refusal = rig.get("http://host.docker.internal:6379/").rest();
        assert!(refusal.contains("--allow-host-service-ports 6379"), "{refusal}");
        other.assert_unvisited();
    });
}

#[test]
fn a_parent_proxy_sees_allowed_requests_only() {
    sealed(|| {
        let [parent, direct] = ["192.0.2.9:3128", "10.9.0.1:80"].map(Server::at);
        let variables = |name: &str| match name {
            "HTTPS_PROXY" => Some("http://parent.test".into()),
            "no_proxy" => Some("localhost, .inner.test".into()),
            _ => None,
        };
        let upstream_proxy = UpstreamProxy::detect(None, variables).unwrap();
        let config = Config { upstream_proxy, ..Config::default() };
        let rig = Rig::start_with(allowing("far.test,inner.test"), config);

        let mut client = rig.get("http://far.test/a");
        assert!(parent.answer().starts_with("GET http://far.test/a HTTP/1.1\r\n"));
        assert_eq!(client.status(), 204);
        for (answer, status) in [("200 OK", 200), ("407 Who", 503)] {
            let mut client = rig.send("CONNECT far.test:443 HTTP/1.1\r\n\r\n");
            let mut hop = parent.accept();
            assert!(hop.head().starts_with("CONNECT far.test:443 "));
            hop.put(format!("HTTP/1.1 {answer}\r\n\r\nbanner"));
            drop(hop);
            assert_eq!((client.status(), client.rest() == "banner"), (status, status == 200));
        }
        let _direct = (rig.tunnel("inner.test:80"), direct.accept());
        assert_eq!(rig.get("http://no.test/").status(), 403);
        parent.assert_unvisited();
    });
}

#[test]
fn unusable_parent_proxies_are_errors_that_hide_passwords() {
    for url in
        ["https://p.test", "socks5://p.test", "http://u:hunter2@p.test", "http://0x7f.1:8080"]
    {
        let message = url.parse::<UpstreamProxy>().unwrap_err().to_string();
        assert!(message.contains("--upstream-proxy") && !message.contains("hunter2"), "{message}");
    }
    let differing = |name: &str| Some(format!("http://p{}.test", name.len()));
    assert!(UpstreamProxy::detect(None, differing).is_err());
    assert!(UpstreamProxy::detect(Some("p.test:80"), differing).unwrap().is_some());
}
