//! A client for a VMM's API. A guest may have taken the VMM over, so replies are bounded.

use crate::session::PATIENCE;
use crate::{Error, Result};
use awf_sys::Context;
use awf_sys::process::first_ready;
use awf_sys::signal::Signals;
use serde_json::Value;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::{Duration, Instant};

const MAX_REPLY: usize = 1 << 20;

pub struct Api<'a> {
    pub vmm: &'static str,
    pub socket: PathBuf,
    /// Readable once the VMM has exited.
    pub process: BorrowedFd<'a>,
    /// An event counter that is raised whenever the VMM logs something.
    pub output: BorrowedFd<'a>,
    pub patience: Duration,
    pub signals: Option<&'a Signals>,
}

impl Api<'_> {
    pub fn get(&self, path: &str) -> Result<Vec<u8>> {
        self.request("GET", path, None)
    }

    /// Waits for a VMM that was handed its socket to begin serving it.
    pub fn ping(&self, path: &str) -> Result<()> {
        match exchange(self.connect()?, &message("GET", path, None), self.patience) {
            Err(error) if is_timeout(&error) => Err(self.not_ready()),
            Err(_) => Err(Error::ExitedEarly(self.vmm)),
            Ok(_) => Ok(()),
        }
    }

    /// Waits for the first byte from a VMM that speaks first.
    pub fn await_greeting(&self) -> Result<()> {
        let mut stream = self.connect()?;
        self.await_event(stream.as_fd(), "the VMM did not start")?;
        stream.read_exact(&mut [0]).map_err(|_| Error::ExitedEarly(self.vmm))
    }

    /// The listener closes here, so nothing else in the guest can connect.
    pub fn await_guest(&self, listener: UnixListener) -> Result<UnixStream> {
        self.await_event(listener.as_fd(), "the guest did not boot")?;
        Ok(listener.accept().to("accept the guest")?.0)
    }

    /// Waits until `source` is readable, for as long as a guest may take to boot.
    fn await_event(&self, source: BorrowedFd<'_>, failure: &str) -> Result<()> {
        let mut sources = vec![source, self.process];
        sources.extend(self.signals.map(AsFd::as_fd));
        match (first_ready(&sources, Some(PATIENCE))?, self.signals) {
            (Some(0), _) => Ok(()),
            (Some(2), Some(signals)) => Err(Error::Interrupted(signals.next()?)),
            (Some(_), _) => Err(Error::ExitedEarly(self.vmm)),
            (None, _) => Err(Error::TimedOut { what: failure.into(), limit: PATIENCE }),
        }
    }

    pub fn put(&self, path: &str, body: Option<&Value>) -> Result<()> {
        self.request("PUT", path, body).map(drop)
    }

    pub fn patch(&self, path: &str, body: &Value) -> Result<()> {
        self.request("PATCH", path, Some(body)).map(drop)
    }

    fn request(&self, method: &str, path: &str, body: Option<&Value>) -> Result<Vec<u8>> {
        let failed =
            |reason| Error::Api { vmm: self.vmm, request: format!("{method} {path}"), reason };
        match exchange(self.connect()?, &message(method, path, body), self.patience) {
            Ok((200..300, reply)) => Ok(reply),
            Ok((status, reply)) => Err(failed(format!("status {status}: {}", explanation(&reply)))),
            Err(error) if is_timeout(&error) => {
                Err(failed(format!("no reply within {} ms", self.patience.as_millis())))
            }
            Err(error) => Err(failed(error.to_string())),
        }
    }

    /// A VMM that makes its own socket logs a line once that is listening.
    fn connect(&self) -> Result<UnixStream> {
        let deadline = Instant::now() + self.patience;
        loop {
            if let Ok(stream) = UnixStream::connect(&self.socket) {
                return Ok(stream);
            }
            let left = deadline.checked_duration_since(Instant::now());
            let left = left.ok_or_else(|| self.not_ready())?;
            match first_ready(&[self.process, self.output], Some(left))? {
                Some(0) => return Err(Error::ExitedEarly(self.vmm)),
                Some(_) => _ = rustix::io::read(self.output, &mut [0; 8]),
                None => {}
            }
        }
    }

    fn not_ready(&self) -> Error {
        let what = format!("the {} API socket was not ready", self.vmm);
        Error::TimedOut { what, limit: self.patience }
    }
}

