//! Plain HTTP through the proxy.

use std::io::{ErrorKind, Read};
use std::net::Shutdown;

use crate::rig::*;

const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi";

fn start() -> (Rig, Server) {
    (Rig::start(allowing("ok.test")), Server::at("192.0.2.1:80"))
}

#[test]
fn a_request_arrives_under_its_canonical_name_without_hop_fields() {
    sealed(|| {
        let (rig, server) = start();
        let mut client = rig.send(
            "POST http://OK.test.:80?q HTTP/1.1\r\nHost: ok.TEST\r\nX-Kept: 1\r\nX-Hop: 1\r\n\
             Proxy-Authorization: x\r\nConnection: X-Hop, content-length, Upgrade\r\n\
             Upgrade: h2c\r\nContent-Length: 2\r\n\r\nab",
        );
        let mut origin = server.accept();
        origin.expect(
            "POST /?q HTTP/1.1\r\nHost: ok.test\r\nX-Kept: 1\r\nContent-Length: 2\r\n\r\nab",
        );
        origin.put(OK);
        client.expect(OK);
    });
}

#[test]
fn every_request_of_a_connection_is_checked() {
    sealed(|| {
        let (rig, server) = start();
        let denied = [
            ("GET http://no.test/ HTTP/1.1\r\nHost: ok.test\r\n\r\n", "--allow-domains no.test"),
            ("GET http://ok.test/ HTTP/1.1\r\nHost: no.test\r\n\r\n", "deny-target-mismatch"),
        ];
        for (second, explanation) in denied {
            let mut client = rig.send(format!("GET http://ok.test/first HTTP/1.1\r\n\r\n{second}"));
            assert!(server.answer().starts_with("GET /first "));
            assert_eq!((client.status(), client.status()), (204, 403));
            assert!(client.rest().contains(explanation));
            server.assert_unvisited();
        }
    });
}

#[test]
fn ambiguous_requests_never_reach_a_server() {
    sealed(|| {
        let (rig, server) = start();
        let long = format!("X: {}", "x".repeat(70_000));
        let many = ["X: 1"; 300].join("\r\n");
        let cases = [
            ("Content-Length: 1\r\nTransfer-Encoding: chunked", 400),
            ("Content-Length: 1\r\nContent-Length: 2", 400),
            ("Content-Length: +1", 400),
            ("Content-Length : 1", 400),
            ("Transfer-Encoding: chunked, identity", 400),
            ("Host: ok.test\r\nHost: no.test", 400),
            ("X: a\r\n Host: no.test", 400),
            ("X: a\rHost: no.test", 400),
            (&many, 400),
            (&long, 431),
        ];
        for (fields, status) in cases {
            let mut client = rig.send(format!("POST http://ok.test/ HTTP/1.1\r\n{fields}\r\n\r\n"));
            assert_eq!(client.status(), status, "{fields:.60}");
        }
        for url in ["/", "http://ok.test@no.test/", "http://no.test#.ok.test/", "ftp://ok.test/"] {
            assert_eq!(rig.get(url).status(), 400, "{url}");
        }
        server.assert_unvisited();

        for chunk in
            ["1\nx", "1;a\nb\r\nx", "\r\n", "-1\r\n", "1\r\nxy\r\n", "0\r\nGET / HTTP/1.1\r\n"]
        {
            let head = "POST http://ok.test/ HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";
            assert_eq!(rig.send(format!("{head}{chunk}")).status(), 400, "{chunk:?}");
            assert!(!server.accept().rest().contains("GET"));
        }
    });
}

#[test]
fn both_bodies_stream_at_once() {
    sealed(|| {
        let (rig, server) = start();
        let fields = "Expect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n";
        let mut client = rig.send(format!("PUT http://ok.test/ HTTP/1.1\r\n{fields}"));
        let mut origin = server.accept();
        assert!(origin.head().ends_with(fields));
        let head = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
        for part in ["HTTP/1.1 100 Continue\r\n\r\n", head] {
            origin.put(part);
            client.expect(part);
        }
        for part in ["3;x=y\r\non", "e\r\n", "3\r\ntwo\r\n", "0\r\nSum: 1\r\n\r\n"] {
            client.put(part);
            origin.expect(part);
            origin.put(part);
            client.expect(part);
        }
    });
}

