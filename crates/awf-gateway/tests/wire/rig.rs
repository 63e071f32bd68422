//! A gateway and its mock servers, in a network namespace with no uplink.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use awf_gateway::logs::{Entry, Source};
use awf_gateway::{Config, Gateway, GuestSetup, PROXY_ADDRESS, Summary, Transport};
use awf_policy::{Policy, Spec, parse_csv};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustls::pki_types::ServerName;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, QTYPE, RCODE, ResourceRecord, TYPE};
use tempfile::TempDir;

const INSIDE: &str = "AWF_WIRE_TEST_INSIDE";
/// Turns a hang into a failure.
const PATIENCE: Option<Duration> = Some(Duration::from_secs(20));
const SET_UP: &str = r#"
    set -e
    ip link set lo up
    for range in 172.30.0.0/24 192.0.2.0/24 10.9.0.0/24 169.254.7.0/24; do
        ip route add local $range dev lo
    done
    ip address add 2001:db8::1/128 dev lo
    echo '192.0.2.1 ok.test no.test
        10.9.0.1 inner.test db.ok.test
        127.0.0.1 loop.ok.test
        169.254.7.7 link.ok.test
        192.0.2.9 parent.test
        192.0.2.7 twice.ok.test
        2001:db8::1 twice.ok.test' > "$1/hosts"
    printf 'nameserver 192.0.2.53\nsearch corp.test\n' > "$1/resolv.conf"
    for file in hosts resolv.conf; do mount --bind "$1/$file" /etc/$file; done
    shift
    exec "$@"
"#;

/// Runs the current test again in namespaces of its own, where it runs `test`.
pub fn sealed(test: impl FnOnce()) {
    if std::env::var_os(INSIDE).is_some() {
        return test();
    }
    let files = TempDir::new().unwrap();
    let output = Command::new("unshare")
        .args(["--user", "--map-root-user", "--net", "--mount", "sh", "-c", SET_UP, "sh"])
        .args([files.path(), &std::env::current_exe().unwrap()])
        .args(["--exact", thread::current().name().unwrap()])
        .env_clear()
        .envs([(INSIDE, "1"), ("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")])
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

pub fn allowing(rules: &str) -> Spec {
    Spec { allow: parse_csv(rules).unwrap(), ..Spec::default() }
}

pub struct Rig {
    pub guest: GuestSetup,
    logs: TempDir,
    stop: UnixStream,
    serving: JoinHandle<Summary>,
}

/// What a run left behind.
pub struct Record {
    pub summary: Summary,
    pub entries: Vec<Entry>,
    pub logs: TempDir,
}

impl Record {
    pub fn rules(&self) -> Vec<&str> {
        self.entries.iter().map(|entry| entry.rule.as_deref().unwrap_or("-")).collect()
    }
}

impl Rig {
    pub fn start(spec: Spec) -> Rig {
        Rig::start_with(spec, Config::default())
    }

    pub fn start_with(spec: Spec, config: Config) -> Rig {
        let logs = TempDir::new().unwrap();
        let (policy, logs_dir) = (Policy::new(spec).unwrap(), logs.path().into());
        let gateway = Gateway::open(Config { policy, logs_dir, ..config }).unwrap();
        let sockets = gateway.endpoints().into_iter().map(|endpoint| match endpoint.transport {
            Transport::Tcp => TcpListener::bind(endpoint.address).unwrap().into(),
            Transport::Udp => UdpSocket::bind(endpoint.address).unwrap().into(),
        });
        let (sockets, guest) = (sockets.collect(), gateway.guest());
        let (stop, theirs) = UnixStream::pair().unwrap();
        let serving = thread::spawn(move || gateway.serve(sockets, theirs).unwrap());
        Rig { guest, logs, stop, serving }
    }

    pub fn send(&self, bytes: impl AsRef<[u8]>) -> TcpStream {
        let mut client = connect(&PROXY_ADDRESS.to_string());
        client.put(bytes);
        client
    }

    pub fn get(&self, url: &str) -> TcpStream {
        self.send(format!("GET {url} HTTP/1.1\r\n\r\n"))
    }

    pub fn tunnel(&self, target: &str) -> TcpStream {
        let mut client = self.send(format!("CONNECT {target} HTTP/1.1\r\n\r\n"));
        client.expect("HTTP/1.1 200 Connection established\r\n\r\n");
        client
    }

    pub fn finish(self) -> Record {
        drop(self.stop);
        let summary = self.serving.join().unwrap();
        let mut entries = Vec::new();
        let source = Source::at(self.logs.path()).unwrap();
        assert_eq!(source.for_each(|entry| entries.push(entry)).unwrap(), 0);
        Record { summary, entries, logs: self.logs }
    }
}

pub fn connect(address: &str) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_nodelay(true).unwrap();
    stream.set_read_timeout(PATIENCE).unwrap();
    stream
}

