//! Mock hosts on documentation addresses, their certificate authority and their resolver.

use crate::Run;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::PrivateKeyDer;
use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;

/// The world's only name server. `/etc/resolv.conf` points at it.
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 53);

/// What a mock has seen, in order.
pub struct Log<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone> Log<T> {
    fn new() -> Self {
        Self(Arc::default())
    }

    fn share(&self) -> Self {
        Self(Arc::clone(&self.0))
    }

    fn push(&self, item: T) {
        self.0.lock().unwrap().push(item);
    }

    /// Everything since the last call.
    pub fn take(&self) -> Vec<T> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// With its query.
    pub path: String,
    /// Names are in lower case.
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|header| header.0 == name).map(|header| header.1.as_str())
    }
}

/// The connection that a request came on, plain or TLS. It is closed after one answer.
pub trait Connection: Read + Write + Send {}
impl<T: Read + Write + Send> Connection for T {}

/// Writes a whole response.
pub fn respond(
    to: &mut dyn Connection,
    status: u16,
    headers: &[(&str, &str)],
    body: &[u8],
) -> io::Result<()> {
    let headers: String =
        headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    let length = body.len();
    let head = format!(
        "HTTP/1.1 {status} Mock\r\nConnection: close\r\nContent-Length: {length}\r\n{headers}\r\n"
    );
    to.write_all(&[head.as_bytes(), body].concat())
}

/// A web server on ports 80 and 443.
pub struct Site {
    pub address: Ipv4Addr,
    /// The port of each accepted connection, whether or not a request followed.
    pub connections: Log<u16>,
    pub requests: Log<Request>,
}

pub struct Network {
    /// The certificate that `SSL_CERT_FILE` names.
    pub ca_file: PathBuf,
    /// The names that the resolver was asked for.
    pub queries: Log<String>,
    authority: CertifiedIssuer<'static, KeyPair>,
    names: Arc<Mutex<Vec<(String, Ipv4Addr)>>>,
}

impl Network {
    /// All of 192.0.2.0/24, 198.51.100.0/24 and 203.0.113.0/24 becomes local. Nothing else is routed.
    pub(crate) fn create(dir: &Path) -> Self {
        fs::create_dir(dir).unwrap();
        fs::write(dir.join("hosts"), "127.0.0.1 localhost\n").unwrap();
        fs::write(dir.join("resolv.conf"), format!("nameserver {RESOLVER}\n")).unwrap();
        let script = "for file in hosts resolv.conf; do mount --bind $file /etc/$file; done
            printf '%s\\n' 'link set lo up' 'address add '{192.0.2,198.51.100,203.0.113}'.254/24 dev lo' | ip -batch -";
        Command::new("bash").args(["-ec", script]).current_dir(dir).run().ok();

        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        params.distinguished_name.push(DnType::CommonName, "AWF test authority");
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let ca_file = dir.join("ca.pem");
        fs::write(&ca_file, authority.pem()).unwrap();
        let network = Self { ca_file, queries: Log::new(), authority, names: Arc::default() };
        let (socket, names, queries) = (
            UdpSocket::bind((RESOLVER, 53)).unwrap(),
            network.names.clone(),
            network.queries.share(),
        );
        thread::spawn(move || resolve(&socket, &names, &queries));
        network
    }

    /// Makes an address outside the documentation ranges local to this world.
    pub fn add_address(&self, address: Ipv4Addr) {
        Command::new("ip")
            .args(["address", "add", &format!("{address}/32"), "dev", "lo"])
            .run()
            .ok();
    }

    /// Lets the resolver answer for `name`.
    pub fn add_name(&self, name: &str, address: Ipv4Addr) {
        self.names.lock().unwrap().push((name.to_owned(), address));
    }

    /// A site that answers every request with `text`.
    pub fn page(&self, name: &str, text: &'static str) -> Site {
        self.site(name, move |_, to| respond(to, 200, &[], text.as_bytes()))
    }

    /// A site with a new address in 192.0.2.0/24, which the resolver gives for `name`.
    pub fn site<F>(&self, name: &str, answer: F) -> Site
    where
        F: Fn(&Request, &mut dyn Connection) -> io::Result<()> + Send + Sync + 'static,
    {
        let index = u8::try_from(self.names.lock().unwrap().len() + 1).unwrap();
        self.site_at(name, Ipv4Addr::new(192, 0, 2, index), answer)
    }

