//! `--ssl-bump`, with TLS on both sides.

use std::net::TcpStream;
use std::sync::Arc;

use awf_gateway::Config;
use awf_policy::{Spec, parse_csv};
use rustls::{ClientConnection, ServerConfig, ServerConnection, StreamOwned};

use crate::rig::*;

struct Bumped {
    rig: Rig,
    server: Server,
    tls: Arc<ServerConfig>,
}

impl Bumped {
    /// The server has a trusted certificate for `certified`.
    fn start(urls: &str, certified: &str) -> Bumped {
        let made = rcgen::generate_simple_self_signed([certified.into()]).unwrap();
        let mut roots = tempfile::NamedTempFile::new().unwrap();
        roots.put(made.cert.pem() + &made.signing_key.serialize_pem());
        let tls = ServerConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        )
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
        let tls = tls.with_single_cert(vec![made.cert.into()], made.signing_key.into()).unwrap();
        let spec =
            Spec { ssl_bump: true, allow_urls: parse_csv(urls).unwrap(), ..allowing("ok.test") };
        let config = Config { trust_file: Some(roots.path().into()), ..Config::default() };
        Bumped {
            rig: Rig::start_with(spec, config),
            server: Server::at("192.0.2.1:443"),
            tls: tls.into(),
        }
    }

    fn client(&self, name: &str) -> StreamOwned<ClientConnection, TcpStream> {
        let mut files = self.rig.guest.files.iter();
        let (_, bundle) = files.find(|(path, _)| path.ends_with("ca-bundle.pem")).unwrap();
        assert!(!String::from_utf8_lossy(bundle).contains("PRIVATE"));
        StreamOwned::new(tls_client(name, bundle), self.rig.tunnel("ok.test:443"))
    }

    fn origin(&self) -> StreamOwned<ServerConnection, TcpStream> {
        StreamOwned::new(ServerConnection::new(self.tls.clone()).unwrap(), self.server.accept())
    }
}

#[test]
fn each_request_inside_tls_is_checked_and_logged() {
    sealed(|| {
        let bumped = Bumped::start("GET https://ok.test/pub/*", "ok.test");
        let mut client = bumped.client("ok.test");
        for denied in [
            "POST /pub/a HTTP/1.1\r\nHost: ok.test",
            "GET /pub/../a HTTP/1.1\r\nHost: ok.test",
            "GET /pub/a HTTP/1.1\r\nHost: ok.test\r\nX-HTTP-Method-Override: DELETE",
            "GET /pub/a HTTP/1.1\r\nHost: no.test",
            "GET https://no.test/pub/a HTTP/1.1\r\nHost: ok.test",
        ] {
            client.put(format!("{denied}\r\n\r\n"));
            assert!(client.head().contains("HTTP/1.1 403"), "{denied}");
        }
        client.put("GET /pub/a?token=1 HTTP/1.1\r\nHost: OK.test\r\n\r\n");
        let mut origin = bumped.origin();
        assert_eq!(
            origin.head().to_lowercase(),
            "get /pub/a?token=1 http/1.1\r\nhost: ok.test\r\n\r\n"
        );
        origin.put("HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\none");
        assert!(client.head().contains("HTTP/1.1 200"));
        client.expect("one");
        origin.put("two");
        client.expect("two");

        // Nothing but HTTP inside TLS can be matched against a pattern.
        bumped.rig.tunnel("ok.test:443").put("SSH-2.0-x\r\n");
        assert_eq!(bumped.server.accept().rest(), "");
        let record = bumped.rig.finish();
        assert_eq!(record.rules()[1..4], ["deny-unlisted-url"; 3]);
        assert_eq!(record.entries[6].url, "https://ok.test/pub/a?");
    });
}

#[test]
fn a_wrong_name_fails_on_either_side() {
    sealed(|| {
        let bumped = Bumped::start("", "other.test");
        let mut client = bumped.client("ok.test");
        client.put("GET / HTTP/1.1\r\nHost: ok.test\r\n\r\n");
        let mut origin = bumped.origin();
        assert!(origin.conn.complete_io(&mut origin.sock).is_err());
        assert_eq!(client.status(), 502);

        let mut client = bumped.client("no.test");
        let error = client.conn.complete_io(&mut client.sock).unwrap_err();
        assert!(error.to_string().contains("AccessDenied"), "{error}");
    });
}

#[test]
fn websockets_and_clients_without_tls_are_served() {
    sealed(|| {
        let bumped = Bumped::start("", "ok.test");
        let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
        let mut client = bumped.client("ok.test");
        client.put(format!("GET / HTTP/1.1\r\nHost: ok.test\r\n{upgrade}"));
        let mut origin = bumped.origin();
        assert!(origin.head().contains("websocket"));
        origin.put(format!("HTTP/1.1 101 Switching\r\n{upgrade}down"));
        assert_eq!(client.status(), 101);
        client.expect("down");
        client.put("up");
        origin.expect("up");

        let mut plain = bumped.rig.get("https://ok.test/plain");
        let mut origin = bumped.origin();
        assert!(origin.head().starts_with("GET /plain "));
        origin.put("HTTP/1.1 204 No Content\r\n\r\n");
        assert_eq!(plain.status(), 204);
    });
}