fn message(method: &str, path: &str, body: Option<&Value>) -> Vec<u8> {
    let body = body.map(Value::to_string).unwrap_or_default();
    let length = match body.len() {
        0 => String::new(),
        length => format!("Content-Type: application/json\r\nContent-Length: {length}\r\n"),
    };
    format!("{method} {path} HTTP/1.1\r\nHost: localhost\r\n{length}\r\n{body}").into()
}

fn is_timeout(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut)
}

fn exchange(
    mut stream: UnixStream,
    request: &[u8],
    patience: Duration,
) -> io::Result<(u16, Vec<u8>)> {
    let deadline = Instant::now() + patience;
    stream.set_write_timeout(Some(patience))?;
    stream.write_all(request)?;
    let (mut reply, mut chunk) = (Vec::new(), [0; 16 << 10]);
    loop {
        let left = deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        stream.set_read_timeout(Some(left.ok_or(ErrorKind::TimedOut)?))?;
        match stream.read(&mut chunk)? {
            0 => return Err(io::Error::other("the connection closed before the reply ended")),
            count if reply.len() + count > MAX_REPLY => {
                return Err(io::Error::other("the reply is larger than 1 MiB"));
            }
            count => reply.extend(&chunk[..count]),
        }
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut head = httparse::Response::new(&mut headers);
        if let httparse::Status::Complete(start) = head.parse(&reply).map_err(io::Error::other)? {
            let length =
                head.headers.iter().find(|h| h.name.eq_ignore_ascii_case("content-length"));
            let length =
                length.map_or(Ok(0), |header| String::from_utf8_lossy(header.value).parse());
            if reply.len() - start >= length.map_err(io::Error::other)? {
                return Ok((head.code.unwrap_or_default(), reply[start..].to_vec()));
            }
        }
    }
}

/// Cloud Hypervisor sends a list of causes, and Firecracker a `fault_message`.
fn explanation(reply: &[u8]) -> String {
    let json = serde_json::from_slice(reply).unwrap_or(Value::Null);
    match (json.as_array(), json["fault_message"].as_str()) {
        (Some(causes), _) => causes.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(": "),
        (_, Some(message)) => message.to_owned(),
        _ => String::from_utf8_lossy(reply).into_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ask(reply: Option<Vec<u8>>) -> std::result::Result<Vec<u8>, String> {
        let dir = tempfile::tempdir().unwrap();
        let socket = dir.path().join("api");
        if let Some(reply) = reply {
            let listener = UnixListener::bind(&socket).unwrap();
            std::thread::spawn(move || {
                let mut stream = listener.accept()?.0;
                stream.write_all(&reply)?;
                io::copy(&mut stream, &mut io::sink())
            });
        }
        let (alive, _held) = io::pipe().unwrap();
        let api = Api {
            vmm: "VMM",
            socket,
            process: alive.as_fd(),
            output: alive.as_fd(),
            patience: Duration::from_millis(500),
            signals: None,
        };
        api.get("/x").map_err(|error| error.to_string())
    }

    fn reply(status: u16, body: &str) -> Option<Vec<u8>> {
        Some(format!("HTTP/1.1 {status} \r\nContent-Length: {}\r\n\r\n{body}", body.len()).into())
    }

    #[test]
    fn a_chain_of_causes_becomes_one_message() {
        assert_eq!(ask(reply(200, "{}")).unwrap(), b"{}");
        let chained = ask(reply(500, r#"["no boot","no kernel"]"#)).unwrap_err();
        assert_eq!(chained, "VMM API request GET /x failed: status 500: no boot: no kernel");
        assert!(ask(reply(400, r#"{"fault_message":"bad"}"#)).unwrap_err().ends_with("400: bad"));
    }

    #[test]
    fn replies_are_bounded_in_size_and_time() {
        assert!(
            ask(reply(200, &"x".repeat(MAX_REPLY))).unwrap_err().ends_with("larger than 1 MiB")
        );
        assert!(ask(Some(b"HTTP/1.1 2".into())).unwrap_err().ends_with("no reply within 500 ms"));
        assert_eq!(ask(None).unwrap_err(), "the VMM API socket was not ready within 500 ms");
    }
}