pub struct Server(TcpListener);

impl Server {
    /// Listens, and shows that the address can be reached without the gateway.
    pub fn at(address: &str) -> Server {
        let server = Server(TcpListener::bind(address).unwrap());
        set_socket_timeout(&server.0, Timeout::Recv, PATIENCE).unwrap();
        let _control = (connect(address), server.accept());
        server
    }

    pub fn accept(&self) -> TcpStream {
        self.0.accept().unwrap().0
    }

    /// Answers one request with 204, and returns its head.
    pub fn answer(&self) -> String {
        let mut stream = self.accept();
        let head = stream.head();
        stream.put("HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n");
        head
    }

    #[track_caller]
    pub fn assert_unvisited(&self) {
        self.0.set_nonblocking(true).unwrap();
        assert_eq!(self.0.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
        self.0.set_nonblocking(false).unwrap();
    }
}

pub trait Wire: Read + Write {
    fn put(&mut self, bytes: impl AsRef<[u8]>) {
        self.write_all(bytes.as_ref()).unwrap();
    }

    /// Sends each piece in a packet of its own.
    fn trickle(&mut self, bytes: &[u8], piece: usize) {
        for chunk in bytes.chunks(piece) {
            self.put(chunk);
            thread::sleep(Duration::from_millis(2));
        }
    }

    #[track_caller]
    fn expect(&mut self, bytes: impl AsRef<[u8]>) {
        let mut got = vec![0; bytes.as_ref().len()];
        self.read_exact(&mut got).unwrap();
        assert!(got == bytes.as_ref(), "got {}", got[..got.len().min(999)].escape_ascii());
    }

    fn head(&mut self) -> String {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            let mut byte = [0];
            self.read_exact(&mut byte).unwrap();
            head.extend(byte);
        }
        String::from_utf8(head).unwrap()
    }

    fn status(&mut self) -> u16 {
        self.head()[9..12].parse().unwrap()
    }

    fn rest(&mut self) -> String {
        let mut rest = Vec::new();
        self.read_to_end(&mut rest).unwrap();
        String::from_utf8_lossy(&rest).into_owned()
    }
}

impl<T: Read + Write> Wire for T {}

/// A DNS server that puts names starting with `www.` at 192.0.2.1, and notes every question.
pub fn resolver(address: &str) -> Arc<Mutex<Vec<String>>> {
    let socket = UdpSocket::bind((address, 53)).unwrap();
    let asked = Arc::<Mutex<Vec<String>>>::default();
    let notes = asked.clone();
    thread::spawn(move || {
        let mut bytes = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut bytes) {
            let query = Packet::parse(&bytes[..length]).unwrap();
            let question = query.questions[0].clone();
            let name = question.qname.to_string();
            let mut reply = Packet::new_reply(query.id());
            reply.set_flags(simple_dns::PacketFlag::RECURSION_AVAILABLE);
            if !name.starts_with("www.") {
                *reply.rcode_mut() = RCODE::NameError;
            } else if question.qtype == QTYPE::TYPE(TYPE::A) {
                let data = RData::A(std::net::Ipv4Addr::new(192, 0, 2, 1).into());
                reply.answers.push(ResourceRecord::new(question.qname.clone(), CLASS::IN, 9, data));
            }
            reply.questions.push(question);
            notes.lock().unwrap().push(name);
            socket.send_to(&reply.build_bytes_vec().unwrap(), client).unwrap();
        }
    });
    asked
}

/// A TLS client that trusts the certificates in `pem`.
pub fn tls_client(name: &str, pem: &[u8]) -> rustls::ClientConnection {
    use rustls::pki_types::{CertificateDer, pem::PemObject};
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem).flatten());
    let config = rustls::ClientConfig::builder_with_provider(
        rustls::crypto::aws_lc_rs::default_provider().into(),
    )
    .with_safe_default_protocol_versions()
    .unwrap()
    .with_root_certificates(roots)
    .with_no_client_auth();
    rustls::ClientConnection::new(config.into(), ServerName::try_from(name.to_owned()).unwrap())
        .unwrap()
}
