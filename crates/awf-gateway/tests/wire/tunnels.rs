//! What `CONNECT` lets through.

use std::io::{ErrorKind, Read};
use std::net::Shutdown;
use std::time::Duration;

use crate::rig::*;

/// A real client's hello, cut into records of at most `record` bytes.
fn hello(name: &str, record: usize) -> Vec<u8> {
    let mut wire = Vec::new();
    tls_client(name, b"").write_tls(&mut wire).unwrap();
    let frame = |part: &[u8]| {
        let length = u16::try_from(part.len()).unwrap().to_be_bytes();
        [&wire[..3], &length, part].concat()
    };
    wire[5..].chunks(record).flat_map(frame).collect()
}

#[test]
fn the_hello_must_name_the_target_however_it_is_split() {
    sealed(|| {
        let (rig, server) = (Rig::start(allowing("ok.test")), Server::at("192.0.2.1:443"));
        for (record, packet) in [(9999, 9999), (9999, 7), (1, 9999), (3, 50)] {
            // An address is sent as no name at all.
            for name in ["ok.test", "192.0.2.1"] {
                let good = hello(name, record);
                rig.tunnel("ok.test:443").trickle(&good, packet);
                server.accept().expect(good);
            }
            let mut client = rig.tunnel("ok.test:443");
            client.trickle(&hello("no.test", record), packet);
            assert_eq!(server.accept().rest(), "");
            assert_eq!(client.rest().as_bytes(), [0x15, 3, 3, 0, 2, 2, 49]);
        }
        let record = rig.finish();
        assert_eq!(
            record.rules()[..3],
            ["allow-both-plain", "allow-both-plain", "deny-target-mismatch"]
        );
        assert_eq!(record.entries.len(), 12);
        assert!(record.summary.report()[1].contains("no.test"));
    });
}

#[test]
fn a_hello_that_cannot_be_read_is_not_passed_on() {
    sealed(|| {
        let (rig, server) = (Rig::start(allowing("ok.test")), Server::at("192.0.2.1:443"));
        let after_alert = [&[0x15, 3, 3, 0, 2, 1, 90][..], &hello("no.test", 999)].concat();
        let endless =
            [&b"\x16\x03\x01\0\x04\x01\xff\xff\xff"[..], &b"\x16\x03\x01\0\0".repeat(14_000)]
                .concat();
        for bytes in [&after_alert[..], b"\x16\x03\x01\0\x05\x01\0\0\x01x", &endless] {
            let mut client = rig.tunnel("ok.test:443");
            client.put(bytes);
            assert_eq!(server.accept().rest(), "");
        }
    });
}

#[test]
fn every_request_in_a_tunnel_must_name_the_target() {
    sealed(|| {
        let (rig, server) = (Rig::start(allowing("ok.test")), Server::at("192.0.2.1:80"));
        let body = "GET / HTTP/1.1\r\nHost: no.test\r\n\r\n";
        let first = format!("POST / HTTP/1.1\r\nHost: ok.test\r\nContent-Length: 33\r\n\r\n{body}");
        let upgrade = "GET / HTTP/1.1\r\nHost: ok.test\r\nUpgrade: websocket\r\n\r\n";
        let cases = [
            (&*first, body),
            (&first, "GET http://no.test/ HTTP/1.1\r\nHost: ok.test\r\n\r\n"),
            (&first, "CONNECT no.test:80 HTTP/1.1\r\nHost: ok.test\r\n\r\n"),
            (&first, "GET / HTTP/1.1\r\nHost : no.test\r\n\r\n"),
            (upgrade, body),
            ("\r\n", "get  /  http/1.1\nHost: no.test\n\n"),
        ];
        for (good, bad) in cases {
            let mut client = rig.tunnel("ok.test:80");
            let mut origin = server.accept();
            client.trickle(good.as_bytes(), 5);
            origin.expect(good);
            client.put(bad);
            assert_eq!(origin.rest(), "", "{bad}");
            origin.put("earlier answer");
            drop(origin);
            assert!(client.rest().starts_with("earlier answerHTTP/1.1 403"));
        }
        let mut client = rig.tunnel("ok.test:80");
        client.put("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n");
        assert_eq!(server.accept().rest(), "");
    });
}

#[test]
fn other_protocols_behave_as_they_would_without_us() {
    sealed(|| {
        let (rig, server) = (Rig::start(allowing("ok.test:2222")), Server::at("192.0.2.1:2222"));
        let (mut client, mut origin) = (rig.tunnel("ok.test:2222"), server.accept());
        origin.put("SSH-2.0-mock\r\n");
        client.expect("SSH-2.0-mock\r\n");
        client.put("PING");
        origin.expect("PING");

        let mut random = fastrand::Rng::with_seed(1);
        let bulk: Vec<u8> = [0].into_iter().chain((0..3_000_000).map(|_| random.u8(..))).collect();
        std::thread::scope(|scope| {
            scope.spawn(|| (&client).put(&bulk));
            scope.spawn(|| (&origin).put(&bulk));
            (&origin).expect(&bulk);
            (&client).expect(&bulk);
        });
        client.shutdown(Shutdown::Write).unwrap();
        assert_eq!(origin.rest(), "");
        origin.put("after the half-close");
        client.expect("after the half-close");
        rustix::net::sockopt::set_socket_linger(&origin, Some(Duration::ZERO)).unwrap();
        drop(origin);
        assert_eq!(client.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);

        let mut client = rig.send("CONNECT ok.test:2222 HTTP/1.1\r\n\r\nsent early\n");
        let mut origin = server.accept();
        origin.expect("sent early\n");
        origin.shutdown(Shutdown::Write).unwrap();
        assert_eq!((client.status(), client.rest()), (200, String::new()));
        client.put("still heard");
        origin.expect("still heard");
    });
}

#[test]
fn a_credential_in_a_url_stays_inside_even_when_trickled() {
    sealed(|| {
        let rig = Rig::start(awf_policy::Spec { dlp: true, ..allowing("ok.test") });
        let server = Server::at("192.0.2.1:80");
        let path = format!("/ghp_{}", "a".repeat(36));
        assert_eq!(rig.get(&format!("http://ok.test{path}")).status(), 403);
        server.assert_unvisited();
        rig.tunnel("ok.test:80").trickle(format!("GET {path} HTTP/1.1\r\n\r\n").as_bytes(), 9);
        assert_eq!(server.accept().rest(), "");
        let record = rig.finish();
        assert_eq!(record.rules(), ["deny-dlp"; 2]);
        assert!(!format!("{:?}", record.entries).contains("ghp_"));
    });
}
