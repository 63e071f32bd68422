//! Tells what a client is speaking from its first bytes.

use super::hello::HANDSHAKE;
use crate::http1::MAX_HEAD;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Protocol {
    Tls,
    /// Anything that a lenient server could take for a request, whether or not it is valid.
    Http,
    /// HTTP/2 without TLS.
    Http2,
    Other,
}

/// Returns nothing while more bytes could change the answer. The first `seen` bytes gave no
/// answer before.
pub(super) fn sniff(bytes: &[u8], seen: usize) -> Option<Protocol> {
    match bytes {
        [] | [0x14..=0x18] => return None,
        // Some servers skip other records before the hello, so those count as TLS too.
        [0x14..=0x18, 3, ..] | [HANDSHAKE, 1..=0x0f, ..] => return Some(Protocol::Tls),
        _ => {}
    }
    let is_token = |byte: &u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte);
    let is_blank = |byte: &u8| b" \t\x0b\x0c\r".contains(byte);
    let start = &bytes[..bytes.len().min(256)];
    let after_method = start.iter().skip_while(|b| is_blank(b)).find(|b| !is_token(b));
    if after_method.is_some_and(|byte| !is_blank(byte)) {
        return Some(Protocol::Other);
    }
    let Some(end) = memchr::memchr(b'\n', &bytes[seen..]) else {
        let overlong = if bytes.iter().any(is_blank) { Protocol::Http } else { Protocol::Other };
        return (bytes.len() >= MAX_HEAD).then_some(overlong);
    };
    let line = &bytes[..seen + end];
    let starts = |word: &[u8], with: &[u8]| {
        word.get(..with.len()).is_some_and(|start| start.eq_ignore_ascii_case(with))
    };
    let names_http =
        |word: &[u8]| [&b"http/"[..], b"http://", b"https://"].iter().any(|w| starts(word, w));
    Some(if line.starts_with(b"PRI * HTTP/2") {
        Protocol::Http2
    } else if line.split(is_blank).skip(1).any(names_http) {
        Protocol::Http
    } else {
        Protocol::Other
    })
}

#[cfg(test)]
mod tests {
    use super::Protocol::*;
    use super::*;

    #[test]
    fn protocols_are_told_apart_however_the_bytes_arrive() {
        let cases: [(&[u8], Protocol); 10] = [
            (b"GET / HTTP/1.1\r\n", Http),
            (b" get\t/  http/1.1\n", Http),
            (b"GET http://no.test/\r\n", Http),
            (b"PRI * HTTP/2.0\r\n", Http2),
            (b"\x16\x03", Tls),
            (b"\x15\x03", Tls),
            (b"SSH-2.0-OpenSSH_9.2 Debian\r\n", Other),
            (b"*1\r\n", Other),
            (b"\x16\0", Other),
            (b"{", Other),
        ];
        for (bytes, protocol) in cases {
            let early = (1..bytes.len()).find_map(|n| sniff(&bytes[..n], n - 1));
            assert_eq!(early, None, "{bytes:?}");
            assert_eq!(sniff(bytes, bytes.len() - 1), Some(protocol), "{bytes:?}");
        }
    }
}