    pub fn site_at<F>(&self, name: &str, address: Ipv4Addr, answer: F) -> Site
    where
        F: Fn(&Request, &mut dyn Connection) -> io::Result<()> + Send + Sync + 'static,
    {
        self.add_name(name, address);
        let site = Site { address, connections: Log::new(), requests: Log::new() };
        let (answer, tls) = (Arc::new(answer), self.server_config(name));
        for port in [80, 443] {
            let (answer, tls) = (answer.clone(), tls.clone());
            let (connections, requests) = (site.connections.share(), site.requests.share());
            let exchange = move |connection: &mut dyn Connection| {
                let request = read_request(connection)?;
                requests.push(request.clone());
                answer(&request, connection).and_then(|()| connection.flush())
            };
            listen(address, port, move |mut stream| {
                connections.push(port);
                if port == 80 {
                    return exchange(&mut stream);
                }
                let mut secured = rustls::StreamOwned::new(
                    rustls::ServerConnection::new(tls.clone()).unwrap(),
                    stream,
                );
                exchange(&mut secured)?;
                secured.conn.send_close_notify();
                secured.flush()
            });
        }
        site
    }

    /// A certificate for `name` and its key, both as PEM.
    pub fn certificate(&self, name: &str) -> (String, String) {
        let (certificate, key) = self.issue(name);
        (certificate.pem(), key.serialize_pem())
    }

    fn issue(&self, name: &str) -> (rcgen::Certificate, KeyPair) {
        let (mut params, key) =
            (CertificateParams::new([name.to_owned()]).unwrap(), KeyPair::generate().unwrap());
        params.use_authority_key_identifier_extension = true;
        (params.signed_by(&key, &self.authority).unwrap(), key)
    }

    fn server_config(&self, name: &str) -> Arc<rustls::ServerConfig> {
        let (certificate, key) = self.issue(name);
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        #[allow(deprecated, reason = "it wants a provider with post-quantum key exchange")]
        let builder = rustls::ServerConfig::builder().with_no_client_auth();
        Arc::new(builder.with_single_cert(vec![certificate.der().clone()], key).unwrap())
    }
}

/// Serves each TCP connection on a thread of its own.
pub fn listen(
    address: Ipv4Addr,
    port: u16,
    serve: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static,
) {
    let (listener, serve) = (TcpListener::bind((address, port)).unwrap(), Arc::new(serve));
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let serve = serve.clone();
            thread::spawn(move || stream.set_nodelay(true).and_then(|()| serve(stream)));
        }
    });
}

fn read_request(connection: &mut dyn Connection) -> io::Result<Request> {
    let mut reader = BufReader::new(connection);
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        if reader.read_until(b'\n', &mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let mut headers = [httparse::EMPTY_HEADER; 128];
    let mut parsed = httparse::Request::new(&mut headers);
    parsed.parse(&head).map_err(io::Error::other)?;
    let pair = |header: &httparse::Header<'_>| {
        (header.name.to_lowercase(), String::from_utf8_lossy(header.value).into_owned())
    };
    let mut request = Request {
        method: parsed.method.unwrap_or_default().to_owned(),
        path: parsed.path.unwrap_or_default().to_owned(),
        headers: parsed.headers.iter().map(pair).collect(),
        body: Vec::new(),
    };
    let length =
        request.header("content-length").map_or(Ok(0), str::parse).map_err(io::Error::other)?;
    reader.by_ref().take(length).read_to_end(&mut request.body)?;
    while request.header("transfer-encoding").is_some() {
        let mut size = String::new();
        reader.read_line(&mut size)?;
        let size = u64::from_str_radix(size.trim(), 16).map_err(io::Error::other)?;
        reader.by_ref().take(size).read_to_end(&mut request.body)?;
        reader.read_exact(&mut [0; 2])?;
        if size == 0 {
            break;
        }
    }
    Ok(request)
}

/// Answers A queries for the known names, with no records for other types and NXDOMAIN for the rest.
fn resolve(socket: &UdpSocket, names: &Mutex<Vec<(String, Ipv4Addr)>>, queries: &Log<String>) {
    let mut packet = [0; 1500];
    while let Ok((_, client)) = socket.recv_from(&mut packet) {
        let (mut labels, mut at) = (Vec::new(), 12);
        while let length @ 1.. = usize::from(packet[at]) {
            labels.push(String::from_utf8_lossy(&packet[at + 1..=at + length]).to_lowercase());
            at += length + 1;
        }
        let name = labels.join(".");
        let known: Vec<_> = names
            .lock()
            .unwrap()
            .iter()
            .filter(|entry| entry.0 == name)
            .map(|entry| entry.1)
            .collect();
        queries.push(name);
        let answers = if packet[at + 2] == 1 { &known[..] } else { &[] };
        let (code, count) =
            (if known.is_empty() { 0x83 } else { 0x80 }, u8::try_from(answers.len()).unwrap());
        let mut reply =
            [&packet[..2], &[0x81, code, 0, 1, 0, count, 0, 0, 0, 0], &packet[12..at + 5]].concat();
        for address in answers {
            reply.extend(
                [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4].into_iter().chain(address.octets()),
            );
        }
        socket.send_to(&reply, client).unwrap();
    }
}
