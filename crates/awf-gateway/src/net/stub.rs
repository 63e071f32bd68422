//! Asks the servers of `--dns-servers`.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

const PATIENCE: Duration = Duration::from_secs(2);
/// How long one family's answer is waited for once the other has given addresses.
const GRACE: Duration = Duration::from_millis(200);
const ROUNDS: usize = 2;

pub(super) async fn look_up(servers: &[IpAddr], name: &str) -> io::Result<Vec<IpAddr>> {
    let mut v4 = std::pin::pin!(ask_each(servers, name, TYPE::A));
    let mut v6 = std::pin::pin!(ask_each(servers, name, TYPE::AAAA));
    let (first, other) = tokio::select! {
        biased;
        first = &mut v4 => (first, v6),
        first = &mut v6 => (first, v4),
    };
    match first {
        Ok(mut addresses) if !addresses.is_empty() => {
            addresses.extend(timeout(GRACE, other).await.into_iter().flatten().flatten());
            Ok(addresses)
        }
        _ => other.await,
    }
}

async fn ask_each(servers: &[IpAddr], name: &str, kind: TYPE) -> io::Result<Vec<IpAddr>> {
    let mut failure = io::Error::new(ErrorKind::TimedOut, "no DNS server answered");
    for &server in servers.iter().cycle().take(servers.len() * ROUNDS) {
        match timeout(PATIENCE, ask(SocketAddr::new(server, 53), name, kind)).await {
            Ok(Ok(addresses)) => return Ok(addresses),
            Ok(Err(error)) => failure = io::Error::other(format!("DNS server {server}: {error}")),
            Err(_) => {}
        }
    }
    Err(failure)
}

async fn ask(server: SocketAddr, name: &str, kind: TYPE) -> io::Result<Vec<IpAddr>> {
    let mut id = [0; 2];
    rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())?;
    let mut query = Packet::new_query(u16::from_be_bytes(id));
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    let question = Question::new(Name::new_unchecked(name), kind.into(), CLASS::IN.into(), false);
    query.questions.push(question);
    let bytes = query.build_bytes_vec().map_err(io::Error::other)?;

    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(&bytes).await?;
    let mut reply = vec![0; 4096];
    let length = loop {
        let length = socket.recv(&mut reply).await?;
        if reply[..length].starts_with(&id) {
            break length;
        }
    };
    reply.truncate(length);
    let is_truncated = simple_dns::header_buffer::has_flags(&reply, PacketFlag::TRUNCATION);
    if is_truncated.map_err(io::Error::other)? {
        reply = ask_over_tcp(server, &bytes).await?;
    }

    let reply = Packet::parse(&reply).map_err(io::Error::other)?;
    let is_ours = |asked: &Question| asked.qname.to_string().eq_ignore_ascii_case(name);
    if !matches!(reply.rcode(), RCODE::NoError | RCODE::NameError) {
        return Err(io::Error::other(format!("it answered {:?}", reply.rcode())));
    }
    if !reply.questions.first().is_some_and(is_ours) {
        return Err(io::Error::other("it answered another question"));
    }
    let addresses = reply.answers.iter().filter_map(|record| match &record.rdata {
        RData::A(a) => Some(Ipv4Addr::from(a.address).into()),
        RData::AAAA(aaaa) => Some(Ipv6Addr::from(aaaa.address).into()),
        _ => None,
    });
    Ok(addresses.collect())
}

async fn ask_over_tcp(server: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let length = u16::try_from(query.len()).map_err(io::Error::other)?;
    let mut stream = TcpStream::connect(server).await?;
    stream.write_all(&[&length.to_be_bytes(), query].concat()).await?;
    let mut reply = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut reply).await?;
    Ok(reply)
}
