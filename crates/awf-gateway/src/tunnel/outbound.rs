//! Checks that what a client sends through a tunnel is meant for the tunnel's target.

use std::io::{self, ErrorKind};

use awf_policy::{Denial, Route, Scheme, Url};

use super::Link;
use super::hello::{Assembler, Hello};
use super::sniff::{Protocol, sniff};
use crate::http1::{Request, pass_body, read_head};
use crate::logs::journal::{Pending, Visit};
use crate::net::conn::{Reader, Writer};
use crate::refusal::Refusal;

/// A fatal `access_denied` alert.
pub(crate) const TLS_DENIAL: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 49];

pub(super) enum Stop {
    Broken,
    /// With what to tell the client, in its own protocol.
    Denied(Vec<u8>),
}

impl From<io::Error> for Stop {
    fn from(_: io::Error) -> Stop {
        Stop::Broken
    }
}

pub(super) struct Outbound<'a> {
    pub link: Link<'a>,
    pub visit: Visit<'a>,
    pub entry: Option<Pending<'a>>,
}

impl Outbound<'_> {
    /// Passes bytes on until none that follow need checking.
    pub async fn check(&mut self, from: &mut Reader<'_>, to: &mut Writer<'_>) -> Result<(), Stop> {
        loop {
            let (protocol, sent) = self.identify(from, to).await?;
            let denial = match protocol {
                Some(Protocol::Http) => {
                    self.pass_requests(from, to, sent).await?;
                    continue;
                }
                Some(Protocol::Tls) => {
                    let verdict = self.check_hello(from).await?;
                    verdict.map_err(|denial| self.deny(denial, |_| TLS_DENIAL.into()))?;
                    None
                }
                Some(Protocol::Http2) if self.has_url_rules() || !self.has_own_port() => {
                    Some("it is HTTP/2 without TLS")
                }
                _ if self.has_own_port() || from.buf.is_empty() => None,
                _ if self.has_url_rules() => Some("--allow-urls is set and it is not HTTP"),
                _ => None,
            };
            if let Some(why) = denial {
                return Err(self.deny(Denial::Unreadable(why), |_| Vec::new()));
            }
            bytes::Buf::advance(from.buf, sent);
            self.accept();
            return Ok(());
        }
    }

    /// Writes the tunnel's line in the log, if it is still due.
    pub fn accept(&mut self) {
        self.entry = None;
    }

    fn deny(&mut self, denial: Denial, tell: impl Fn(&Refusal) -> Vec<u8>) -> Stop {
        let refusal = denial.into();
        match self.entry.take() {
            Some(mut entry) => entry.refuse(&refusal),
            None => self.link.client.context.journal.refuse(&self.visit, &refusal),
        }
        Stop::Denied(tell(&refusal))
    }

    /// The operator named this very port, and so expects protocols other than the web's on it.
    fn has_own_port(&self) -> bool {
        matches!(&self.link.grant.route, Route::Remote { rule, .. } if rule.port.is_some())
    }

    fn has_url_rules(&self) -> bool {
        !self.link.client.context.policy.url_rules().is_empty()
    }

    /// Reads until the protocol is known, or nothing if the client stops first. Also returns how
    /// many of the buffered bytes were already sent.
    ///
    /// An unfinished first line is sent on, since its writer may be waiting for a reply, and no
    /// server acts on a request before its head ends. Only a URL under scrutiny is held back.
    async fn identify(
        &self,
        from: &mut Reader<'_>,
        to: &mut Writer<'_>,
    ) -> io::Result<(Option<Protocol>, usize)> {
        let reads_urls = self.has_url_rules() || self.link.client.context.policy.dlp();
        let holds_back = reads_urls && !self.has_own_port();
        let (mut seen, mut sent) = (0, 0);
        loop {
            if seen == 0 {
                let blank = from.buf.iter().take_while(|byte| b"\r\n".contains(byte)).count();
                to.send(&from.buf.split_to(blank)).await?;
            }
            if let Some(protocol) = sniff(from.buf, seen) {
                return Ok((Some(protocol), sent));
            }
            seen = from.buf.len();
            if !holds_back {
                to.send(&from.buf[sent..]).await?;
                sent = seen;
            }
            if !from.fill().await? {
                return Ok((None, sent));
            }
        }
    }

    async fn check_hello(&self, from: &mut Reader<'_>) -> io::Result<Result<(), Denial>> {
        let Link { client, target, grant } = self.link;
        if client.context.intercepts(target, grant) {
            return Ok(Err(Denial::Unreadable("TLS must start the connection to be intercepted")));
        }
        let mut assembler = Assembler::default();
        loop {
            match assembler.read(from.buf) {
                Hello::Names(names) => {
                    let policy = &client.context.policy;
                    let check = |name: &String| policy.check_claim(target, "TLS hello", name);
                    return Ok(names.iter().try_for_each(check));
                }
                Hello::Incomplete if from.fill().await? => {}
                _ => return Ok(Err(Denial::Unreadable("its TLS hello is malformed"))),
            }
        }
    }

    /// Passes requests until the client stops, or asks to switch to another protocol.
    async fn pass_requests(
        &mut self,
        from: &mut Reader<'_>,
        to: &mut Writer<'_>,
        mut sent: usize,
    ) -> Result<(), Stop> {
        let Link { client, target, .. } = self.link;
        let tell = |refusal: &Refusal| refusal.to_wire(Some(target));
        loop {
            let passed = async {
                let Some(head) = read_head(from).await? else {
                    return Ok(Ok(false));
                };
                let request = Request::parse(&head)?;
                if let Err(denial) = self.check_request(&request) {
                    return Ok(Err(denial));
                }
                self.accept();
                write_head(&head, &request, to.buf);
                to.buf.drain(..std::mem::take(&mut sent));
                pass_body(request.framing, from, to, &client.watchdog).await?;
                io::Result::Ok(Ok(request.fields.upgrade().is_none()))
            };
            match passed.await {
                Ok(Ok(true)) => {}
                Ok(Ok(false)) => return Ok(()),
                Ok(Err(denial)) => return Err(self.deny(denial, tell)),
                Err(e) if matches!(e.kind(), ErrorKind::InvalidData | ErrorKind::FileTooLarge) => {
                    return Err(self.deny(Denial::Unreadable("it is malformed HTTP"), tell));
                }
                Err(_) => return Err(Stop::Broken),
            }
        }
    }

    fn check_request(&self, request: &Request) -> Result<(), Denial> {
        let Link { client, target, .. } = self.link;
        let mut path = request.target;
        // A server goes by the host in the request line, if there is one, and not by the header.
        if !path.starts_with('/') && path != "*" {
            let (_, rest) = Scheme::split(path);
            let authority;
            (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
            client.context.policy.check_claim(target, "request line", authority)?;
        }
        let url = Url { scheme: Scheme::Http, target: target.clone(), path };
        client.context.check_request(request.method, request.host, &url)
    }
}

/// Copies a head with every line ended by CRLF, so that the server finds the lines we found.
fn write_head(head: &[u8], request: &Request, out: &mut Vec<u8>) {
    let is_upgrade =
        |line: &[u8]| line.get(..8).is_some_and(|n| n.eq_ignore_ascii_case(b"upgrade:"));
    for line in head.split_inclusive(|&byte| byte == b'\n') {
        if !is_upgrade(line) || request.fields.upgrade().is_some() {
            let line = &line[..line.len() - 1];
            out.extend_from_slice(line.strip_suffix(b"\r").unwrap_or(line));
            out.extend_from_slice(b"\r\n");
        }
    }
}
