//! Checks from inside the guest that the gateway answers.

use awf_protocol::message::Job;
use awf_sys::{Context, Result};
use std::io::{self, Read, Write};
use std::net::{SocketAddrV4, TcpStream};
use std::time::Duration;

/// For each of three steps, so that the whole probe takes at most 15 seconds.
const PATIENCE: Duration = Duration::from_secs(5);

pub fn gateway(job: &Job) -> Result<()> {
    TcpStream::connect_timeout(&job.proxy.into(), PATIENCE)
        .to(format_args!("pass the guest connectivity probe of the proxy at {}", job.proxy))?;
    reflect(job.api_proxy)
        .to(format_args!("pass the guest connectivity probe of the API proxy at {}", job.api_proxy))
}

fn reflect(address: SocketAddrV4) -> io::Result<()> {
    let mut stream = TcpStream::connect_timeout(&address.into(), PATIENCE)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let request = format!("GET /reflect HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n");
    stream.write_all(request.as_bytes())?;
    let mut status = [0; 12];
    stream.read_exact(&mut status)?;
    match &status {
        b"HTTP/1.1 200" => Ok(()),
        other => Err(io::Error::other(format!("/reflect answered {}", other.escape_ascii()))),
    }
}