#[test]
fn each_kind_of_answer_ends_where_it_should() {
    sealed(|| {
        let (rig, server) = start();
        let mut client = rig.send("HEAD http://ok.test/ HTTP/1.1\r\n\r\n");
        let mut origin = server.accept();
        let large =
            format!("HTTP/1.1 200 OK\r\nContent-Length: 5000000\r\n\r\n{}", "x".repeat(5_000_000));
        let headless = "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n";
        for answer in [headless, "HTTP/1.1 304 Same\r\nContent-Length: 9\r\n\r\n", &large, OK] {
            origin.head();
            std::thread::scope(|scope| {
                scope.spawn(|| origin.put(answer));
                client.expect(answer);
            });
            client.put("GET http://ok.test/ HTTP/1.1\r\n\r\n");
        }
        origin.head();
        origin.put("HTTP/1.0 200 OK\r\n\r\nto the end");
        drop(origin);
        assert_eq!(client.rest(), "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nto the end");

        let mut client = rig.get("http://ok.test/");
        let mut origin = server.accept();
        origin.head();
        origin.put(headless);
        client.expect(headless);
        drop(origin);
        assert_eq!(client.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    });
}

#[test]
fn a_kept_connection_is_shared_and_only_safe_requests_are_repeated() {
    sealed(|| {
        let (rig, server) = start();
        let mut client = rig.send("GET http://ok.test/ HTTP/1.0\r\n\r\n");
        let mut origin = server.accept();
        origin.expect("GET / HTTP/1.0\r\nHost: ok.test\r\nConnection: keep-alive\r\n\r\n");
        origin.put(OK);
        assert!(client.rest().ends_with("Connection: close\r\n\r\nhi"));

        let mut client = rig.get("http://ok.test/again");
        origin.head();
        drop(origin);
        assert!(server.answer().starts_with("GET /again "));
        assert_eq!(client.status(), 204);

        client.put("POST http://ok.test/ HTTP/1.1\r\n\r\n");
        server.accept().head();
        assert_eq!(client.status(), 502);
        server.assert_unvisited();
    });
}

#[test]
fn a_client_that_stops_sending_still_gets_its_answer() {
    sealed(|| {
        let (rig, server) = start();
        let mut client = rig.get("http://ok.test/");
        client.shutdown(Shutdown::Write).unwrap();
        let mut origin = server.accept();
        assert!(origin.rest().starts_with("GET / "));
        origin.put(OK);
        assert_eq!(client.rest(), OK);
    });
}

#[test]
fn an_answer_that_comes_before_the_body_ends_is_delivered() {
    sealed(|| {
        let (rig, server) = start();
        let mut client = rig.send("PUT http://ok.test/ HTTP/1.1\r\nContent-Length: 999\r\n\r\nx");
        server.answer();
        assert_eq!(client.status(), 204);
    });
}

#[test]
fn fifty_streams_and_an_idle_websocket_all_survive() {
    sealed(|| {
        let (rig, server) = start();
        let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
        let mut socket = rig.send(format!("GET http://ok.test/ HTTP/1.1\r\n{upgrade}"));
        let mut far = server.accept();
        assert!(far.head().ends_with(upgrade));
        far.put(format!("HTTP/1.1 101 Switching\r\n{upgrade}early"));
        socket.expect(format!("HTTP/1.1 101 Switching\r\n{upgrade}early"));

        let open = |_| {
            let (mut client, mut origin) = (rig.get("http://ok.test/"), server.accept());
            origin.head();
            origin.put("HTTP/1.1 200 OK\r\n\r\n");
            assert_eq!(client.status(), 200);
            (client, origin)
        };
        let mut streams: Vec<_> = (0..50).map(open).collect();
        for round in 0..3 {
            for (index, (client, origin)) in streams.iter_mut().enumerate() {
                origin.put(format!("data: {round} {index}\n\n"));
                client.expect(format!("data: {round} {index}\n\n"));
            }
        }
        socket.put(b"\x81\x80mask");
        far.expect(b"\x81\x80mask");
    });
}

#[test]
fn connections_past_the_limit_are_refused_at_once() {
    sealed(|| {
        use rustix::process::{Resource, Rlimit, setrlimit};
        setrlimit(Resource::Nofile, Rlimit { current: Some(120), maximum: Some(120) }).unwrap();
        let (rig, server) = start();
        let mut held: Vec<_> = (0..20).map(|_| rig.send("")).collect();
        assert!(rig.send("").rest().contains("limit of 20 open connections"));
        held[19].put("GET http://ok.test/ HTTP/1.1\r\n\r\n");
        server.answer();
        assert_eq!(held[19].status(), 204);
    });
}
